// Strokes on plain paper, such as a digit. A program's example shows how it wants them: how dark, how large and where.

import { channelsOf, layoutsFor, luminance, scaled } from "./image.js";
import { summarize } from "./statistics.js";
import { elements, generate, isFloat, product } from "./tensor.js";

const MOST_SIDE = 64;
const LEAST_PAPER = 0.3;
const WORKING_SIDE = 320;

/** `{ paper, ink, width, height, box }` if the example is one gray picture of strokes, and else null. */
export function inkStyleOf(example) {
  const [layout] = example?.shape ? layoutsFor(example.shape) : [];
  if (!layout || channelsOf(layout, example.shape) !== 1 || !isFloat(example.dtype)) return null;
  const [width, height] = [..."WH"].map((letter) => example.shape[layout.indexOf(letter)]);
  if (Math.min(width, height) < 8 || Math.max(width, height) > MOST_SIDE) return null;
  const values = Array.from(elements(example).subarray(0, width * height));
  const { min, max } = summarize(values);
  const paper = values[0];
  const isPlain = values.filter((value) => value === paper).length >= LEAST_PAPER * values.length;
  if (!isPlain || min === max || ![min, max].includes(paper)) return null;
  const ink = paper === min ? max : min;
  const levels = values.map((value) => (value - paper) / (ink - paper));
  return { paper, ink, width, height, box: boxOf(levels, width) };
}

/** The picture's strokes, whatever their colour, cut out and drawn as the example's are. */
export function toInkTensor(picture, style, dtype, shape) {
  const { paper, ink, width, height } = style;
  const levels = fitted(strokesOf(picture), style);
  const darkest = Math.max(...levels) || 1;
  const value = (index) => paper + ((ink - paper) * levels[index % levels.length]) / darkest;
  if (product(shape) % (width * height)) throw new Error("the shape is not the example's");
  return generate(dtype, shape, (index) => Math.round(100 * value(index)) / 100);
}

/** The first picture of the tensor, in black on white, or null if it has none of the example's size. */
export function drawInk(tensor, { paper, ink, width, height }) {
  const values = elements(tensor);
  if (!values.length || values.length % (width * height)) return null;
  const image = new ImageData(width, height);
  for (let pixel = 0; pixel < width * height; pixel++) {
    const gray = 255 * (1 - (Number(values[pixel]) - paper) / (ink - paper));
    image.data.set([gray, gray, gray, 255], 4 * pixel);
  }
  const canvas = Object.assign(document.createElement("canvas"), { width, height });
  canvas.getContext("2d").putImageData(image, 0, 0);
  return canvas;
}

/** How much ink each pixel has, from 0 to 1. The paper is the median of the edge, and faint marks count as paper. */
function strokesOf(picture) {
  const zoom = WORKING_SIDE / Math.max(picture.width, picture.height);
  const [width, height] = [picture.width, picture.height].map((side) => Math.max(1, Math.round(side * zoom)));
  const pixels = scaled(picture, width, height, false).getContext("2d").getImageData(0, 0, width, height).data;
  const grays = Array.from({ length: width * height }, (_, pixel) => luminance(pixels, 4 * pixel));
  const isOnEdge = (_, pixel) => pixel < width || pixel >= grays.length - width || (pixel + 1) % width < 2;
  const edge = grays.filter(isOnEdge).sort((a, b) => a - b);
  const contrasts = grays.map((gray) => Math.abs(gray - edge[edge.length >> 1]));
  const strongest = summarize(contrasts).max || 1;
  const levels = contrasts.map((contrast) => Math.min(1, Math.max(0, 2 * (contrast / strongest) - 0.5)));
  return { levels, width, box: boxOf(levels, width) };
}

/** The rectangle around the ink. It is empty if there is none. */
function boxOf(levels, width) {
  const inked = levels.flatMap((level, pixel) => (level > 0.25 ? [pixel] : []));
  const { min: left = 0, max: right = -1 } = summarize(inked.map((pixel) => pixel % width));
  const { min: top = 0, max: bottom = -1 } = summarize(inked.map((pixel) => Math.floor(pixel / width)));
  return { left, top, width: right + 1 - left, height: bottom + 1 - top };
}

/** Centres the strokes at the size of the example's, in proportion. Each cell is the sum of the pixels under it. */
function fitted({ levels, width, box }, style) {
  const zoom = Math.max(style.box.width, style.box.height) / Math.max(box.width, box.height);
  const cells = new Array(style.width * style.height).fill(0);
  for (let y = 0; y < box.height; y++) {
    for (let x = 0; x < box.width; x++) {
      const column = Math.floor(style.width / 2 + zoom * (x + 0.5 - box.width / 2));
      const row = Math.floor(style.height / 2 + zoom * (y + 0.5 - box.height / 2));
      const isInside = column >= 0 && column < style.width && row >= 0 && row < style.height;
      if (isInside) cells[row * style.width + column] += levels[(box.top + y) * width + box.left + x];
    }
  }
  return cells;
}
