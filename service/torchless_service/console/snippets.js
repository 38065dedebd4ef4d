// A call as code: `{ code, files }`. Tensors too large to spell out are in `files`, which maps a name to its parts.

import { ROOT, methodPath, modulePath } from "./api.js";
import { stringify } from "./json.js";
import { writeNpy } from "./tensors/npy.js";
import { MOST_SPELLED, shortest, spell, toText } from "./tensors/text.js";
import { HEADER_LENGTH, encodeInputs } from "./tensors/wire.js";

const isLarge = (value) => value.data?.length > MOST_SPELLED;
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const pythonQuoted = JSON.stringify;

export function asCurl({ handle, method, inputs, needsKey }) {
  const path = method === "forward" ? `${modulePath(handle)}/forward` : `${methodPath(handle, method)}/execute`;
  const lines = [`curl ${shellQuoted(ROOT + path)}`];
  const files = {};
  if (needsKey) lines.push('-H "Authorization: Bearer $TORCHLESS_API_KEY"');
  if (inputs.some(isLarge)) {
    const { parts, headerLength } = encodeInputs(inputs);
    lines.push(`-H '${HEADER_LENGTH}: ${headerLength}'`, "--data-binary @request.bin");
    files["request.bin"] = parts;
  } else {
    const listed = (value) => ({ ...value, data: value.data && Array.from(value.data, (_, i) => shortest(value, i)) });
    lines.push(`-d ${shellQuoted(stringify({ inputs: inputs.map(listed) }))}`);
  }
  return { code: lines.join(" \\\n  "), files };
}

export function asPython({ handle, method, inputs, needsKey }) {
  const files = {};
  const expressions = inputs.map((value, index) => {
    if (!isLarge(value)) return value.tag === "Tensor" ? pythonArray(value) : pythonScalar(value);
    files[`input_${index}.npy`] = writeNpy(value);
    return `np.load("input_${index}.npy")${value.dtype === "bfloat16" ? ".view(ml_dtypes.bfloat16)" : ""}`;
  });
  const key = needsKey ? ', api_key=os.environ["TORCHLESS_API_KEY"]' : "";
  const lines = [
    needsKey && "import os\n",
    inputs.some(({ dtype }) => dtype === "bfloat16") && "import ml_dtypes",
    inputs.some(({ dtype }) => dtype) && "import numpy as np",
    "from torchless_service import Client\n",
    `with Client(${pythonQuoted(ROOT.slice(0, -1))}${key}) as client:`,
    `    outputs = client.module(${pythonQuoted(handle)}).run(`,
    ...[pythonQuoted(method), ...expressions].map(
      (expression) => `        ${expression.replaceAll("\n", "\n        ")},`,
    ),
    "    )",
    "print(outputs)",
  ];
  return { code: lines.filter(Boolean).join("\n"), files };
}

function pythonArray(tensor) {
  const dtype = tensor.dtype === "bfloat16" ? "ml_dtypes.bfloat16" : `np.${tensor.dtype}`;
  if (!tensor.data.length) return `np.zeros([${tensor.shape.join(", ")}], ${dtype})`;
  const spelling = (value) =>
    tensor.dtype.includes("float") && Math.abs(value) > 1e15 ? pythonFloat(value) : pythonNumber(value);
  return `np.array(${toText(tensor, spelling).replaceAll("\n", `\n${" ".repeat("np.array(".length)}`)}, ${dtype})`;
}

function pythonScalar({ tag, value }) {
  if (tag === "None") return "None";
  return tag === "String" ? pythonQuoted(value) : tag === "Double" ? pythonFloat(value) : pythonNumber(value);
}

function pythonNumber(value) {
  const words = {
    true: "True",
    false: "False",
    NaN: 'float("nan")',
    Infinity: 'float("inf")',
    "-Infinity": '-float("inf")',
  };
  return words[value] ?? spell(value);
}

const pythonFloat = (value) => pythonNumber(value).replace(/^-?\d+$/, "$&.0");
