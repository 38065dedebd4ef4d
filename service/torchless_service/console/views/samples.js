// The sets of inputs that a form can be filled with.

import * as api from "../api.js";
import { product } from "../tensors/tensor.js";
import { fromJson } from "../tensors/wire.js";

// They arrive as JSON, and a .pte's example is as large as its upper bounds allow.
const MOST_ELEMENTS = 2 ** 22;

/** A map from a set's name to a function that gives its values. Bundled sets come first, being real inputs. */
export async function samplesFor(module, meta) {
  const samples = new Map();
  const varying = (bound) => (module.format === "pte" ? bound : 1);
  const size = ({ shape, max_shape }) =>
    product(shape?.map((fixed, axis) => Number(fixed >= 0 ? fixed : varying(max_shape?.[axis]))) ?? []);
  const hasExample = meta.inputs.every(
    (spec) => spec.tag !== "Tensor" || spec.nullable || spec.dtype || spec.sample_dtype,
  );
  if (!meta.inputs.length || meta.inputs.some((spec) => size(spec) > MOST_ELEMENTS)) return samples;

  // The form can be filled by hand, so it is shown whichever of these the server cannot give.
  const [bundled, example] = await Promise.allSettled([
    api.json("GET", api.modulePath(module, "bundled_inputs")),
    hasExample && api.json("GET", api.methodPath(module, meta.name, "example_inputs")),
  ]);
  const add = (name, { inputs }) => samples.set(name, () => inputs.map(fromJson));
  const sets = Object.hasOwn(bundled.value ?? {}, meta.name) ? bundled.value[meta.name] : [];
  sets.forEach((set, index) => add(`Bundled set ${index}`, set));
  if (example.value) add("Example", example.value);
  return samples;
}
