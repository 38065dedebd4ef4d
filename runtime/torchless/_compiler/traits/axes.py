"""For each operator, the axes along which it works on every position apart from the others."""

from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import onnx

from torchless._compiler.traits.facts import Node, require
from torchless._trace import Size

Labels: TypeAlias = Sequence[int | None]


@dataclass(frozen=True)
class Axes:
    """Labels as in an einsum. An input's axis is labelled with the result's axis that it becomes, or None if mixed."""

    inputs: Sequence[Labels]
    """Inputs beyond these cannot have rows."""
    exact: Collection[int] = (0,)
    """The inputs that are not broadcast."""
    outputs: Sequence[Labels] | None = None
    """The outputs' labels, if these are not simply their axes. Nothing is known of outputs beyond these."""
    sizes: dict[int, Size] = field(default_factory=dict)
    """Sizes of the result that ONNX cannot infer."""


def _all_but(rank: int, *mixed: int) -> Labels:
    return [None if axis in mixed or axis - rank in mixed else axis for axis in range(rank)]


def _first(rank: int, count: int = 1) -> Labels:
    return [axis if axis < count else None for axis in range(rank)]


def _aligned(node: Node, labels: Labels) -> list[Labels]:
    """Each input is broadcast against a result with these labels."""
    return [labels[len(labels) - fact.rank :] if fact else () for fact in node.inputs]


def _pointwise(node: Node) -> Axes:
    return Axes(_aligned(node, range(max(fact.rank for fact in node.given))), exact=())


def _samples(*positions: int) -> Callable[[Node], Axes]:
    """The rule for an operator whose inputs at `positions` have independent samples along their first axis."""

    def rule(node: Node) -> Axes:
        inputs = [_first(fact.rank) if fact and index in positions else () for index, fact in enumerate(node.inputs)]
        return Axes(inputs, positions, outputs=[[0]])  # MaxPool's indices, for one, count through the whole batch

    return rule


def _batch_norm(node: Node) -> Axes:
    require(not node.attribute("training_mode") and len(node.proto.output) == 1, "takes statistics of the batch")
    return Axes([_all_but(node[0].rank, 1)])


def _along(default: int, operands: int = 1) -> Callable[[Node], Axes]:
    return lambda node: Axes([_all_but(node[0].rank, node.attribute("axis", default))] * operands, range(operands))


def _concat(node: Node) -> Axes:
    axis = node.attribute("axis") % node[0].rank
    count = len(node.inputs)
    total = sum(fact.shape[axis] for fact in node.given)
    return Axes([_all_but(node[0].rank, axis)] * count, range(count), sizes={axis: total})


def _softmax(node: Node) -> Axes:
    if node.opset >= 13:
        return _along(-1)(node)
    return Axes([_first(node[0].rank, node.attribute("axis", 1) % node[0].rank)])


def _layer_norm(node: Node) -> Axes:
    return Axes(_aligned(node, _first(node[0].rank, node.attribute("axis", -1) % node[0].rank)))


def _reduced(node: Node, axes: Sequence[int]) -> Axes:
    if node.attribute("keepdims", 1):
        return Axes([_all_but(node[0].rank, *axes)])
    kept = [axis for axis in range(node[0].rank) if axis not in axes]
    return Axes([[kept.index(axis) if axis in kept else None for axis in range(node[0].rank)]])


def _reduce(node: Node) -> Axes:
    rank = node[0].rank
    return _reduced(node, node.axes(1, rank) or (() if node.attribute("noop_with_empty_axes") else range(rank)))


def _pad(node: Node) -> Axes:
    pads = node.sizes(1)
    axes = node.axes(3, node[0].rank) or range(node[0].rank)
    sides = zip(axes, pads[: len(axes)], pads[len(axes) :], strict=True)
    sizes = {axis: node[0].shape[axis] + before + after for axis, before, after in sides if (before, after) != (0, 0)}
    return Axes([_all_but(node[0].rank, *sizes)], sizes=sizes)


