// A tensor in one line.

import { facts } from "../dom.js";
import { brief, count } from "../format.js";
import { summarize } from "../tensors/statistics.js";
import { elements } from "../tensors/tensor.js";

export function summary(tensor) {
  const { min, max, mean, std, nan, infinite } = summarize(elements(tensor));
  const finite = min === undefined ? {} : { min: brief(min), max: brief(max), mean: brief(mean), std: brief(std) };
  return facts({ ...finite, NaN: nan > 0 && count(nan), infinite: infinite > 0 && count(infinite) });
}
