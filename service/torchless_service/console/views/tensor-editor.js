// Edits a tensor: as text, by filling a shape, or from a .npy file or a picture.

import { button, el, fill, labelled, select } from "../dom.js";
import { plural, type } from "../format.js";
import { isNpy, readNpy } from "../tensors/npy.js";
import { DTYPES, converted, generate, isFloat, product, resized } from "../tensors/tensor.js";
import { MOST_SPELLED, fromText, toText } from "../tensors/text.js";
import { pictureOptions } from "./picture.js";
import { summary } from "./summary.js";

const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
const FILLS = {
  Zeros: () => 0,
  Ones: () => 1,
  // 0 and 1 are valid as indices and as masks.
  Random: (dtype) => (isFloat(dtype) ? Math.round(normal() * 1000) / 1000 : Math.round(Math.random())),
};

export function tensorEditor(spec) {
  /** `fault` is why the controls do not describe a tensor just now. */
  let [tensor, fault, picture] = [null, null, null];

  const shapeBox = el("input.shape", { placeholder: "scalar", spellcheck: "false", onchange: () => edit(reshaped) });
  const dtypeBox = select(Object.keys(DTYPES), { onchange: () => edit(retyped) });
  const textBox = el("textarea", {
    "aria-label": `Values of ${spec.name}`,
    spellcheck: "false",
    wrap: "off",
    oninput: onText,
  });
  const picker = el("input", {
    type: "file",
    accept: ".npy,image/*",
    hidden: true,
    onchange: () => open(picker.files[0]),
  });
  const [source, large, message] = [el("div.source"), el("div.large"), el("p.fault", { role: "alert" })];
  const fills = Object.entries(FILLS).map(([name, element]) => button(name, () => edit(() => filled(element))));
  const tools = el(
    "div.tools",
    !spec.dtype && labelled("Dtype", dtypeBox),
    labelled("Shape", shapeBox),
    el(
      "div.fills",
      fills,
      button("File…", () => picker.click(), { title: "A .npy file or an image" }),
      picker,
    ),
  );
  const element = el(
    "div.tensor-field",
    { onfile: ({ detail }) => open(detail) },
    tools,
    source,
    textBox,
    large,
    message,
  );

  function attempt(make) {
    try {
      [tensor, fault] = [make(), null];
      [shapeBox.value, dtypeBox.value] = [tensor.shape.join(", "), tensor.dtype];
    } catch (error) {
      fault = error;
    }
    fill(message, fault?.message);
  }

  function show(make) {
    attempt(make);
    if (fault) return;
    textBox.hidden = tensor.data.length > MOST_SPELLED;
    textBox.value = textBox.hidden ? "" : toText(tensor);
    textBox.rows = Math.min(8, textBox.value.split("\n").length);
    fill(large, textBox.hidden && [el("p.hint", plural(tensor.data.length, "element")), summary(tensor)]);
  }

  function edit(make) {
    show(make);
    element.dispatchEvent(new Event("input", { bubbles: true }));
  }

  function setSource(note, options = null) {
    picture = options;
    fill(source, note && el("p.hint", note), options?.element);
  }

  function onText() {
    setSource(null);
    attempt(() => fromText(textBox.value, dtypeBox.value));
  }

  function filled(value) {
    const dtype = dtypeBox.value;
    setSource(null);
    return generate(dtype, parseShape(shapeBox.value), () => value(dtype));
  }

  const fromPicture = () => picture.tensor(dtypeBox.value, parseShape(shapeBox.value));
  const retyped = () => (picture ? fromPicture() : converted(tensor, dtypeBox.value));

  function reshaped() {
    if (picture) return fromPicture();
    const shape = parseShape(shapeBox.value);
    if (product(shape) !== tensor.data.length) setSource(null);
    return resized(tensor, shape);
  }

  async function open(file) {
    if (!file) return;
    picker.value = "";
    const content = await contentOf(file).catch((error) => error);
    edit(() => {
      setSource(null);
      if (content instanceof Error) throw content;
      return content instanceof ImageBitmap ? usePicture(file.name, content) : useArray(file.name, content);
    });
  }

  function useArray(name, array) {
    const dtype = spec.dtype ?? array.dtype;
    setSource(`${name}: ${type(array)}${dtype === array.dtype ? "" : `, converted to ${dtype}`}`);
    return dtype === array.dtype ? array : converted(array, dtype);
  }

  function usePicture(name, bitmap) {
    const options = pictureOptions(bitmap, spec, tensor.shape, dtypeBox.value, () => edit(fromPicture));
    setSource(`${name}: ${bitmap.width} × ${bitmap.height} pixels`, options);
    shapeBox.value = options.shape.join(", ");
    return fromPicture();
  }

  return {
    element,
    read() {
      if (fault) throw fault;
      return tensor;
    },
    set(value) {
      const dtype = spec.dtype ?? spec.sample_dtype ?? "float32";
      tensor = generate(dtype, [0], () => 0); // something to resize, even if the ones are too many
      dtypeBox.value = dtype;
      setSource(null);
      show(() => value ?? generate(dtype, spec.shape?.map((size) => (size < 0 ? 1 : size)) ?? [1], () => 1));
    },
  };
}

function parseShape(text) {
  const sizes = text.split(/[\s,x×[\]()]+/).filter(Boolean);
  if (!sizes.every((size) => /^\d+$/.test(size))) throw new Error("a shape is a list of sizes, such as 1, 3, 224, 224");
  return sizes.map(Number);
}

async function contentOf(file) {
  const buffer = await file.arrayBuffer();
  if (isNpy(buffer)) return readNpy(buffer);
  return createImageBitmap(file, { colorSpaceConversion: "none" }).catch(() => {
    throw new Error(`${file.name} is neither a .npy file nor an image that this browser can read`);
  });
}
