// A call as code: `{ code, files }`. Tensors too large to spell out are in `files`, which maps a name to its parts.

import { methodPath, modulePath } from "./api.js";
import { ROOT } from "./http.js";
import { stringify } from "./json.js";
import { writeNpy } from "./tensors/npy.js";
import { MOST_SPELLED, shortest, spell, toText } from "./tensors/text.js";
import { HEADER_LENGTH, encodeInputs } from "./tensors/wire.js";

const isLarge = (value) => value.data?.length > MOST_SPELLED;
const shellQuoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;
const pythonQuoted = JSON.stringify;

function curl(path, needsKey, options) {
  const key = needsKey ? ['-H "Authorization: Bearer $TORCHLESS_API_KEY"'] : [];
  return [`curl ${shellQuoted(ROOT + path)}`, ...key, ...options].join(" \\\n  ");
}

export function taskAsCurl({ path, json, file, needsKey }) {
  const options = file
    ? [`--data-binary ${shellQuoted(`@${file.name}`)}`]
    : ["-H 'Content-Type: application/json'", `-d ${shellQuoted(stringify(json))}`];
  return { code: curl(path, needsKey, options), files: {} };
}

export function asCurl({ module, method, inputs, needsKey }) {
  const path = method === "forward" ? modulePath(module, "forward") : methodPath(module, method, "execute");
  const lines = [];
  const files = {};
  if (inputs.some(isLarge)) {
    const { parts, headerLength } = encodeInputs(inputs);
    lines.push(`-H '${HEADER_LENGTH}: ${headerLength}'`, "--data-binary @request.bin");
    files["request.bin"] = parts;
  } else {
    const listed = (value) => ({ ...value, data: value.data && Array.from(value.data, (_, i) => shortest(value, i)) });
    lines.push(`-d ${shellQuoted(stringify({ inputs: inputs.map(listed) }))}`);
  }
  return { code: curl(path, needsKey, lines), files };
}

export function asPython({ module, method, inputs, needsKey }) {
  const files = {};
  const expressions = inputs.map((value, index) => {
    if (!isLarge(value)) return value.tag === "Tensor" ? pythonArray(value) : pythonScalar(value);
    files[`input_${index}.npy`] = writeNpy(value);
    return `np.load("input_${index}.npy")${value.dtype === "bfloat16" ? ".view(ml_dtypes.bfloat16)" : ""}`;
  });
  const key = needsKey ? ', api_key=os.environ["TORCHLESS_API_KEY"]' : "";
  const pin = module.pin ? `, version=${Number(module.pin)}` : "";
  const lines = [
    needsKey && "import os\n",
    inputs.some(({ dtype }) => dtype === "bfloat16") && "import ml_dtypes",
    inputs.some(({ dtype }) => dtype) && "import numpy as np",
    "from torchless_service import Client\n",
    `with Client(${pythonQuoted(ROOT.slice(0, -1))}${key}) as client:`,
    `    outputs = client.module(${pythonQuoted(module.handle)}${pin}).run(`,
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