def _resize(node: Node) -> Axes:
    """Below four dimensions, interpolation covers the first axis too, where a neighbouring row's NaN would spread."""
    source = node[0]
    axes = [axis % node[0].rank for axis in node.attribute("axes") or range(node[0].rank)]
    require(node.attribute("keep_aspect_ratio_policy", b"stretch") == b"stretch", "chooses its own sizes")
    if node.optional(3) and node[3].shape != (0,):
        sizes = dict(zip(axes, node.sizes(3), strict=True))
        kept = sizes.get(0, source.shape[0]) == source.shape[0]
    else:
        sizes = {}
        scales = node[2].constant
        kept = 0 not in axes or (scales is not None and onnx.numpy_helper.to_array(scales)[axes.index(0)] == 1)
    kept &= source.rank >= 4 or node.attribute("mode", b"nearest") == b"nearest"
    kept &= not node.attribute("coordinate_transformation_mode", b"").startswith(b"tf_")
    return Axes([_first(source.rank, int(kept))], sizes=sizes)


def _matmul(node: Node) -> Axes:
    left = node[0].rank
    right = node[1].rank
    stack = max(left, right, 2) - 2
    rows = [*range(stack + 2 - left, stack + 1), None] if left > 1 else [None]
    columns = [*range(stack + 2 - right, stack), None, stack + (left > 1)] if right > 1 else [None]
    inputs: list[Labels] = [rows, columns]
    for labels, zero_point in zip((rows, columns), node.inputs[2:], strict=False):
        rank = zero_point.rank if zero_point else 0
        if rank > 1:
            inputs.append(labels[-rank:])
        else:
            kept = [label for label in labels[-2:] if label is not None]
            inputs.append(kept[:rank])
    return Axes(inputs, exact=())


def _gemm(node: Node) -> Axes:
    left = [None, 0] if node.attribute("transA") else [0, None]
    right = [1, None] if node.attribute("transB") else [None, 1]
    return Axes([left, right, *_aligned(node, [0, 1])[2:]], exact=(0, 1))


def _einsum(node: Node) -> Axes:
    operands, result = node.attribute("equation").decode().replace(" ", "").split("->")
    terms = operands.split(",")
    require(all(term.isalpha() and len(set(term)) == len(term) for term in terms), "has an ellipsis or a diagonal")
    return Axes([[result.index(letter) if letter in result else None for letter in term] for term in terms], exact=())


def _gather(node: Node) -> Axes:
    rank = node[0].rank
    added = node[1].rank
    axis = node.attribute("axis", 0) % rank
    data = [*range(axis), None, *range(axis + added, rank + added - 1)]
    indices = range(axis, axis + added)
    return Axes([data, indices], exact=(0, 1))


def _gather_elements(node: Node) -> Axes:
    return Axes([_all_but(node[0].rank, node.attribute("axis", 0)), range(node[0].rank)], (0, 1))


def _gather_nd(node: Node) -> Axes:
    shared = node.attribute("batch_dims", 0)
    listed = node[1].rank - 1
    depth = int(node[1].shape[-1])
    data = [*range(shared), *[None] * depth, *range(listed, listed + node[0].rank - shared - depth)]
    return Axes([data, [*range(listed), None]], (0, 1))


def _scatter_nd(node: Node) -> Axes:
    listed = node[1].rank - 1
    depth = int(node[1].shape[-1])
    slices = range(depth, node[0].rank)
    data = [*[None] * depth, *slices]
    updates = [*[None] * listed, *slices]
    return Axes([data, (), updates], exact=(0, 2))


def _one_hot(node: Node) -> Axes:
    added = node.attribute("axis", -1) % (node[0].rank + 1)
    return Axes([[axis + (axis >= added) for axis in range(node[0].rank)]])


def _quantize(node: Node) -> Axes:
    rank = node[0].rank
    axis = node.attribute("axis", 1)
    if node.attribute("block_size"):
        return Axes([_all_but(rank, axis)] * 3, range(3))
    parameters = [[axis % max(rank, 1)] * fact.rank if fact else () for fact in node.inputs[1:]]
    return Axes([range(rank), *parameters])


def _attention(node: Node) -> Axes:
    mask = node.optional(3)
    require(mask is None or mask.rank != 3, "has a mask whose first axis kernels disagree about")
    inputs = [
        _first(fact.rank) if fact and (index != 3 or fact.rank == 4) else () for index, fact in enumerate(node.inputs)
    ]
    return Axes(inputs, (0, 1, 2, 4, 5, 6))


