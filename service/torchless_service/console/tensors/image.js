// A picture as a tensor.

import { generate, isFloat, product } from "./tensor.js";

const LAYOUTS = ["NCHW", "NHWC", "CHW", "HWC", "NHW", "HW"];
const IMAGENET = { mean: [0.485, 0.456, 0.406], std: [0.229, 0.224, 0.225] };

export const channelsOf = (layout, shape) => shape[layout.indexOf("C")] ?? 1;

/** The ways in which this shape can hold a gray or a colour picture, the likeliest first. */
export function layoutsFor(shape) {
  return LAYOUTS.filter((layout) => layout.length === shape.length && [1, 3].includes(channelsOf(layout, shape)));
}

/** The picture at that size, on white. With `crop` it keeps its proportions and loses its edges. */
export function scaled(picture, width, height, crop) {
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  const context = canvas.getContext("2d", { willReadFrequently: true });
  const zoom = Math.max(width / picture.width, height / picture.height);
  const [across, down] = crop ? [picture.width * zoom, picture.height * zoom] : [width, height];
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" });
  context.fillRect(0, 0, width, height);
  context.drawImage(picture, (width - across) / 2, (height - down) / 2, across, down);
  return canvas;
}

/** Of the pixel whose red is at `first`, from 0 to 255. */
export const luminance = (pixels, first) =>
  (299 * pixels[first] + 587 * pixels[first + 1] + 114 * pixels[first + 2]) / 1000;

/** Normalisations take a brightness from 0 to 1, and the channel in RGB order. */
export const imagenet = (level, channel) => (level - IMAGENET.mean[channel]) / IMAGENET.std[channel];
export const between = (black, white) => (level) => black + level * (white - black);

/** Every item of a batch gets the same picture. `canvas` already has the shape's height and width. */
export function toTensor(canvas, { dtype, shape, layout, normalise, isBgr }) {
  const pixels = canvas.getContext("2d").getImageData(0, 0, canvas.width, canvas.height).data;
  const [row, column, plane] = [..."HWC"].map((letter) => {
    const axis = layout.indexOf(letter);
    const step = product(shape.slice(axis + 1));
    return (index) => Math.floor(index / step) % shape[axis];
  });
  const isGray = channelsOf(layout, shape) === 1;
  return generate(dtype, shape, (index) => {
    const first = 4 * (row(index) * canvas.width + column(index));
    const channel = isGray ? 0 : isBgr ? 2 - plane(index) : plane(index);
    const value = normalise((isGray ? luminance(pixels, first) : pixels[first + channel]) / 255, channel);
    return isFloat(dtype) ? value : Math.round(value);
  });
}
