// The choices that turn a picture into a tensor. No file records them, so they are guessed and left in view.

import { el, fill, labelled, select } from "../dom.js";
import { between, channelsOf, imagenet, layoutsFor, scaled, toTensor } from "../tensors/image.js";
import { toInkTensor } from "../tensors/ink.js";
import { isFloat } from "../tensors/tensor.js";

const RANGES = { "0 to 1": [0, 1], "-1 to 1": [-1, 1], "0 to 255": [0, 255] };
const AS_EXAMPLE = "Like the example";
const USUAL_SHAPE = [1, 3, 224, 224];

/** `{ element, tensor(picture, dtype, shape) }`. One input keeps its choices from picture to picture. */
export function pictureOptions(firstShape, firstDtype, inkStyle, onchange) {
  const layout = select(layoutsFor(firstShape));
  const scale = select([...(inkStyle ? [AS_EXAMPLE] : []), "ImageNet", ...Object.keys(RANGES), "Custom"]);
  const fit = select(["Crop", "Stretch"]);
  const order = select(["RGB", "BGR"]);
  const [black, white] = [0, 1].map((value) => el("input", { type: "number", step: "any", value }));
  const preview = el("div.preview");
  const controls = { Layout: layout, Normalisation: scale, Black: black, White: white, Channels: order, Fit: fit };
  const labels = Object.entries(controls).map(([name, control]) => labelled(name, control));
  if (!isFloat(firstDtype)) scale.value = "0 to 255";
  else if (!inkStyle) scale.value = channelsOf(layout.value, firstShape) === 3 ? "ImageNet" : "0 to 1";

  function normalisation(isGray) {
    if (scale.value === "Custom") {
      if (!black.value || !white.value) throw new Error("give the values of black and of white");
      return between(black.valueAsNumber, white.valueAsNumber);
    }
    if (scale.value !== "ImageNet") return between(...RANGES[scale.value]);
    if (isGray) throw new Error("ImageNet's mean and deviation are for three channels");
    return imagenet;
  }

  function tensor(picture, dtype, shape) {
    offer(layout, requireLayouts(shape));
    const isGray = channelsOf(layout.value, shape) === 1;
    order.parentNode.hidden = isGray;
    black.parentNode.hidden = white.parentNode.hidden = scale.value !== "Custom";
    preview.hidden = layout.parentNode.hidden = fit.parentNode.hidden = scale.value === AS_EXAMPLE;
    if (scale.value === AS_EXAMPLE) return toInkTensor(picture, inkStyle, dtype, shape);
    const [width, height] = [..."WH"].map((letter) => shape[layout.value.indexOf(letter)]);
    const canvas = scaled(picture, width, height, fit.value === "Crop");
    Object.assign(canvas, { role: "img", ariaLabel: "The resized picture", className: isGray ? "gray" : "" });
    fill(preview, canvas);
    const choices = { layout: layout.value, normalise: normalisation(isGray), isBgr: order.value === "BGR" };
    return toTensor(canvas, { dtype, shape, ...choices });
  }

  return { element: el("div.picture", preview, el("div.options", { oninput: onchange }, labels)), tensor };
}

/** Sizes that may vary stay as they are in the form, except that a batch becomes one. */
export function startingShape(spec, current) {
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
