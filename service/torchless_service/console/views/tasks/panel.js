// The panel of a module's task. A task makes `{ verb, fields, request, view }` for a module, and the panel does the rest.

import * as api from "../../api.js";
import { card, el } from "../../dom.js";
import { textOf } from "../../http.js";
import { parse, stringify } from "../../json.js";
import { taskAsCurl } from "../../snippets.js";
import { callForm, kept, resultsCard } from "../call-form.js";
import { codeCard } from "../code.js";
import { chatPanel } from "./chat.js";
import { labelsOfPicture, labelsOfText } from "./labels.js";
import { likeness, reranking } from "./search.js";

export const TASKS = {
  embed: { title: "Compare texts", make: (module) => panelOf(module, likeness(module)) },
  rerank: { title: "Rank documents", make: (module) => panelOf(module, reranking(module)) },
  "classify-text": { title: "Classify a text", make: (module) => panelOf(module, labelsOfText(module)) },
  "classify-image": { title: "Classify a picture", make: (module) => panelOf(module, labelsOfPicture(module)) },
  generate: { title: "Chat", make: chatPanel },
};

export function taskPanel(module, task) {
  const panel = kept([module.handle, module.pin, task], () => TASKS[task].make(module));
  panel.programIs(module.digest);
  return panel.element;
}

/** `request()` gives a `path`, with `json` or a `file` for its body. `view` gets the answer and that request. */
function panelOf(module, { verb, fields, request, view }) {
  const results = resultsCard(module, "Outputs", `Press ${verb} to see the model's answer.`);
  const code = codeCard({ curl: taskAsCurl }, request);

  async function call(signal) {
    const asked = request();
    const headers = { "Content-Type": asked.file ? "application/octet-stream" : "application/json" };
    const answered = await api.send("POST", asked.path, { body: asked.file ?? stringify(asked.json), headers, signal });
    return { view: view(parse(textOf(answered)), asked), request: answered };
  }

  const work = (signal) => results.showCall(() => call(signal));
  const form = callForm({ verb, fields, work, onerror: results.showError });
  form.addEventListener("input", () => {
    results.inputsChanged();
    code.update();
  });
  const element = el("div.columns.runner", card("Inputs", null, form), results.element, code.element);
  return { element, programIs: results.programIs };
}
