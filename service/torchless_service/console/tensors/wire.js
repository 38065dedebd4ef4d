// Tagged values in requests and answers.

import { parse, stringify } from "../json.js";
import { fromBuffer } from "./tensor.js";
import { fromList } from "./text.js";

export const HEADER_LENGTH = "Inference-Header-Content-Length";

/** A value from an answer in JSON. */
export function fromJson(value) {
  if (value.tag === "Tensor") return fromList(value.dtype, value.shape, value.data);
  return value.tag === "Double" ? { tag: "Double", value: Number(value.value) } : value;
}

/** The parts of a body: the JSON, then each tensor's bytes. */
export function encodeInputs(inputs) {
  const heads = inputs.map(({ data, ...head }) => ({ ...head, nbytes: data?.byteLength }));
  const header = new TextEncoder().encode(stringify({ inputs: heads }));
  return { parts: [header, ...inputs.map(({ data }) => data ?? "")], headerLength: header.length };
}

export function decodeOutputs(buffer, headerLength) {
  let end = headerLength;
  const take = (size) => buffer.slice(end, (end += size));
  const { outputs } = parse(new TextDecoder().decode(buffer.slice(0, headerLength)));
  return outputs.map((value) =>
    "nbytes" in value ? fromBuffer(value.dtype, value.shape, take(value.nbytes)) : fromJson(value),
  );
}