def _rotary(node: Node) -> Axes:
    if node.optional(3):
        return Axes([_first(node[0].rank), (), (), _first(2)], (0, 3))
    return Axes([_first(fact.rank) for fact in node.given], range(3))


def _recurrent(node: Node) -> Axes:
    require(not node.attribute("layout"), "has its batch first")
    state = [None, 0, None]
    sequence = [None, None, 0, None]
    return Axes([state, (), (), (), [0], state, state], exact=(0, 4, 5, 6), outputs=[sequence, state, state])


def _dropout(node: Node) -> Axes:
    require(node.optional(2) is None or node.sizes(2) == (0,), "is random")
    return Axes([range(node[0].rank)])


def _last_axis(node: Node, size: Size) -> Axes:
    return Axes([_all_but(node[0].rank, -1)], outputs=[range(node[0].rank)], sizes={node[0].rank - 1: size})


def _integer_product(node: Node) -> Axes:
    require(node[1].rank == 2, "multiplies by a batch of matrices")
    return _last_axis(node, node[1].shape[-1])


_GROUPS: dict[str, Callable[[Node], Axes]] = {
    """Abs Acos Acosh Add And Asin Asinh Atan Atanh BitShift BitwiseAnd BitwiseNot BitwiseOr BitwiseXor Cast Ceil
    Celu Clip Cos Cosh Div Elu Equal Erf Exp Floor Gelu Greater GreaterOrEqual HardSigmoid HardSwish IsInf IsNaN
    LeakyRelu Less LessOrEqual Log Max Mean Min Mish Mod Mul Neg Not Or Pow PRelu Reciprocal Relu Round Selu Shrink
    Sigmoid Sign Sin Sinh Softplus Softsign Sqrt Sub Sum Swish Tan Tanh ThresholdedRelu Where Xor
    com.microsoft.BiasGelu com.microsoft.FastGelu com.microsoft.Gelu com.microsoft.QuickGelu""": _pointwise,
    """AveragePool Col2Im Conv ConvInteger ConvTranspose DepthToSpace GlobalAveragePool GlobalLpPool
    GlobalMaxPool GroupNormalization InstanceNormalization LpPool LRN MaxPool QLinearConv SpaceToDepth""": _samples(0),
    """ReduceL1 ReduceL2 ReduceLogSum ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""": _reduce,
    "ArgMax ArgMin": lambda node: _reduced(node, [node.attribute("axis", 0) % node[0].rank]),
    "Attention": _attention,
    "BatchNormalization": _batch_norm,
    "CastLike": lambda node: Axes([range(node[0].rank)]),
    "Concat": _concat,
    "CumSum": lambda node: Axes([_all_but(node[0].rank, int(node.sizes(1)[0]))]),
    "DeformConv": _samples(0, 2, 4),
    "DequantizeLinear QuantizeLinear": _quantize,
    "Dropout": _dropout,
    "Einsum": _einsum,
    "Gather": _gather,
    "GatherElements": _gather_elements,
    "GatherND": _gather_nd,
    "Gemm": _gemm,
    "GridSample": _samples(0, 1),
    "GRU LSTM RNN": _recurrent,
    "Hardmax LogSoftmax Softmax": _softmax,
    "LayerNormalization RMSNormalization SimplifiedLayerNormalization": _layer_norm,
    "LpNormalization TopK": _along(-1),
    "MatMul MatMulInteger": _matmul,
    "OneHot": _one_hot,
    "Pad": _pad,
    "Resize": _resize,
    "RotaryEmbedding": _rotary,
    "ScatterElements": _along(0, operands=3),
    "ScatterND": _scatter_nd,
    "Split": _along(0),
    "Trilu": lambda node: Axes([_all_but(node[0].rank, -2, -1)]),
    "com.microsoft.MatMulIntegerToFloat": _integer_product,
    "com.microsoft.MatMulNBits": lambda node: _last_axis(node, node.attribute("N")),
}
AXES = {name: rule for names, rule in _GROUPS.items() for name in names.split()}
