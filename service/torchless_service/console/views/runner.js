// The form that calls a method, with its outputs and the same call as code.

import * as api from "../api.js";
import { card, el, empty, fill, labelled, problem, select, whileBusy } from "../dom.js";
import { duration } from "../format.js";
import { codeCard } from "./code.js";
import { inputField } from "./field.js";
import { outputView } from "./output.js";
import { samplesFor } from "./samples.js";

export async function runner(module, meta) {
  const samples = await samplesFor(module, meta);
  const fields = meta.inputs.map(inputField);
  const read = () => fields.map((field) => field.read());
  const code = codeCard(() => ({ handle: module.handle, method: meta.name, inputs: read() }));
  const results = el("div.results", empty("No outputs yet", el("p", "Run the method to see what it gives.")));
  const timing = el("span.hint", { role: "status" });
  const run = el("button.primary", "Run");

  const fillFrom = (name) => {
    const values = samples.get(name)?.() ?? [];
    fields.forEach((field, index) => field.set(values[index]));
    code.update();
  };
  const call = async () => {
    try {
      const { outputs, seconds } = await api.call(module.handle, meta.name, read());
      const views = outputs.map((value, index) => outputView(meta.outputs?.[index].name ?? `output_${index}`, value));
      fill(results, views.length ? views : empty("It gave no outputs"));
      fill(timing, `Round trip ${duration(seconds)}`);
    } catch (error) {
      fill(results, problem(error));
      fill(timing);
    }
    code.update(); // the call may have asked for a key
    timing.scrollIntoView({ block: "nearest" });
  };

  const chooser = select(["Edited", ...samples.keys()], { onchange: () => fillFrom(chooser.value) });
  chooser.options[0].hidden = true;
  chooser.selectedIndex = 1;
  const takesFiles = meta.inputs.some(({ tag }) => tag === "Tensor");
  const form = el(
    "form",
    { novalidate: true },
    fields.length ? fields.map(({ element }) => element) : el("p.hint", "This method takes no inputs."),
    el(
      "div.actions.run",
      run,
      el("span.hint.shortcut", el("kbd", "Ctrl"), " ", el("kbd", "Enter")),
      takesFiles && el("span.hint.shortcut", "Drop a .npy file or an image on an input"),
    ),
  );
  form.addEventListener("submit", (event) => {
    event.preventDefault();
    whileBusy(run, call);
  });
  form.addEventListener("keydown", (event) => {
    if (event.key !== "Enter" || !(event.ctrlKey || event.metaKey)) return;
    event.preventDefault();
    event.target.blur(); // a shape takes effect when its box is left
    event.target.focus();
    form.requestSubmit();
  });
  form.addEventListener("input", () => {
    chooser.selectedIndex = 0;
    code.update();
  });
  fillFrom(chooser.value);
  const inputs = card("Inputs", samples.size > 0 && labelled("Fill from", chooser), form);
  return el("div.columns.runner", inputs, card("Outputs", timing, results), code.element);
}
