// Pictures of a typed array. However long it is, each draws a bounded number of marks.

import { el, svg } from "../dom.js";
import { brief, count } from "../format.js";
import { histogram, share, summarize } from "../tensors/statistics.js";

const [WIDTH, HEIGHT] = [480, 120];
const [MOST_BARS, MOST_NAMED, BINS, MOST_CELLS] = [64, 16, 48, 512];
const [POSITIVE, NEGATIVE, NOT_FINITE] = [
  [13, 158, 146],
  [232, 128, 40],
  [226, 54, 110],
];

/** Values by index, as bars if they are few. */
export function series(values) {
  const ends = [0, values.length - 1].map(count);
  return chart(
    values,
    values.length <= MOST_NAMED ? Array.from(values, (_, index) => count(index)) : ends,
    "Values by index",
  );
}

export function distribution(values) {
  const range = summarize(values);
  if (range.min === undefined) return el("p.hint", "No element is finite.");
  return chart(histogram(values, range, BINS), [brief(range.min), brief(range.max)], "Histogram");
}

/** Rows of `width` values. A plane too large to draw is sampled. */
export function heatMap(values, width) {
  const { min = 0, max = 0 } = summarize(values);
  const strongest = Math.max(-Number(min), Number(max));
  const height = values.length / width;
  const image = new ImageData(Math.min(width, MOST_CELLS), Math.min(height, MOST_CELLS));
  for (let cell = 0; cell < image.width * image.height; cell++) {
    const row = Math.floor((Math.floor(cell / image.width) * height) / image.height);
    const value = Number(values[row * width + Math.floor(((cell % image.width) * width) / image.width)]);
    const opacity = 255 * share(Math.abs(value), 0, strongest);
    image.data.set(
      Number.isFinite(value) ? [...(value < 0 ? NEGATIVE : POSITIVE), opacity] : [...NOT_FINITE, 255],
      4 * cell,
    );
  }
  const canvas = el("canvas", { width: image.width, height: image.height, role: "img", "aria-label": "Heat map" });
  canvas.classList.toggle("in-proportion", width < 3 * height && height < 3 * width);
  canvas.getContext("2d").putImageData(image, 0, 0);
  const legend = el("figcaption", brief(-strongest), el("span.scale"), brief(strongest));
  return el("figure.heat", canvas, legend);
}

function chart(values, ticks, label) {
  const { min = 0, max = 0 } = summarize(values);
  const hasBars = values.length <= MOST_BARS;
  const [low, high] = hasBars ? [min < 0 ? min : 0, max > 0 ? max : 0] : [min, max];
  const y = (value) => HEIGHT * (1 - share(value, low, high));
  const columns = columnsOf(values);
  const step = WIDTH / columns.length;
  const trace = (mark) => columns.map((column, index) => mark(column, index * step) || "").join(" ");
  const bar = ({ min }, x) => min !== undefined && `M${x + 0.12 * step},${y(0)} V${y(min)} h${0.76 * step} V${y(0)} Z`;
  const stroke = ({ min, max }, x) => min !== undefined && `L${x + step / 2},${y(min)} V${y(max)}`;
  const flag = ({ nan, infinite }, x) => nan + infinite > 0 && `M${x},0 h${step} V${HEIGHT} H${x} Z`;
  const picture = svg(
    "svg.plot",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", role: "img", "aria-label": label },
    svg("path.not-finite", { d: trace(flag) }),
    svg("path.axis", { d: `M0,${y(0)} H${WIDTH}` }),
    hasBars ? svg("path.bars", { d: trace(bar) }) : svg("path.line", { d: trace(stroke).replace("L", "M") }),
  );
  const axis = (selector, texts) =>
    el(
      selector,
      texts.map((text) => el("span", text)),
    );
  const across = axis(ticks.length === values.length ? "div.across.each" : "div.across", ticks);
  return el("figure.chart", axis("div.up", [brief(high), brief(low)]), picture, across);
}

/** The range of each run of values that shares a column, so that no spike is lost. */
function columnsOf(values) {
  const length = Math.min(values.length, WIDTH);
  const edge = (column) => Math.floor((column * values.length) / length);
  return Array.from({ length }, (_, column) => summarize(values.subarray(edge(column), edge(column + 1))));
}
