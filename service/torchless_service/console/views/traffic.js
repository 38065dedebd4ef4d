// Live throughput and latency.

import { el, fill, svg } from "../dom.js";
import { duration, rounded } from "../format.js";
import { traffic } from "../metrics.js";
import { live, server } from "../server.js";

const TILES = [
  ["rate", "Calls per second", rounded],
  ["median", "Median latency", duration],
  ["slowest", "99th percentile", duration],
];
const [WIDTH, HEIGHT] = [240, 48];

/** For one `module` label of the metrics, or without one for all. */
export function trafficTiles(label) {
  const node = el("section.traffic", { "aria-label": "Traffic", title: "The last minute" });
  return live(node, () => {
    const figures = traffic({ module: label });
    const tile = ([key, name, format]) => {
      const text = figures[key] === undefined || server.status !== "connected" ? "–" : format(figures[key]);
      return el("div.tile", el("dl", el("dt", name), el("dd", text)), sparkline(figures.points, key));
    };
    fill(node, TILES.map(tile));
  });
}

function sparkline(points, key) {
  const known = points.filter((point) => point[key] !== undefined);
  const most = Math.max(...known.map((point) => point[key])) || 1;
  const line = known.map((point) => `${WIDTH * point.x},${HEIGHT * (1 - point[key] / most)}`).join(" L");
  const area = () => `M${WIDTH * known[0].x},${HEIGHT} L${line} V${HEIGHT} Z`;
  return svg(
    "svg.plot",
    { viewBox: `0 0 ${WIDTH} ${HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true },
    svg("path.axis", { d: `M0,${HEIGHT} H${WIDTH}` }),
    known.length > 0 && [svg("path.area", { d: area() }), svg("path.line", { d: `M${line} h0` })],
  );
}
