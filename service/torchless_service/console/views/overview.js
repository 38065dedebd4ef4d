// The first page: the whole server's traffic, its modules, and a place to load another.

import { card, el, empty, fill, table, whenChanged } from "../dom.js";
import { bytes, count, duration, plural, rounded } from "../format.js";
import { latest, traffic } from "../metrics.js";
import { linkTo } from "../route.js";
import { isClone, live, server } from "../server.js";
import { trafficTiles } from "./traffic.js";
import { uploadCard } from "./upload.js";

export function overviewPage() {
  const title = el("header.title", el("h1", "Overview"), gauges());
  return [title, trafficTiles(), card("Loaded modules", null, moduleTable()), uploadCard];
}

function gauges() {
  const node = el("div.badges");
  return live(node, () => {
    const [memory, queued, errors] = ["memory_bytes", "queued_calls", "errors_total"].map((name) =>
      latest(`torchless_${name}`),
    );
    const texts = memory ? [`${bytes(memory)} of memory`, `${count(queued)} queued`, plural(errors, "error")] : [];
    fill(
      node,
      texts.map((text) => el("span.badge", text)),
    );
  });
}

/** Only the figures are redrawn at each poll, so that focus and scrolling stay where they are. */
function moduleTable() {
  const node = el("div.modules");
  const headings = ["Handle", "Format", "Methods", "Calls", "Per second", "Median"];
  const none = empty("Nothing is loaded yet", el("p", "Drop a program below, or start the server with --demo."));
  const list = whenChanged((modules) => fill(node, modules.length ? table(headings, modules.map(moduleRow)) : none));
  return live(node, () => {
    const modules = server.modules.filter((module) => !isClone(module));
    list(modules);
    node.querySelectorAll("tbody tr").forEach((row, index) => {
      const { handle, label } = modules[index];
      const { total, rate = 0, median } = traffic(label);
      // Handles that the server made up share one label, so none of them has figures of its own.
      const figures = label === handle ? [count(total), rounded(rate), median && duration(median)] : [];
      [...row.cells].slice(3).forEach((cell, at) => fill(cell, figures[at] ?? "–"));
    });
  });
}

function moduleRow({ handle, format, methods, stateful }) {
  return [
    el("a", { href: linkTo(handle) }, handle),
    [el("span.badge", `.${format}`), stateful && el("span.badge", "stateful")],
    methods.length > 3 ? plural(methods.length, "method") : el("code", methods.join(", ")),
    ...["", "", ""],
  ];
}
