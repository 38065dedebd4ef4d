// The first page: the whole server's traffic, its modules, and a place to load another.

import { card, el, empty, fill, table, whenChanged } from "../dom.js";
import { bytes, count, duration, memory, plural, rounded } from "../format.js";
import { uploadCard } from "../loading/form.js";
import { latest, traffic } from "../metrics.js";
import { linkTo } from "../route.js";
import { isClone, live, server } from "../server.js";
import { trafficTiles } from "./traffic.js";

export function overviewPage() {
  const title = el("header.title", el("h1", "Overview"), gauges());
  return [title, trafficTiles(), card("Loaded modules", null, moduleTable()), unavailableCard(), uploadCard];
}

function gauges() {
  const node = el("div.badges");
  return live(node, () => {
    const used = latest("torchless_memory_bytes");
    const budget = latest("torchless_memory_budget_bytes");
    const queued = `${count(latest("torchless_queued_calls"))} queued`;
    const errors = plural(latest("torchless_errors_total"), "error");
    const texts = used ? [`${bytes(used)} of ${bytes(budget)} of memory`, queued, errors] : [];
    fill(
      node,
      texts.map((text) => el("span.badge", text)),
    );
  });
}

/** Only the figures are redrawn at each poll, so that focus and scrolling stay where they are. */
function moduleTable() {
  const node = el("div.modules");
  const headings = ["Handle", "Format", "Does", "Calls", "Per second", "Median", "Memory"];
  const none = empty("Nothing is loaded yet", el("p", "Drop a program below, or start the server with --demo."));
  const list = whenChanged((modules) => fill(node, modules.length ? table(headings, modules.map(moduleRow)) : none));
  return live(node, () => {
    const modules = server.modules.filter((module) => !isClone(module));
    list(
      modules.map(({ handle, format, methods, tasks, versions, stateful }) => ({
        handle,
        format,
        methods,
        tasks,
        versions,
        stateful,
      })),
    );
    node.querySelectorAll("tbody tr").forEach((row, index) => {
      const { handle, label } = modules[index];
      const { total, rate = 0, median } = traffic({ module: label });
      // Handles that the server made up share one label, so none of them has figures of its own.
      const calls = label === handle ? [count(total), rounded(rate), median && duration(median)] : [null, null, null];
      const figures = [...calls, memory(modules[index].memory)];
      [...row.cells].slice(3).forEach((cell, at) => fill(cell, figures[at] ?? "–"));
    });
  });
}

function moduleRow({ handle, format, methods, tasks, versions, stateful }) {
  const names = tasks.length ? tasks : methods;
  const badges = [`.${format}`, stateful && "stateful", versions.length > 1 && plural(versions.length, "version")];
  return [
    el("a", { href: linkTo({ handle }) }, handle),
    badges.map((text) => text && el("span.badge", text)),
    names.length > 3 ? plural(names.length, "method") : el("code", names.join(", ")),
    ...["", "", "", ""],
  ];
}

/** It is empty while everything that the server has is serving. */
function unavailableCard() {
  const node = el("div.stack");
  const row = ({ handle, version, state, reason }) => [
    el("a", { href: linkTo({ handle }) }, handle),
    String(version),
    el("span", { class: `badge ${state}` }, state),
    reason,
  ];
  const list = whenChanged((versions) => {
    const rows = table(["Handle", "Version", "State", "Reason"], versions.map(row));
    fill(node, versions.length > 0 && card("Not serving", null, rows));
  });
  return live(node, () => list(server.unavailable));
}
