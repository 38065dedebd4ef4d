// A tensor is `{ tag: "Tensor", dtype, shape, data }`. `data` is a typed array, which for bfloat16 holds the bits.

const integer = (Storage, descr, bits, signed = true) => {
  const least = signed ? -(1n << (bits - 1n)) : 0n;
  return { Storage, descr, range: [least, least + (1n << bits) - 1n] };
};

/** `descr` is numpy's code. Only floats have no `range`. */
export const DTYPES = {
  float32: { Storage: Float32Array, descr: "f4" },
  float64: { Storage: Float64Array, descr: "f8" },
  float16: { Storage: globalThis.Float16Array, descr: "f2" },
  bfloat16: { Storage: Uint16Array, descr: "V2" },
  int64: integer(BigInt64Array, "i8", 64n),
  int32: integer(Int32Array, "i4", 32n),
  int16: integer(Int16Array, "i2", 16n),
  int8: integer(Int8Array, "i1", 8n),
  uint8: integer(Uint8Array, "u1", 8n, false),
  bool: integer(Uint8Array, "b1", 1n, false),
};

const MOST_ELEMENTS = 2 ** 26;
const float = new Float32Array(1);
const floatBits = new Uint32Array(float.buffer);

export const product = (shape) => shape.reduce((total, size) => total * size, 1);
export const isFloat = (dtype) => !DTYPES[dtype].range;
export const fromBuffer = (dtype, shape, buffer) => ({
  tag: "Tensor",
  dtype,
  shape,
  data: new DTYPES[dtype].Storage(buffer),
});

/** `element(index)` gives each element in row-major order. One that the dtype cannot hold is an error. */
export function generate(dtype, shape, element) {
  if (product(shape) > MOST_ELEMENTS) throw new Error(`[${shape.join(", ")}] is too large to make in a browser`);
  const data = new DTYPES[dtype].Storage(product(shape));
  for (let index = 0; index < data.length; index++) data[index] = stored(dtype, element(index));
  return { tag: "Tensor", dtype, shape, data };
}

/** An element as a number, a BigInt or a boolean. */
export function at({ dtype, data }, index) {
  if (dtype === "bool") return data[index] !== 0;
  return dtype === "bfloat16" ? fromBfloat16(data[index]) : data[index];
}

/** The elements in an array that can be compared and summed. */
export function elements({ dtype, data }) {
  return dtype === "bfloat16" ? new Float32Array(new Uint32Array(data).map((bits) => bits << 16).buffer) : data;
}

export function converted(tensor, dtype) {
  return dtype === tensor.dtype ? tensor : generate(dtype, tensor.shape, (index) => at(tensor, index));
}

/** The elements are repeated or cut to fill the new shape. */
export function resized(tensor, shape) {
  const { dtype, data } = tensor;
  if (product(shape) === data.length) return { ...tensor, shape };
  return generate(dtype, shape, (index) => (data.length ? at(tensor, index % data.length) : 1));
}

export function position(index, shape) {
  return shape.map((size, axis) => Math.floor(index / product(shape.slice(axis + 1))) % size);
}

/** The float of that dtype which is nearest to the number. */
export function nearest(dtype, number) {
  if (dtype === "bfloat16") return fromBfloat16(toBfloat16(number));
  return dtype === "float16" ? Math.f16round(number) : dtype === "float32" ? Math.fround(number) : number;
}

function stored(dtype, value) {
  const { range } = DTYPES[dtype];
  if (range) {
    const isExact = typeof value !== "number" || Number.isInteger(value);
    if (isExact && value >= range[0] && value <= range[1]) return dtype === "int64" ? BigInt(value) : Number(value);
  } else {
    const number = Number(value);
    if (Number.isFinite(nearest(dtype, number)) === Number.isFinite(number)) {
      return dtype === "bfloat16" ? toBfloat16(number) : number;
    }
  }
  throw new Error(`${dtype} cannot hold ${value}`);
}

function fromBfloat16(bits) {
  floatBits[0] = bits << 16;
  return float[0];
}

function toBfloat16(number) {
  float[0] = number;
  const tieToEven = (floatBits[0] >>> 16) & 1;
  return Number.isNaN(number) ? 0x7fc0 : (floatBits[0] + 0x7fff + tieToEven) >>> 16;
}
