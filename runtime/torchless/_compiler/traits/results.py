"""The shapes of a node's results, and which of their axes has the rows."""

from typing import TypeAlias

import onnx

from torchless._compiler.traits.axes import AXES, Axes, Labels
from torchless._compiler.traits.facts import Fact, Node, require
from torchless._compiler.traits.sizes import broadcast, is_tame, unknown
from torchless._trace import Size
from torchless._trace.inference import dims

RANDOM = frozenset("Bernoulli Multinomial RandomNormal RandomNormalLike RandomUniform RandomUniformLike".split())

_Type: TypeAlias = tuple[int, list[Size | None]]


def results_of(node: Node, inferred: dict[object, list[_Type]]) -> list[Fact]:
    """The facts of the node's results, assuming that each row of an input depends on no other row.

    `inferred` caches ONNX's shape inference, which each layer of a model would otherwise repeat.
    """
    if node.operator in AXES:
        axes = AXES[node.operator](node)
    else:
        require(node.operator not in RANDOM, "is random")
        require(_has_schema(node) and all(fact.axis is None for fact in node.given), "has no rule")
        axes = Axes([])
    label, source = _rows(node, axes)
    key = _inference_key(node)
    if key not in inferred:
        inferred[key] = _types(node)
    results = []
    for index, (dtype, shape) in enumerate(inferred[key][: len(axes.outputs or node.proto.output)]):
        labels = dict(enumerate(axes.outputs[index] if axes.outputs else range(len(shape))))
        sizes = [
            _size(node, axes, labels.get(axis), axes.sizes.get(axis, size), (node.proto.output[0], index, axis))
            for axis, size in enumerate(shape)
        ]
        result = Fact(dtype, tuple(sizes), source.outer if source else 1)
        found = None if result.axis is None else labels.get(result.axis, -1)
        is_kept = found == label and (source is None or result.width == source.width)
        require(is_kept or not node.proto.output[index], "changes the number of rows")
        results.append(result)
    return results


def _rows(node: Node, axes: Axes) -> tuple[int | None, Fact | None]:
    """The label of the rows, and an input that has them. All inputs must agree."""
    labelled: list[Labels] = list(axes.inputs)
    labelled += [()] * len(node.inputs)  # the inputs beyond the rule's have no labels
    operands = [(index, fact, dict(enumerate(labelled[index]))) for index, fact in enumerate(node.inputs) if fact]
    with_rows = [(fact, labels.get(fact.axis)) for _, fact, labels in operands if fact.axis is not None]
    if not with_rows:
        return None, None
    source, label = with_rows[0]
    require(all(found is not None for _, found in with_rows), "works across rows")
    layouts = {(found, fact.width, fact.outer) for fact, found in with_rows}
    require(len(layouts) == 1, "pairs each row with others")
    for position, fact, labels in operands:
        for axis, size in enumerate(fact.shape):
            if labels.get(axis) == label and axis != fact.axis:
                require(size == 1 and position not in axes.exact, "treats rows by their position")
    return label, source


def _size(node: Node, axes: Axes, label: int | None, inferred: Size | None, key: object) -> Size:
    """A size of a result: the one that ONNX inferred, or else that of the inputs' axes with the same label."""
    if inferred is not None and is_tame(inferred):
        return inferred
    operands = zip(node.inputs, axes.inputs, strict=False)
    pairs = (pair for fact, labels in operands if fact for pair in zip(fact.shape, labels, strict=False))
    same = [size for size, found in pairs if found == label and label is not None]
    return broadcast(same) if same else unknown(key)


def _inference_key(node: Node) -> object:
    """All that ONNX's inference looks at."""
    constants = [fact.constant for fact in node.given if fact.constant]
    messages = tuple(message.SerializeToString() for message in (*node.proto.attribute, *constants))
    operands = tuple(fact and (fact.dtype, fact.shape, fact.elements) for fact in node.inputs)
    return node.operator, operands, messages, tuple(map(bool, node.proto.output))


def _has_schema(node: Node) -> bool:
    return onnx.defs.has(node.operator, node.opset)


def _types(node: Node) -> list[_Type]:
    """The dtype and shape of each result, with None for a size that ONNX cannot infer."""
    if not _has_schema(node):  # onnxruntime's own operators keep their first input's dtype, or give floats
        rank = max(node[0].rank, *map(len, AXES[node.operator](node).inputs))
        return [(onnx.TensorProto.FLOAT if node.operator.endswith("ToFloat") else node[0].dtype, [None] * rank)]
    named = {name: fact for name, fact in zip(node.proto.input, node.inputs, strict=True) if fact}
    types = {name: onnx.helper.make_tensor_type_proto(fact.dtype, dims(fact.shape)) for name, fact in named.items()}
    data = {name: tensor for name, fact in named.items() if (tensor := _tensor(fact))}
    schema = onnx.defs.get_schema(node.operator, node.opset)
    opsets = [onnx.helper.make_opsetid("", node.opset)]
    found = onnx.shape_inference.infer_node_outputs(schema, node.proto, types, data, opset_imports=opsets)
    sizes = [size for fact in node.given for size in fact.shape]
    symbols = dict(zip(dims(sizes), sizes, strict=True))
    return [_read(found[name].tensor_type, symbols) if name else (0, []) for name in node.proto.output]


def _tensor(fact: Fact) -> onnx.TensorProto | None:
    if fact.elements is None or not all(isinstance(size, int) for size in fact.elements):
        return fact.constant
    return onnx.helper.make_tensor(
        "", fact.dtype, [len(fact.elements)] * fact.rank, [int(size) for size in fact.elements]
    )


def _read(found: onnx.TypeProto.Tensor, symbols: dict[int | str, Size]) -> _Type:
    require(found.HasField("shape"), "gives a result whose rank is not known")
    shape = [dim.dim_value if dim.HasField("dim_value") else symbols.get(dim.dim_param) for dim in found.shape.dim]
    return found.elem_type, shape
