// Classifying a text or a picture.

import * as api from "../../api.js";
import { button, el, fill, ranking, stacked, textBox } from "../../dom.js";
import { abandonCall } from "../call-form.js";

const pathOf = (module) => api.route(module, "predictions", module.handle);

export function labelsOfText(module) {
  const text = textBox("A warm and funny film.", 4);
  const request = () => ({ path: pathOf(module), json: { data: text.value } });
  return { verb: "Classify", fields: stacked("Text", text), request, view: labelsView };
}

/** A picture is classified as soon as it is chosen. The server resizes it, so the labels are those that code gets. */
export function labelsOfPicture(module) {
  let file = null;
  const preview = el("div.photo");
  const picker = el("input", { type: "file", accept: "image/*", hidden: true, onchange: () => use(picker.files[0]) });
  const zone = el(
    "div.dropzone",
    { "data-takes-files": true, onfile: ({ detail }) => use(detail) },
    preview,
    el("p", "Drop a JPEG, PNG or WebP picture"),
    button("Choose a picture", () => picker.click()),
    picker,
  );

  async function use(chosen) {
    if (!chosen) return;
    file = new File([await chosen.arrayBuffer()], chosen.name, chosen); // the file on the disk may change
    picker.value = "";
    URL.revokeObjectURL(preview.firstChild?.src);
    fill(preview, el("img", { src: URL.createObjectURL(file), alt: file.name }));
    zone.dispatchEvent(new Event("input", { bubbles: true }));
    abandonCall(zone, () => zone.closest("form").requestSubmit());
  }

  function request() {
    if (!file) throw new Error("Choose a picture first.");
    return { path: pathOf(module), file };
  }

  return { verb: "Classify", fields: zone, request, view: labelsView };
}

/** They are sorted again, since an object puts keys that are numbers first. */
function labelsView(scores) {
  const best = Object.entries(scores).sort(([, a], [, b]) => b - a);
  const row = ([name, score]) => ({ name, text: score.toFixed(4), share: Math.min(1, Math.max(0, score)) });
  return el("div.prose", ranking(best.map(row)));
}
