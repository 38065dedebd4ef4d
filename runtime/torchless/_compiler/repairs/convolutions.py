"""onnxruntime fails every call of a dilated convolution that is padded automatically, as `padding="same"` exports."""

import onnx_ir as ir

from torchless._compiler.editing import standard_nodes


def spell_out_padding(model: ir.Model) -> bool:
    changed = [_spell_out(node) for node in standard_nodes(model, "Conv")]
    return any(changed)


def _spell_out(convolution: ir.Node) -> bool:
    """With a stride of 1, the padding does not depend on the image's size."""
    attributes = convolution.attributes
    mode = attributes.get_string("auto_pad", "NOTSET")
    dilations = attributes.get_ints("dilations", ())
    weight = convolution.inputs[1]
    kernel = [size for size in weight.shape[2:] if isinstance(size, int)] if weight and weight.shape else []
    if not mode.startswith("SAME") or max(dilations, default=1) == 1 or len(kernel) != len(dilations):
        return False
    if max(attributes.get_ints("strides", ()), default=1) > 1:
        return False
    totals = [(size - 1) * dilation for size, dilation in zip(kernel, dilations, strict=True)]
    smaller = [total // 2 for total in totals]
    larger = [total - total // 2 for total in totals]
    del attributes["auto_pad"]
    attributes["pads"] = ir.AttrInt64s("pads", smaller + larger if mode == "SAME_UPPER" else larger + smaller)
    return True
