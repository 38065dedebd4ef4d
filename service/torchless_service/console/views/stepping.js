// A call taken one instruction at a time.

import * as api from "../api.js";
import { card, el, fill, table, tableRow } from "../dom.js";
import { brief, count, duration, plural, type } from "../format.js";
import { fromJson } from "../tensors/wire.js";
import { action } from "./actions.js";

const HEADINGS = ["Step", "Operator", "Gives", "Range", "Time"];
const STRIDES = { "Next step": 1, "10 steps": 10, "To the end": 100_000 };

/** The server holds few runs open, so a tab has only one. */
let closePrevious = null;

/** `viewOf` draws the call's outputs. */
export async function steppingCard({ module, method, inputs, viewOf, isStateful }) {
  await closePrevious?.();
  const { run } = await api.json("POST", api.methodPath(module, method, "runs"), api.withInputs(inputs));
  const path = api.modulePath({ handle: module.handle }, "runs", run);
  const steps = table(HEADINGS, []);
  const status = el("span.hint", { role: "status" }, "Before the first step");
  const notices = el("div.stack");
  const outputs = el("div.results");
  let isOpen = true;

  async function end() {
    strides.hidden = true;
    if (isOpen) await api.text("DELETE", path).catch(() => {}); // it may have expired
    isOpen = false;
  }

  async function advance(stride) {
    const answer = await api.json("POST", `${path}/step?count=${stride}`);
    for (const step of answer.steps) steps.querySelector("tbody").append(tableRow(HEADINGS, cellsOf(step)));
    steps.scrollTop = steps.scrollHeight;
    fill(status, `${answer.finished ? "Finished after" : "After"} ${plural(answer.steps_taken, "step")}`);
    if (!answer.finished) return;
    fill(outputs, viewOf(answer.outputs.map(fromJson)));
    closer.focus();
    await end();
  }

  const strides = el(
    "span.actions",
    Object.entries(STRIDES).map(([name, stride]) => action(name, notices, () => advance(stride))),
  );
  const close = () => end().then(() => element.parentNode && fill(element.parentNode));
  const closer = action("Close", notices, close);
  const caution = isStateful && el("p.hint", "The last step changes the module's state, as a call does.");
  const element = card("Stepping", [status, strides, closer], caution, steps, notices, outputs);
  steps.classList.add("steps");
  closePrevious = close;
  return element;
}

function cellsOf({ index, operator, outputs, seconds }) {
  const lines = (view) => outputs.map((value) => el("div", view(value)));
  return [
    count(index),
    el("code", operator),
    lines((value) => el("code", type(value))),
    lines(range),
    duration(seconds),
  ];
}

function range({ tag, value, min, max, nan, infinite }) {
  if (tag !== "Tensor") return String(value ?? "");
  return [
    min !== null && `${brief(min)} to ${brief(max)} `,
    nan > 0 && el("span.badge.failed", `${count(nan)} NaN`),
    infinite > 0 && el("span.badge.failed", `${count(infinite)} infinite`),
  ];
}
