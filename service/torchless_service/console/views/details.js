// A method's metadata.

import { card, el, facts, ranking, table } from "../dom.js";
import { bytes, count, plural, type } from "../format.js";

export const methodDetails = (meta) => el("div.columns", signature(meta), operators(meta));

function signature(meta) {
  const rows = (role, specs) => specs.map((spec) => [role, el("code", spec.name), el("code", type(spec)), notes(spec)]);
  const outputs = meta.outputs ? rows("Output", meta.outputs) : [["Outputs", "", "", "known once it has run"]];
  const planned = meta.memory_planned_buffer_sizes?.reduce((total, size) => total + Number(size), 0);
  return card(
    "Signature",
    null,
    table(
      ["Role", "Name", "Type", "Notes"],
      [...rows("Input", meta.inputs), ...outputs, ...rows("Buffer", meta.attributes)],
    ),
    facts({
      "Runs on": meta.providers?.join(", "),
      Precision: meta.precision?.name,
      Delegates: [...new Set(meta.backends)].join(", "),
      "Planned memory": planned === undefined ? null : bytes(planned),
      Batchable: meta.batchable ? "yes" : `no: ${meta.why_not_batchable}`,
      State: meta.stateful ? "kept between calls" : "none",
    }),
  );
}

function notes(spec) {
  const isReordered = spec.dim_order?.some((axis, index) => axis !== index);
  const all = [
    "value" in spec && `fixed at ${spec.value}`,
    "default" in spec && `default ${spec.default ?? "None"}`,
    spec.nullable && "may be None",
    isReordered && `dim_order ${spec.dim_order.join(", ")}`,
    spec.nbytes != null && `${spec.shape.includes(-1) ? "up to " : ""}${bytes(Number(spec.nbytes))}`,
  ];
  return all.filter(Boolean).join("; ");
}

function operators(meta) {
  const sorted = Object.entries(meta.operators).sort(([, a], [, b]) => b - a);
  const rows = sorted.map(([name, uses]) => ({ name, text: count(uses), share: uses / sorted[0][1] }));
  return card(
    "Operators",
    meta.num_instructions != null && el("span.hint", plural(meta.num_instructions, "instruction")),
    rows.length ? el("div.scrolls.operators", ranking(rows)) : el("p.hint", "It calls none."),
  );
}
