// Quantities and types, as people read them.

export const count = (number) => number.toLocaleString("en");
export const plural = (number, noun) => `${count(number)} ${noun}${number === 1 ? "" : "s"}`;
export const rounded = (number) => number.toLocaleString("en", { maximumSignificantDigits: 3 });

export const percentage = (share) => `${rounded(100 * share)}%`;

export function duration(seconds) {
  if (seconds >= 1) return `${rounded(seconds)} s`;
  return seconds >= 1e-3 ? `${rounded(seconds * 1e3)} ms` : `${rounded(seconds * 1e6)} µs`;
}

export function bytes(size) {
  const power = Math.min(3, Math.floor(Math.log10(size || 1) / 3));
  return `${rounded(size / 1000 ** power)} ${["B", "kB", "MB", "GB"][power]}`;
}

/** The `memory` of a module's description. */
export const memory = (usage) => (!usage ? "" : usage.awake ? bytes(Number(usage.bytes)) : "asleep");

/** An element or a statistic, in five digits. Integers are never rounded. */
export function brief(value) {
  if (typeof value !== "number" || !Number.isFinite(value) || Number.isSafeInteger(value)) return String(value);
  const size = Math.abs(value);
  return size < 1e-3 || size >= 1e5 ? value.toExponential(3) : String(Number(value.toPrecision(5)));
}

/** The type of a value or of its metadata, such as `float32[≤256, 8, 8]`. */
export function type({ tag, dtype, shape, max_shape }) {
  if (tag !== "Tensor") return tag ?? "Int or Double";
  const size = (fixed, axis) => (fixed >= 0 ? fixed : max_shape?.[axis] == null ? "?" : `≤${max_shape[axis]}`);
  return (dtype ?? "Tensor") + (shape ? `[${shape.map(size).join(", ")}]` : "");
}
