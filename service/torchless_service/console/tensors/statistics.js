// What can be said of millions of elements in a pass or two. They are numbers or BigInts, in a typed array.

/** `min`, `max`, `mean` and `std` are those of the finite elements, and are undefined if there are none. */
export function summarize(values) {
  let [min, max, finite, nan, mean, squares] = [undefined, undefined, 0, 0, 0, 0];
  for (let index = 0; index < values.length; index++) {
    const value = values[index];
    const number = Number(value);
    if (Number.isNaN(number)) nan++;
    if (!Number.isFinite(number)) continue;
    if (!finite++) min = max = value;
    if (value < min) min = value;
    if (value > max) max = value;
    const step = number - mean; // Welford's method, which does not cancel
    mean += step / finite;
    squares += step * (number - mean);
  }
  const moments = finite ? { mean, std: Math.sqrt(squares / finite) } : {};
  return { min, max, ...moments, nan, infinite: values.length - finite - nan };
}

/** The indices of the largest elements, in order. NaN is not among them. */
export function largest(values, wanted) {
  const best = [];
  for (let index = 0; index < values.length; index++) {
    const value = values[index];
    if (Number.isNaN(value) || (best.length === wanted && value <= values[best[wanted - 1]])) continue;
    best.splice(best.findLastIndex((other) => values[other] >= value) + 1, 0, index);
    best.length = Math.min(best.length, wanted);
  }
  return best;
}

/** Where a value lies between two others, from 0 to 1. Halving keeps the widest doubles from overflowing. */
export function share(value, low, high) {
  const span = Number(high) / 2 - Number(low) / 2;
  return span ? Math.min(1, Math.max(0, (Number(value) / 2 - Number(low) / 2) / span)) : 0;
}

export function histogram(values, { min, max }, bins) {
  const counts = new Float64Array(bins);
  for (let index = 0; index < values.length; index++) {
    const number = Number(values[index]);
    if (Number.isFinite(number)) counts[Math.min(bins - 1, Math.floor(bins * share(number, min, max)))]++;
  }
  return counts;
}
