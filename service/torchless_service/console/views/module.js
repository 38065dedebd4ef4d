// A module's page: what can be done to it, and its task or one of its methods.

import * as api from "../api.js";
import { el, empty, fill, problem } from "../dom.js";
import { memory } from "../format.js";
import { linkTo } from "../route.js";
import { live, moduleCalled, noteClone, server } from "../server.js";
import { action, clone, reset, unload, verify } from "./actions.js";
import { methodDetails } from "./details.js";
import { runner } from "./runner.js";
import { TASKS, taskPanel } from "./tasks/panel.js";
import { trafficTiles } from "./traffic.js";
import { versionsCard } from "./versions.js";

export function modulePage(module, method) {
  const { handle, label, pin } = module;
  const notices = el("div.stack");
  const body = el("div.stack", empty("Reading the module…"));
  const draw = () => content(module, method).then(show, onFailure);
  const show = (view) => body.isConnected && fill(body, view);
  function onFailure(error) {
    if (error.status === 404 && module.isClone) noteClone(handle, null); // it has expired
    const mayPass = [0, 502, 503].includes(error.status);
    if (mayPass) server.addEventListener("update", () => body.isConnected && draw(), { once: true });
    show(problem(error));
  }
  draw();
  return [
    el("header.title", el("h1", handle), badges(module), actions(module, notices)),
    notices,
    trafficTiles(label),
    label !== handle && el("p.hint", `These figures are for all the calls that /metrics counts under “${label}”.`),
    !module.isClone && versionsCard(module),
    pin && el("p.hint", `Calls from here go to version ${pin}. `, el("a", { href: linkTo({ handle }) }, "Unpin")),
    body,
  ];
}

async function content(listed, asked) {
  const module = listed.pin ? { ...listed, ...(await api.json("GET", api.modulePath(listed))) } : listed;
  const { methods, warnings } = module;
  const task = module.tasks.find((name) => name in TASKS);
  const method = asked ?? (task ? null : methods.includes("forward") ? "forward" : methods[0]);
  if (method === undefined) return empty("This program has no methods");
  const tab = (text, name) => el("a", { href: linkTo(module, name), "aria-current": name === method && "page" }, text);
  const tabs = [task && tab(TASKS[task].title, null), methods.map((name) => tab(name, name))];
  return [
    warnings.map((warning) => el("p.warning", warning)),
    el("nav.tabs", { "aria-label": "Methods" }, tabs),
    method === null ? taskPanel(module, task) : await methodView(module, method),
  ];
}

async function methodView(module, method) {
  const meta = await api.json("GET", api.methodPath(module, method));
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
  return live(node, () => (node.hidden = !moduleCalled(handle)?.stateful));
}

function memoryBadge(handle) {
  const node = el("span.badge", { title: "Its weights, state and caches" });
  return live(node, () => fill(node, memory(moduleCalled(handle)?.memory)));
}

function badges({ handle, pin, format, isClone, failedWarmUp }) {
  if (pin) return el("div.badges", el("span.badge", `version ${pin}`));
  return el(
    "div.badges",
    el("span.badge", `.${format}`),
    isClone && el("span.badge", "clone"),
    ifStateful(handle, el("span.badge", "stateful")),
    memoryBadge(handle),
    failedWarmUp && el("span.badge.failed", "warm-up failed"),
  );
}

function actions(module, notices) {
  const of = (name, work) => action(name, notices, () => work(module, notices));
  return el(
    "div.actions",
    of("Verify", verify),
    module.pin ? of("Reset", reset) : ifStateful(module.handle, of("Reset", reset)),
    of("Clone", clone),
    of("Unload", unload),
  );
}
