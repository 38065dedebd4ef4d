// Where a call's time goes: each layer as a box whose width is its time, under the layer that holds it.

import * as api from "../api.js";
import { button, card, download, el, fill, ranking } from "../dom.js";
import { duration, percentage, type } from "../format.js";
import { stringify } from "../json.js";

const SLOWEST = 8;
const LEAST_SHARE = 0.002;

export async function profileCard({ module, method, inputs }) {
  const profile = await api.json("POST", api.methodPath(module, method, "profile"), api.withInputs(inputs));
  const { layers, seconds, runs } = profile;
  const describe = (spent) => `${duration(spent)}, ${percentage(spent / seconds)}`;
  const slowest = layers.slice(0, SLOWEST);
  const row = (layer) => ({
    name: layer.name,
    text: describe(layer.seconds),
    share: layer.seconds / slowest[0].seconds,
  });

  function box(layer, path, parentSeconds) {
    const title = `${path.join(".") || method}: ${describe(layer.seconds)}`;
    const visible = [...layer.children].filter(([, child]) => child.seconds >= LEAST_SHARE * seconds);
    const children = visible.map(([name, child]) => box(child, [...path, name], layer.seconds));
    const node = el("div.layer", el("span.name", { title }, path.at(-1) ?? method), el("div.layers", children));
    node.style.width = `${(100 * layer.seconds) / parentSeconds}%`;
    return node;
  }

  const tree = treeOf(layers);
  const save = button("Save trace", () => download(`${method}-trace.json`, [stringify(profile)]));
  const element = card(
    "Profile",
    [save, button("Close", () => fill(element.parentNode))],
    el("p.hint", `${duration(seconds)} in kernels on ${inputs.map(type).join(", ")}: the median of ${runs} warm runs.`),
    el("div.profile", { role: "img", "aria-label": "Time by layer" }, box(tree, [], tree.seconds)),
    ranking(slowest.map(row)),
  );
  return element;
}

/** Adds the times up along the dotted names. A layer that has none is named by its operator, in brackets. */
function treeOf(layers) {
  const branch = () => ({ seconds: 0, children: new Map() });
  const root = branch();
  const inModelOrder = layers.toSorted((a, b) => a.name.localeCompare(b.name, "en", { numeric: true }));
  for (const { name, seconds } of inModelOrder) {
    let node = root;
    root.seconds += seconds;
    for (const part of name.startsWith("(") ? [name] : name.split(".")) {
      if (!node.children.has(part)) node.children.set(part, branch());
      node = node.children.get(part);
      node.seconds += seconds;
    }
  }
  return root;
}
