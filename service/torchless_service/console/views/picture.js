// The choices that turn a picture into a tensor. No file records them, so they are guessed and left in view.

import { el, fill, labelled, select } from "../dom.js";
import { between, channelsOf, imagenet, layoutsFor, scaled, toTensor } from "../tensors/image.js";
import { isFloat } from "../tensors/tensor.js";

const RANGES = { "0 to 1": [0, 1], "-1 to 1": [-1, 1], "0 to 255": [0, 255] };
const USUAL_SHAPE = [1, 3, 224, 224];

/** `{ element, shape, tensor(dtype, shape) }`, where `shape` is the one to start with. */
export function pictureOptions(bitmap, spec, currentShape, firstDtype, onchange) {
  const shape = startingShape(spec, currentShape);
  const layout = select(layoutsFor(shape));
  const scale = select(["ImageNet", ...Object.keys(RANGES), "Custom"]);
  const [fit, order] = [select(["Crop", "Stretch"]), select(["RGB", "BGR"])];
  const [black, white] = [0, 1].map((value) => el("input", { type: "number", step: "any", value }));
  const preview = el("div.preview");
  const controls = { Layout: layout, Normalisation: scale, Black: black, White: white, Channels: order, Fit: fit };
  const labels = Object.entries(controls).map(([name, control]) => labelled(name, control));
  scale.value = !isFloat(firstDtype) ? "0 to 255" : channelsOf(layout.value, shape) === 3 ? "ImageNet" : "0 to 1";

  function normalisation(isGray) {
    if (scale.value === "Custom") {
      if (!black.value || !white.value) throw new Error("give the values of black and of white");
      return between(black.valueAsNumber, white.valueAsNumber);
    }
    if (scale.value !== "ImageNet") return between(...RANGES[scale.value]);
    if (isGray) throw new Error("ImageNet's mean and deviation are for three channels");
    return imagenet;
  }

  function tensor(dtype, shape) {
    offer(layout, requireLayouts(shape));
    const isGray = channelsOf(layout.value, shape) === 1;
    order.parentNode.hidden = isGray;
    black.parentNode.hidden = white.parentNode.hidden = scale.value !== "Custom";
    const [width, height] = [..."WH"].map((letter) => shape[layout.value.indexOf(letter)]);
    const canvas = scaled(bitmap, width, height, fit.value === "Crop");
    Object.assign(canvas, { role: "img", ariaLabel: "The resized picture", className: isGray ? "gray" : "" });
    fill(preview, canvas);
    const choices = { layout: layout.value, normalise: normalisation(isGray), isBgr: order.value === "BGR" };
    return toTensor(canvas, { dtype, shape, ...choices });
  }

  return { element: el("div.picture", preview, el("div.options", { oninput: onchange }, labels)), shape, tensor };
}

/** Sizes that may vary stay as they are in the form, except that a batch becomes one. */
function startingShape(spec, current) {
  if (!spec.shape) return layoutsFor(current).length ? current : USUAL_SHAPE;
  const varying = (axis) => (current.length === spec.shape.length && current[axis] > 1 ? current[axis] : null);
  const shape = spec.shape.map((size, axis) => (size >= 0 ? size : (varying(axis) ?? 1)));
  const [layout] = requireLayouts(shape);
  const usual = (axis) => (layout[axis] === "C" ? shape[axis] : Math.min(224, spec.max_shape?.[axis] ?? Infinity));
  return spec.shape.map((size, axis) => (size >= 0 ? size : layout[axis] === "N" ? 1 : (varying(axis) ?? usual(axis))));
}

function requireLayouts(shape) {
  const layouts = shape.includes(0) ? [] : layoutsFor(shape);
  if (layouts.length) return layouts;
  throw new Error(`[${shape.join(", ")}] cannot hold a picture, which has a height, a width and 1 or 3 channels`);
}

function offer(menu, options) {
  const chosen = menu.value;
  fill(menu, [...select(options).options]);
  menu.value = options.includes(chosen) ? chosen : options[0];
}
