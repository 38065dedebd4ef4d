// NumPy's file format: https://numpy.org/doc/stable/reference/generated/numpy.lib.format.html

import { DTYPES, fromBuffer, position, product } from "./tensor.js";

const MAGIC = [0x93, ...new TextEncoder().encode("NUMPY")];

export const isNpy = (buffer) => String(new Uint8Array(buffer.slice(0, MAGIC.length))) === String(MAGIC);

export function readNpy(buffer) {
  const { dtype, shape, isBigEndian, isColumnMajor, start } = readHeader(buffer);
  const width = DTYPES[dtype].Storage.BYTES_PER_ELEMENT;
  const content = new Uint8Array(buffer.slice(start));
  if (content.length !== product(shape) * width) {
    throw new Error(`the .npy file should have ${product(shape) * width} bytes of data, but has ${content.length}`);
  }
  for (let first = 0; isBigEndian && first < content.length; first += width) {
    content.subarray(first, first + width).reverse();
  }
  const tensor = fromBuffer(dtype, shape, content.buffer);
  if (!isColumnMajor) return tensor;
  const source = (index) => position(index, shape).reduceRight((total, place, axis) => total * shape[axis] + place, 0);
  return { ...tensor, data: tensor.data.map((_, index) => tensor.data[source(index)]) };
}

/** The parts of a file. */
export function writeNpy({ dtype, shape, data }) {
  const sizes = shape.map((size) => `${size},`).join(" ");
  const fields = `{'descr': '<${DTYPES[dtype].descr}', 'fortran_order': False, 'shape': (${sizes})}`;
  const header = `${fields.padEnd(Math.ceil((fields.length + 11) / 64) * 64 - 11)}\n`;
  return [Uint8Array.of(...MAGIC, 1, 0), Uint16Array.of(header.length), header, data];
}

function readHeader(buffer) {
  const damaged = new Error("the .npy file's header is damaged, or is not that of a plain array");
  if (buffer.byteLength < 12) throw damaged;
  const view = new DataView(buffer);
  const start = view.getUint8(6) === 1 ? 10 + view.getUint16(8, true) : 12 + view.getUint32(8, true);
  const header = new TextDecoder().decode(buffer.slice(10, start));
  const [, byteOrder, descr] = header.match(/'descr':\s*'([<>|=])(\w+)'/) ?? [];
  const [, sizes] = header.match(/'shape':\s*\(([\d,\s]*)\)/) ?? [];
  if (!descr || sizes === undefined) throw damaged;
  const dtype = Object.keys(DTYPES).find((name) => DTYPES[name].descr === descr);
  if (!dtype) throw new Error(`the .npy file's dtype is ${descr}, which no input can have`);
  const shape = (sizes.match(/\d+/g) ?? []).map(Number);
  return { dtype, shape, start, isBigEndian: byteOrder === ">", isColumnMajor: /'fortran_order':\s*True/.test(header) };
}
