// One output of a call.

import { button, download, el, fill, labelled, ranking, switcher } from "../dom.js";
import { brief, count, type } from "../format.js";
import { writeNpy } from "../tensors/npy.js";
import { largest, share, summarize } from "../tensors/statistics.js";
import { at, elements, position, product } from "../tensors/tensor.js";
import { MOST_SPELLED, spell, toText } from "../tensors/text.js";
import { distribution, heatMap, series } from "./plots.js";
import { summary } from "./summary.js";

const FEW = 4;
const TOP = 5;

export function outputView(name, value) {
  const save = () => download(`${name}.npy`, writeNpy(value));
  const isTensor = value.tag === "Tensor";
  const saver = isTensor && button("Save .npy", save, { class: "link" });
  const header = el("header", el("h3", name), el("code.type", type(value)), saver);
  const body = isTensor ? tensorBody(value) : value.tag !== "None" && el("pre.plain", spell(value.value));
  return el("div.field", { role: "group", "aria-label": name }, header, body);
}

function tensorBody(tensor) {
  if (!tensor.data.length) return el("p.hint", "It has no elements.");
  return tensor.data.length <= FEW ? el("pre.plain", toText(tensor)) : [summary(tensor), explorer(tensor)];
}

/** Shows one slice at a time: the last `axes` dimensions, at some place in those before them. */
function explorer(tensor) {
  const values = elements(tensor);
  // Sizes of 1 at the end would make rows of one element.
  const shape = tensor.shape.slice(0, tensor.shape.findLastIndex((size) => size > 1) + 1);
  const hasPlanes = shape.length > 1 && shape.at(-2) > 1;
  const views = {
    Plot: { axes: 1, noun: "Row", draw: series },
    ...(hasPlanes && { "Heat map": { axes: 2, noun: "Plane", draw: (slice) => heatMap(slice, shape.at(-1)) } }),
    Histogram: { axes: shape.length, draw: distribution },
    Values: { axes: shape.length },
  };
  const [stepper, body] = [el("span"), el("div.explored")];

  function open(name) {
    const { axes, noun, draw } = views[name];
    const size = product(shape.slice(-axes));
    const last = values.length / size - 1;
    const box = el("input", { type: "number", min: 0, max: last, value: 0, oninput: show });
    function show() {
      if (!box.validity.valid) return;
      const start = size * Number(box.value);
      const slice = values.subarray(start, start + size);
      fill(body, draw ? [draw(slice), topValues(tensor, slice, start)] : listing(tensor));
    }
    fill(stepper, last > 0 && labelled(`${noun} (0 to ${count(last)})`, box));
    show();
  }

  const first = hasPlanes && shape.length > 3 ? "Heat map" : "Plot";
  return [el("div.tools", switcher("View", Object.keys(views), open, first), stepper), body];
}

function topValues(tensor, slice, start) {
  const { min = 0, max = 0 } = summarize(slice);
  const row = (index) => ({
    name: `[${position(start + index, tensor.shape).join(", ")}]`,
    text: brief(at(tensor, start + index)),
    share: share(slice[index], Math.min(0, Number(min)), max),
  });
  return el("div.top", el("h4", "Top values"), ranking(largest(slice, TOP).map(row)));
}

function listing(tensor) {
  if (tensor.data.length <= MOST_SPELLED) return el("pre", { tabindex: 0 }, toText(tensor));
  const first = { ...tensor, shape: [MOST_SPELLED] };
  const note = `The first ${count(MOST_SPELLED)} of ${count(tensor.data.length)} elements. The .npy file has them all.`;
  return [el("pre.wraps", { tabindex: 0 }, toText(first)), el("p.hint", note)];
}
