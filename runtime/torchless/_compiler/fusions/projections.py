"""Makes one 4-bit product of several small ones that share their input, such as a layer's query, key and value.

For one token, handing such a product out to threads takes nearly as long as computing it.
"""

from collections import defaultdict

import numpy as np
import onnx_ir as ir

from torchless._trace import Builder, Tensor, made_by, size_vector, static

_SMALL_BYTES = 2**20


def merge_projections(builder: Builder) -> bool:
    """Returns whether any products were merged."""
    groups: dict[object, list[Tensor]] = defaultdict(list)
    for node in builder.main:
        if node.op_type == "MatMulNBits":
            result = builder.tensor_of(node.outputs[0])
            input, *weights = made_by(result, "MatMulNBits")
            if all(weight.data is not None and weight.data.nbytes <= _SMALL_BYTES for weight in weights):
                settings = [(name, attribute.value) for name, attribute in node.attributes.items() if name != "N"]
                groups[input.value, len(weights), *settings].append(result)
    merged = [results for results in groups.values() if len(results) > 1]
    for results in merged:
        _merge(builder, results)
    return bool(merged)


def _merge(builder: Builder, results: list[Tensor]) -> None:
    nodes = [node for result in results if (node := result.value.producer())]
    first = nodes[0]
    widths = [static(result.shape[-1]) for result in results]
    inputs = list(first.inputs)
    for index, value in enumerate(inputs[1:], 1):
        if value is not None:
            parts = [np.asarray(builder.tensor_of(weight).data) for node in nodes if (weight := node.inputs[index])]
            inputs[index] = builder.constant(np.concatenate(parts)).value
    attributes = {**first.attributes, "N": ir.AttrInt64("N", sum(widths))}
    product = ir.node(first.op_type, inputs, attributes, domain=first.domain)
    split = ir.node("Split", [*product.outputs, size_vector(widths).value], {"axis": -1}, num_outputs=len(results))
    product.outputs[0].name = f"{first.outputs[0].name}_merged"
    product.outputs[0].type = results[0].value.type
    product.outputs[0].shape = ir.Shape([*list(results[0].value.shape or ())[:-1], sum(widths)])
    for result, piece in zip(results, split.outputs, strict=True):
        piece.name = f"{result.value.name}_split"
        piece.type = result.value.type
        piece.shape = result.value.shape
        result.value.replace_all_uses_with(piece)
    builder.main.insert_before(first, [product, split])
