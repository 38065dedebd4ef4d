// A handle's versions, with the share of its calls that each gets.

import * as api from "../api.js";
import { card, el, fill, table, toast, whenChanged } from "../dom.js";
import { bytes, count, duration } from "../format.js";
import { stringify } from "../json.js";
import { latest, traffic } from "../metrics.js";
import { linkTo } from "../route.js";
import { live, moduleCalled, refresh, requireAdmin, unavailableOf } from "../server.js";
import { action } from "./actions.js";
import { kept } from "./call-form.js";

const HEADINGS = ["Version", "Traffic", "Calls", "Failed", "Median", "Memory"];

/** It is empty while the handle has one version. */
export function versionsCard({ handle, label }) {
  const node = el("div.stack");
  const list = whenChanged((shares, unavailable) => {
    const key = [handle, shares, unavailable];
    fill(node, shares.length + unavailable.length > 1 && kept(key, () => editor(handle, shares, unavailable)));
  });
  return live(node, () => {
    const module = moduleCalled(handle);
    if (!module) return;
    const unavailable = unavailableOf(handle);
    const shares = sharesOf(module).filter(([number]) => !unavailable.some(({ version }) => version === number));
    list(shares, unavailable);
    node.querySelectorAll("tbody tr").forEach((row, index) => {
      const figures = figuresOf({ module: label, version: String(shares[index][0]) });
      [...row.cells].slice(2).forEach((cell, column) => fill(cell, figures[column]));
    });
  });
}

/** Until the traffic is set, the highest version has all of it. */
function sharesOf({ versions, traffic }) {
  const isSet = Object.keys(traffic).length > 0;
  return versions.map((number) => [number, isSet ? (traffic[number] ?? 0) : 100 * (number === versions.at(-1))]);
}

function figuresOf(labels) {
  const { total, median } = traffic(labels);
  const failed = latest("torchless_failed_calls_total", labels);
  const memory = latest("torchless_module_memory_bytes", labels);
  return [count(total), count(failed), median ? duration(median) : "–", memory ? bytes(memory) : "–"];
}

function editor(handle, shares, unavailable) {
  const notices = el("div.stack");
  const boxes = new Map(shares.map(([number, share]) => [number, shareBox(number, share)]));
  /** Without percentages, it goes back to the default. */
  const set = async (percentages) => {
    await requireAdmin();
    const path = api.modulePath({ handle }, "traffic");
    await (percentages ? api.text("PUT", path, { body: stringify(percentages) }) : api.text("DELETE", path));
    for (const box of boxes.values()) box.value = box.defaultValue;
    await refresh();
    toast("The traffic is set");
  };
  const typed = () => Object.fromEntries([...boxes].map(([number, box]) => [number, Number(box.value)]));
  const row = ([number, box]) => {
    const attributes = { class: "link", "aria-label": `Send all to version ${number}` };
    const all = action("Send all", notices, () => set({ [number]: 100 }), attributes);
    const link = el("a", { href: linkTo({ handle, pin: number }) }, `Version ${number}`);
    return [link, el("span.actions", box, "%", all), "", "", "", ""];
  };
  const note = ({ version, state, reason }) =>
    el("p.warning", state === "failed" ? `Version ${version} failed: ${reason}` : `Version ${version} is loading.`);
  const save = action("Set traffic", notices, () => set(typed()));
  const follow = action("Follow the highest", notices, () => set(), { title: "Each new version then gets every call" });
  for (const box of boxes.values()) box.addEventListener("keydown", ({ key }) => key === "Enter" && save.click());
  return card("Versions", [follow, save], table(HEADINGS, [...boxes].map(row)), unavailable.map(note), notices);
}

function shareBox(number, value) {
  const attributes = { type: "number", min: 0, max: 100, step: "any", value };
  return el("input.share", { ...attributes, "aria-label": `Share of version ${number}` });
}
