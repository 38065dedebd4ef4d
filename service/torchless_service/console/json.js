// JSON that keeps every digit of an int64.

/** An integer that a double cannot hold comes out as a BigInt. */
export function parse(text) {
  const exact = (_, value, { source }) =>
    typeof value === "number" && !Number.isSafeInteger(value) && /^-?\d+$/.test(source) ? BigInt(source) : value;
  // A reviver is slow on a large tensor, so it runs only where there is a long integer.
  return JSON.parse(text, /(?<![.\d])\d{16}/.test(text) ? exact : undefined);
}

/** NaN and the infinities become strings, as the server spells them. */
export function stringify(content) {
  return JSON.stringify(content, (_, value) => {
    if (typeof value === "bigint") return JSON.rawJSON(String(value));
    if (Object.is(value, -0)) return JSON.rawJSON("-0.0");
    return typeof value === "number" && !Number.isFinite(value) ? String(value) : value;
  });
}
