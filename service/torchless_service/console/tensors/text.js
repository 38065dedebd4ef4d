// Tensors as nested lists that a person can read and edit.

import { parse } from "../json.js";
import { at, generate, isFloat, nearest, product } from "./tensor.js";

/** More than this are not spelled out. */
export const MOST_SPELLED = 1024;

const DECIMAL = /^(-?)(\d+)(?:\.(\d+))?(?:e([-+]?\d{1,3}))?$/i;
const SPECIALS = ["NaN", "Infinity", "-Infinity"];

/** An element in the fewest digits that give the same bits back. */
export function shortest(tensor, index) {
  const value = at(tensor, index);
  if (!isFloat(tensor.dtype) || !Number.isFinite(value) || value === 0) return value;
  if (Number.isInteger(value) && Math.abs(value) < 1e5) return value;
  for (let digits = 1; ; digits++) {
    const short = Number(value.toPrecision(digits));
    if (nearest(tensor.dtype, short) === value) return short;
  }
}

export const spell = (value) => (Object.is(value, -0) ? "-0.0" : String(value));

/** Each row of the last dimension is on its own line. */
export function toText(tensor, spelling = spell) {
  const nested = (axis, start) => {
    if (axis === tensor.shape.length) return spelling(shortest(tensor, start));
    const step = product(tensor.shape.slice(axis + 1));
    const items = Array.from({ length: tensor.shape[axis] }, (_, index) => nested(axis + 1, start + index * step));
    return `[${items.join(step > 1 ? `,\n${" ".repeat(axis + 1)}` : ", ")}]`;
  };
  return tensor.data.length ? nested(0, 0) : "[]";
}

/** The digits of a literal such as 1.5e18, which a double might round. It is null if that is no whole number. */
export function wholeNumber(literal) {
  const [, sign, whole, fraction = "", exponent = 0] = literal.match(DECIMAL) ?? [];
  if (!whole) return null;
  const shift = BigInt(exponent) - BigInt(fraction.length);
  const digits = BigInt(sign + whole + fraction);
  if (shift >= 0) return String(digits * 10n ** shift);
  return digits % 10n ** -shift ? null : String(digits / 10n ** -shift);
}

/** The shape follows the nesting. */
export function fromText(text, dtype) {
  const exactly = (literal) => {
    const digits = wholeNumber(literal);
    if (digits === null || digits.length > 20) throw new Error(`${dtype} cannot hold ${literal}`);
    return digits;
  };
  const lists = parseLists(isFloat(dtype) ? text : text.replace(/-?\d+(\.\d+)?(e[-+]?\d+)?/gi, exactly));
  const shape = [];
  for (let level = lists; Array.isArray(level); level = level[0]) shape.push(level.length);
  const leaves = (item, axis) => {
    if ((Array.isArray(item) ? item.length : undefined) !== shape[axis]) throw new Error("the lists differ in length");
    return axis === shape.length ? [item] : item.flatMap((inner) => leaves(inner, axis + 1));
  };
  return fromList(dtype, shape, leaves(lists, 0));
}

/** The flat `data` of the server's JSON. */
export function fromList(dtype, shape, items) {
  return generate(dtype, shape, (index) => {
    const item = items[index];
    if (SPECIALS.includes(item)) return Number(item);
    if (["number", "bigint", "boolean"].includes(typeof item)) return item;
    throw new Error(`${JSON.stringify(item)} is not a number`);
  });
}

function parseLists(text) {
  try {
    return parse(text.replace(/"?(NaN|-?Infinity)"?/g, '"$1"'));
  } catch {
    throw new Error("expected numbers in nested lists, such as [[1, 2.5], [NaN, 0]]");
  }
}
