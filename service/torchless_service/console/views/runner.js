// The form that calls a method, with its outputs and the same call as code.

import * as api from "../api.js";
import { card, el, empty, fill, labelled, select } from "../dom.js";
import { asCurl, asPython } from "../snippets.js";
import { action } from "./actions.js";
import { callForm, kept, resultsCard } from "./call-form.js";
import { codeCard } from "./code.js";
import { inputField } from "./field.js";
import { outputView } from "./output.js";
import { profileCard } from "./profile.js";
import { samplesFor } from "./samples.js";
import { steppingCard } from "./stepping.js";

const EDITED = "Edited";

/** A method keeps its form for as long as its signature stays the same, even if its program is replaced. */
export async function runner(module, meta) {
  const samples = await samplesFor(module, meta);
  const key = [module.handle, module.pin, module.format, meta.name, meta.inputs, meta.outputs];
  const view = kept(key, () => makeRunner(module, meta, samples));
  view.use(module.digest, samples);
  return view.elements;
}

function makeRunner(module, meta, samples) {
  const example = samples.get("Bundled set 0")?.() ?? [];
  const fields = meta.inputs.map((spec, index) => inputField(spec, index, example[index]));
  const read = () => fields.map((field) => field.read());
  const code = codeCard({ curl: asCurl, Python: asPython }, () => ({ module, method: meta.name, inputs: read() }));
  const results = resultsCard(module, "Outputs", "Run the method to see what it gives.");
  const inspection = el("div.stack");
  const chooser = select([], { onchange: fillFromChoice });
  const choice = labelled("Fill from", chooser);
  let digest = null;

  function fillFromChoice() {
    const values = samples.get(chooser.value)?.() ?? [];
    fields.forEach((field, index) => field.set(values[index]));
    onEdit();
  }

  function onEdit() {
    const inspected = inspection.querySelector(".card");
    if (inspected && !inspected.querySelector(".warning")) {
      inspected.firstChild.after(el("p.warning", "The inputs have changed since this began."));
    }
    results.inputsChanged();
    code.update();
  }

  function viewOf(outputs) {
    const views = outputs.map((value, index) => outputView(meta.outputs?.[index].name ?? `output_${index}`, value));
    return views.length ? views : empty("It gave no outputs");
  }

  async function call(signal) {
    const { outputs, request } = await api.call(module, meta.name, read(), signal);
    return { view: viewOf(outputs), request };
  }

  function inspector(name, makeCard) {
    return action(name, inspection, async () => {
      fill(
        inspection,
        await makeCard({ module, method: meta.name, inputs: read(), viewOf, isStateful: meta.stateful }),
      );
      inspection.scrollIntoView({ block: "nearest" });
    });
  }

  const canStep = ["pt2", "pte"].includes(module.format);
  const form = callForm({
    verb: "Run",
    fields: fields.length ? fields.map(({ element }) => element) : el("p.hint", "This method takes no inputs."),
    extras: el("span.actions.extras", inspector("Profile", profileCard), canStep && inspector("Step", steppingCard)),
    work: (signal) => results.showCall(() => call(signal)).finally(code.update), // the call may have asked for a key
    onerror: results.showError,
  });
  form.addEventListener("input", () => {
    chooser.value = EDITED;
    onEdit();
  });
  const columns = el("div.columns.runner", card("Inputs", choice, form), results.element, code.element);
  keepClicks(columns);

  function use(currentDigest, currentSamples) {
    if (currentDigest === digest) return;
    const isEdited = chooser.value === EDITED;
    digest = currentDigest;
    samples = currentSamples;
    fill(chooser, [...select([EDITED, ...samples.keys()]).options]);
    chooser.options[0].hidden = true;
    chooser.selectedIndex = isEdited ? 0 : 1;
    choice.hidden = !samples.size;
    if (!isEdited) fillFromChoice();
    fill(inspection);
    results.programIs(digest);
  }

  return { elements: [columns, inspection], use };
}

/** Leaving a shape's box redraws its tensor, which would move a button away between the press and the release. */
function keepClicks(node) {
  node.addEventListener("mousedown", (event) => event.target.closest("button") && event.preventDefault());
  node.addEventListener("click", (event) => event.target.closest("button")?.focus(), { capture: true });
}
