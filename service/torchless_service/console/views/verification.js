// The report of `verify`.

import { button, card, el, table } from "../dom.js";
import { brief } from "../format.js";

/** Ones are made up, and may be invalid inputs, so a method that refuses them has not failed. */
export const isFailure = ({ status, source }) => status === "failed" && source !== "ones";

export function verification({ results, advice }, onclose) {
  const [look, verdict] = verdictOn(results);
  return card(
    "Verification",
    [el(`strong.badge.${look}`, { role: "status" }, verdict), button("Close", onclose)],
    table(["Method", "Inputs", "Result", "Detail"], results.map(row)),
    advice && el("p.hint", advice),
  );
}

function verdictOn(results) {
  if (results.some(isFailure)) return ["failed", "Failed"];
  return results.some(({ status }) => status === "passed") ? ["passed", "Passed"] : ["ran", "Nothing to compare"];
}

function row(result) {
  const { method, source, index, error, largest_error: largest } = result;
  const refusedOnes = result.status === "failed" && !isFailure(result);
  const status = refusedOnes ? "skipped" : result.status;
  const detail = largest ? `The largest error is ${brief(largest.error)}` : status === "ran" && "No expected outputs";
  return [
    el("code", method),
    source === "bundled" ? `bundled set ${index}` : source,
    el("span", { class: `badge ${status}` }, status),
    refusedOnes ? `It does not take made-up ones: ${error}` : (error ?? detail),
  ];
}
