// The report of `verify`.

import { button, card, el, table } from "../dom.js";
import { brief } from "../format.js";

export function verification({ ok, results, advice }, onclose) {
  const wasCompared = results.some(({ status }) => status === "passed");
  const [look, verdict] = !ok
    ? ["failed", "Failed"]
    : wasCompared
      ? ["passed", "Passed"]
      : ["ran", "Nothing to compare"];
  return card(
    "Verification",
    [el(`strong.badge.${look}`, { role: "status" }, verdict), button("Close", onclose)],
    table(["Method", "Inputs", "Result", "Detail"], results.map(row)),
    advice && el("p.hint", advice),
  );
}

function row({ method, source, index, status, error, largest_error: largest }) {
  const detail = largest ? `The largest error is ${brief(largest.error)}` : status === "ran" && "No expected outputs";
  return [
    el("code", method),
    source === "bundled" ? `bundled set ${index}` : source,
    el("span", { class: `badge ${status}` }, status),
    error ?? detail,
  ];
}
