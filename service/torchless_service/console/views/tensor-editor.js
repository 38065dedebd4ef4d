// Edits a tensor: as text, by filling a shape, or from a .npy file or a picture.

import { button, el, fill, labelled, select } from "../dom.js";
import { plural, type } from "../format.js";
import { inkStyleOf, toInkTensor } from "../tensors/ink.js";
import { isNpy, readNpy } from "../tensors/npy.js";
import { DTYPES, converted, generate, isFloat, product, resized } from "../tensors/tensor.js";
import { MOST_SPELLED, fromText, toText } from "../tensors/text.js";
import { pictureOptions, startingShape } from "./picture.js";
import { sketchPad } from "./sketch.js";
import { summary } from "./summary.js";

const normal = () => Math.sqrt(-2 * Math.log(1 - Math.random())) * Math.cos(2 * Math.PI * Math.random());
const FILLS = {
  Zeros: () => 0,
  Ones: () => 1,
  // 0 and 1 are valid as indices and as masks.
  Random: (dtype) => (isFloat(dtype) ? Math.round(normal() * 1000) / 1000 : Math.round(Math.random())),
};

/** `{ element, read, set, open(file) }`. If the `example` is of strokes on paper, there is also a pad to draw on. */
export function tensorEditor(spec, example) {
  let tensor = null;
  /** The values as they were last given. Each new shape or dtype is made from these, so a slip loses nothing. */
  let given = null;
  /** Why the controls do not describe a tensor just now. */
  let fault = null;
  /** Text that cannot be read yet is never written over by a new shape. */
  let textFault = null;
  /** Gives the picture or the drawing as a tensor of a dtype and a shape. */
  let render = null;
  let options = null;

  const inkStyle = inkStyleOf(example);
  const pad = inkStyle && sketchPad(inkStyle, (canvas) => take(() => useDrawing(canvas)));
  const shapeBox = el("input.shape", { placeholder: "scalar", spellcheck: "false", onchange: () => edit(remade) });
  const dtypeBox = select(Object.keys(DTYPES), { onchange: () => edit(remade) });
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
  const source = el("div.source");
  const large = el("div.large");
  const message = el("p.fault", { role: "alert" });
  const fills = Object.entries(FILLS).map(([name, element]) => button(name, () => edit(() => filled(element))));
  const chooser = button("File…", () => picker.click(), { title: "A .npy file or an image. You can also drop one." });
  const tools = el(
    "div.tools",
    !spec.dtype && labelled("Dtype", dtypeBox),
    labelled("Shape", shapeBox),
    el("div.fills", fills, chooser, picker),
  );
  const element = el("div.tensor-field", tools, pad?.element, source, textBox, large, message);

  function attempt(make) {
    try {
      tensor = make();
      fault = null;
      shapeBox.value = tensor.shape.join(", ");
      dtypeBox.value = tensor.dtype;
      pad?.show(tensor);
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

  function give(values, note) {
    given = values;
    render = null;
    textFault = null;
    fill(source, note && el("p.hint", note));
    return values;
  }

  function onText() {
    attempt(() => give(fromText(textBox.value, dtypeBox.value)));
    textFault = fault;
  }

  function filled(value) {
    const dtype = dtypeBox.value;
    return give(generate(dtype, parseShape(shapeBox.value), () => value(dtype)));
  }

  function remade() {
    const shape = parseShape(shapeBox.value);
    if (textFault) throw textFault;
    if (render) return render(dtypeBox.value, shape);
    const made = converted(resized(given, shape), dtypeBox.value);
    if (product(shape) !== given.data.length) fill(source);
    return made;
  }

  /** `use` throws if what was brought is refused, and the input then stays as it was. */
  function take(use) {
    try {
      use();
      edit(remade);
    } catch (error) {
      fill(message, `${error.message}. The input is as it was.`);
    }
  }

  async function open(file) {
    if (!file) return;
    picker.value = "";
    const content = await contentOf(file).catch((error) => error);
    take(() => {
      if (content instanceof Error) throw content;
      if (content instanceof ImageBitmap) usePicture(file.name, content);
      else useArray(file.name, content);
    });
  }

  function useArray(name, array) {
    const dtype = spec.dtype ?? array.dtype;
    const note = `${name}: ${type(array)}${dtype === array.dtype ? "" : `, converted to ${dtype}`}`;
    give(converted(array, dtype), note);
    shapeBox.value = array.shape.join(", ");
    dtypeBox.value = dtype;
  }

  function usePicture(name, picture) {
    const shape = startingShape(spec, tensor.shape);
    options ??= pictureOptions(shape, dtypeBox.value, inkStyle, () => edit(remade));
    useRendering(shape, (...type) => options.tensor(picture, ...type));
    fill(source, el("p.hint", `${name}: ${picture.width} × ${picture.height} pixels`), options.element);
  }

  function useDrawing(canvas) {
    useRendering(startingShape(spec, example.shape), (...type) => toInkTensor(canvas, inkStyle, ...type));
  }

  function useRendering(shape, rendering) {
    give(given);
    render = rendering;
    shapeBox.value = shape.join(", ");
  }

  return {
    element,
    open,
    read() {
      if (fault) throw fault;
      return tensor;
    },
    set(value) {
      const dtype = spec.dtype ?? spec.sample_dtype ?? "float32";
      const ones = () => generate(dtype, spec.shape?.map((size) => (size < 0 ? 1 : size)) ?? [1], () => 1);
      tensor = give(generate(dtype, [0], () => 0)); // something to resize, even if the ones are too many
      dtypeBox.value = dtype;
      show(() => give(value ?? ones()));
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
