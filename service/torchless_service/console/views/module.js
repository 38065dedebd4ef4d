// A module's page: what can be done to it, and one of its methods.

import * as api from "../api.js";
import { accepted, button, el, empty, fill, problem, toast, whileBusy } from "../dom.js";
import { linkTo } from "../route.js";
import { clones, live, lookUp, refresh, server } from "../server.js";
import { methodDetails } from "./details.js";
import { runner } from "./runner.js";
import { trafficTiles } from "./traffic.js";
import { verification } from "./verification.js";

export function modulePage(module, asked) {
  const { handle, label, methods } = module;
  const method = asked ?? (methods.includes("forward") ? "forward" : methods[0]);
  const [notices, body] = [el("div.stack"), el("div.stack", empty("Reading the method…"))];
  const tab = (name) => el("a", { href: linkTo(handle, name), "aria-current": name === method && "page" }, name);
  if (method === undefined) fill(body, empty("This program has no methods"));
  else
    methodView(module, method)
      .catch(problem)
      .then((view) => fill(body, view));
  return [
    el("header.title", el("h1", handle), badges(module), actions(module, notices)),
    notices,
    trafficTiles(label),
    label !== handle && el("p.hint", `These figures are for all the calls that /metrics counts under “${label}”.`),
    el("nav.tabs", { "aria-label": "Methods" }, methods.map(tab)),
    body,
  ];
}

async function methodView(module, method) {
  const meta = await api.json("GET", api.methodPath(module.handle, method)).catch((error) => {
    if (error.status === 404 && clones.delete(module.handle)) refresh(); // it has expired
    throw error;
  });
  const isComplex = [...meta.inputs, ...(meta.outputs ?? [])].some(({ dtype }) => dtype?.startsWith("complex"));
  const obstacle = meta.uncallable ?? (isComplex && "The console has no complex numbers. Use the Python client.");
  return [
    meta.warnings?.map((warning) => el("p.warning", warning)),
    obstacle ? empty("This method cannot be called", el("p", obstacle)) : await runner(module, meta),
    methodDetails(meta),
  ];
}

/** It is shown only while the module is known to have state. */
function ifStateful(handle, node) {
  return live(node, () => (node.hidden = !server.modules.some((each) => each.handle === handle && each.stateful)));
}

function badges({ handle, format, isClone, failedWarmUp }) {
  return el(
    "div.badges",
    el("span.badge", `.${format}`),
    isClone && el("span.badge", "clone"),
    ifStateful(handle, el("span.badge", "stateful")),
    failedWarmUp && el("span.badge.failed", "warm-up failed"),
  );
}

function actions({ handle }, notices) {
  const path = api.modulePath(handle);
  const verify = async () =>
    fill(
      notices,
      verification(await api.json("POST", `${path}/verify`), () => fill(notices)),
    );
  const reset = async () => {
    await api.json("POST", `${path}/reset`);
    toast("The state is back at its start");
  };
  const clone = async () => {
    const made = await api.json("POST", `${path}/clone`);
    await lookUp(made.handle);
    location.hash = linkTo(made.handle);
    toast(`This clone of ${handle} has fresh state, and expires when idle`);
  };
  const unload = async () => {
    document.getElementById("unload-title").textContent = `Unload ${handle}?`;
    if (!(await accepted(document.getElementById("unload-dialog")))) return;
    await api.text("DELETE", path);
    clones.delete(handle);
    location.hash = "";
    await refresh();
    toast(`Unloaded ${handle}`);
  };
  const action = (name, work) =>
    button(name, ({ target }) => {
      fill(notices);
      whileBusy(target, work).catch((error) => fill(notices, problem(error)));
    });
  return el(
    "div.actions",
    action("Verify", verify),
    ifStateful(handle, action("Reset", reset)),
    action("Clone", clone),
    action("Unload", unload),
  );
}
