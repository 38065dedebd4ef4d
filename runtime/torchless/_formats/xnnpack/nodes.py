"""Each kind of XNNPACK node as IR nodes. A node's fields are read in the order that its table declares them."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial
from typing import TypeAlias

from torchless._core.errors import UnsupportedError
from torchless._formats.flatbuffer import Table
from torchless._formats.source import require
from torchless._formats.xnnpack.graph import FourBit, Graph, PerChannel, PerToken
from torchless._formats.xnnpack.values import NCHW, Order, Values
from torchless._graph.ir import Instruction, Node, Value

Result: TypeAlias = tuple[int, Value, Order | None]
"""The id of a node's output, its value before clamping and rounding, and that value's order."""

_ABSENT = 0xFFFFFFFF
_TRANSPOSED = 1
_SAME_PADDING = 4
_ALIGN_CORNERS = 8
_KEEP_DIMS = 0x40


def decode(
    graph: Graph,
    inputs: Mapping[int, Value],
    outputs: Mapping[int, Value],
    dim_orders: Sequence[Sequence[int]],
    instruction: Instruction,
) -> list[Node]:
    """The nodes that compute `outputs` from `inputs`. All three are indexed by position in the delegate call."""
    values = Values(graph, instruction)
    for position, id_ in graph.input_positions.items():
        values.enter(id_, inputs[position], dim_orders[position])
    for node in graph.nodes:
        kind, table = node.union(0)
        if not 0 < kind <= len(_KINDS):
            raise UnsupportedError(f"it has a node of kind {kind}, which is newer than this torchless")
        name, translate = _KINDS[kind - 1]
        id_, value, order = translate(values, table)
        limit = node.table(3) if name in _CLAMPING else None
        if name == "StaticTranspose":
            values.hold(id_, value, order)
        elif limit is not None:
            values.put(id_, value, order, limit.number(0, "f"), limit.number(1, "f"))
        else:
            values.put(id_, value, order)
    for position, id_ in graph.output_positions.items():
        values.leave(id_, outputs[position], dim_orders[position])
    return values.nodes


def _fields(table: Table, count: int, first: int = 0) -> list[int]:
    return [table.number(slot) for slot in range(first, first + count)]


def _unary(op: str, values: Values, table: Table) -> Result:
    source, output = _fields(table, 2)
    order = values.order(source)
    return output, values.call(op, values.get(source, order)), order


def _with_parameter(op: str, values: Values, table: Table) -> Result:
    source, output = _fields(table, 2, first=1)
    order = values.order(source)
    return output, values.call(op, values.get(source, order), table.number(0, "f")), order


def _binary(op: str, values: Values, table: Table) -> Result:
    first, second, output = _fields(table, 3)
    order = values.order(first, second)
    return output, values.call(op, values.get(first, order), values.get(second, order)), order


def _identity(values: Values, table: Table) -> Result:
    """Translates Clamp, Copy and Convert. Clamping and rounding are applied afterwards, to any node's output."""
    source, output = _fields(table, 2)
    order = values.order(source)
    return output, values.get(source, order), order


def _softmax(values: Values, table: Table) -> Result:
    source, output = _fields(table, 2)
    return output, values.call("aten._softmax", values.get(source), -1, False), None


def _transpose(values: Values, table: Table) -> Result:
    permutation = table.numbers(1) or [0]  # a 0-d tensor is [1] to XNNPACK
    source, output = _fields(table, 2, first=2)
    order = values.order(source)
    require(sorted(permutation) == sorted(order), f"an XNNPACK transpose has the permutation {permutation}")
    return output, values.get(source, order), tuple(permutation.index(axis) for axis in order)


def _reshape(values: Values, table: Table) -> Result:
    source, output = _fields(table, 2, first=2)
    return output, values.call("aten.reshape", values.get(source), [size or -1 for size in table.numbers(1)]), None


def _slice(values: Values, table: Table) -> Result:
    source, output = _fields(table, 2, first=3)
    order = values.order(source)
    value = values.get(source, order)
    offsets = table.numbers(1)
    sizes = table.numbers(2)
    require(min(len(offsets), len(sizes)) >= len(order), "an XNNPACK slice leaves out a dimension")
    for dim, axis in enumerate(order):
        if offsets[axis] or sizes[axis] not in (0, values.tensors[source].dims[axis]):
            value = values.call("aten.slice.Tensor", value, dim, offsets[axis], offsets[axis] + sizes[axis])
    return output, value, order


def _pad(values: Values, table: Table) -> Result:
    source, output = _fields(table, 2, first=3)
    order = values.order(source)
    before = table.numbers(0)
    after = table.numbers(1)
    require(min(len(before), len(after)) >= len(order), "an XNNPACK padding leaves out a dimension")
    amounts = [amount for axis in reversed(order) for amount in (before[axis], after[axis])]
    return output, values.call("aten.constant_pad_nd", values.get(source, order), amounts, table.number(2, "f")), order


def _concatenate(count: int, values: Values, table: Table) -> Result:
    axis, *sources, output, _, fifth = _fields(table, 8)
    sources = [*sources, fifth][:count]
    order = values.order(*sources)
    require(axis in order, f"XNNPACK values of {len(order)} dimensions are joined along dimension {axis}")
    return output, values.call("aten.cat", [values.get(source, order) for source in sources], order.index(axis)), order


def _prelu(values: Values, table: Table) -> Result:
    source, slope, output = _fields(table, 3)
    order = values.order(source)
    return output, values.call("aten._prelu_kernel", values.get(source, order), values.get(slope, order)), order


def _dynamically_rounded(values: Values, id_: int, value: Value) -> Value:
    quantization = values.tensors[id_].quantization
    if isinstance(quantization, PerToken):
        return values.call("xnnpack.round_per_token", value, quantization.dims)
    return value


def _fully_connected(values: Values, table: Table) -> Result:
    source, weight, bias_id, output, flags = _fields(table, 5)
    input_ = values.get(source)
    stored = values.tensors[weight]
    bias = None if bias_id == _ABSENT else values.get(bias_id)
    require(len(stored.dims) == 2, f"a fully connected XNNPACK node has weights of the sizes {stored.dims}")
    order = (1, 0) if flags & _TRANSPOSED else (0, 1)
    is_dynamic = values.tensors[source].quantization == PerToken(1)
    if isinstance(stored.quantization, FourBit) and stored.data is not None and not flags & _TRANSPOSED:
        packed = Value.constant("weight", stored.data)
        scales = Value.constant("scales", stored.quantization.scales)
        rounded = _dynamically_rounded(values, source, input_)
        result = values.call("xnnpack.linear_4bit", rounded, packed, scales, bias, stored.dims[1], is_dynamic)
        return output, result, None
    if is_dynamic and isinstance(stored.quantization, PerChannel) and stored.data is not None:
        integers = Value.constant("weight", stored.data.transpose(order))
        scales = Value.constant("scales", stored.quantization.scales)
        return output, values.call("xnnpack.linear_dynamic", input_, integers, scales, bias), None
    rounded = _dynamically_rounded(values, source, input_)
    if bias is None and stored.quantization is not None:  # a transpose after the dequantisation would keep it in float
        return output, values.call("aten.matmul", rounded, values.get(weight, order[::-1])), None
    return output, values.call("aten.linear", rounded, values.get(weight, order), bias), None


def _batch_matmul(values: Values, table: Table) -> Result:
    left, right, output, flags = _fields(table, 4)
    order = list(range(values.rank(right)))
    if flags & _TRANSPOSED:
        order[-2:] = reversed(order[-2:])
    rounded = _dynamically_rounded(values, left, values.get(left))
    op = "aten.bmm" if values.rank(left) == values.rank(right) == 3 else "aten.matmul"
    return output, values.call(op, rounded, values.get(right, tuple(order))), None


def _attention(values: Values, table: Table) -> Result:
    query, key, value, scale, mask, output = _fields(table, 6)
    scaled = values.call("aten.mul.Tensor", values.get(query), values.get(scale))
    args = scaled, values.get(key), values.get(value), values.get(mask), 0.0, False, 1.0
    return output, values.call("aten.scaled_dot_product_attention", *args), None


def _require_explicit_padding(flags: int) -> None:
    if flags & _SAME_PADDING:
        raise UnsupportedError("it has a node with TensorFlow's SAME padding, which ExecuTorch does not write")


def _convolution(kind: str, values: Values, table: Table) -> Result:
    top, right, bottom, left, _, _, *rest = _fields(table, 20)
    stride = rest[0:2]
    dilation = rest[2:4]
    groups = rest[6]
    adjustment = rest[7:9]
    source, weight, bias_id, output, flags = rest[9:]
    _require_explicit_padding(flags)
    require(values.rank(source) == values.rank(weight) == 4, "an XNNPACK convolution is not in two dimensions")
    input_ = _dynamically_rounded(values, source, values.get(source, NCHW))
    bias = None if bias_id == _ABSENT else values.get(bias_id)
    settings = stride, [top, left], [bottom, right], dilation
    if kind == "depthwise":  # its filter is [1, height, width, out]
        filter_ = values.get(weight, (3, 0, 1, 2))
        groups = values.tensors[source].dims[3]
    elif kind == "transposed":  # its filter is [out, height, width, in / groups], and ATen's is [in, out / groups, ...]
        out, height, width, group_in = values.tensors[weight].dims
        filter_ = values.get(weight, (3, 0, 1, 2))
        if groups > 1:
            filter_ = values.call("aten.reshape", filter_, [group_in, groups, out // groups, height, width])
            filter_ = values.call("aten.flatten.using_ints", values.call("aten.transpose.int", filter_, 0, 1), 0, 1)
        return output, values.call("xnnpack.deconvolution", input_, filter_, bias, *settings, adjustment, groups), NCHW
    else:
        filter_ = values.get(weight, NCHW)
    return output, values.call("xnnpack.convolution", input_, filter_, bias, *settings, groups), NCHW


def _pooling(op: str, values: Values, table: Table) -> Result:
    top, right, bottom, left, *rest, source, output, flags = _fields(table, 13)
    _require_explicit_padding(flags)
    window = rest[0:2]
    stride = rest[2:4]
    dilation = rest[4:6]
    settings = [window, stride, [top, left], [bottom, right]]
    if "max" in op:
        settings.append(dilation)
    return output, values.call(op, values.get(source, NCHW), *settings), NCHW


def _argmax_pooling(values: Values, table: Table) -> Result:
    top, right, bottom, left, height, width, source, output, indices = _fields(table, 9)
    input_ = values.get(source, NCHW)
    window = [height, width]  # which is also the stride
    padding = [top, left], [bottom, right]
    values.put(indices, values.call("xnnpack.argmax_in_windows", input_, window, *padding), NCHW)
    return output, values.call("xnnpack.max_pool", input_, window, window, *padding, [1, 1]), NCHW


def _global_average(values: Values, table: Table) -> Result:
    source, output, flags = _fields(table, 3)
    order = values.order(source)
    rank = values.rank(source)
    require(rank >= 3, f"an XNNPACK pooling has an input of {rank} dimensions")
    if not flags & _KEEP_DIMS and values.rank(output) != rank:
        return output, values.call("aten.mean.dim", values.get(source), [-3, -2]), None
    if order == NCHW:
        return output, values.call("aten.adaptive_avg_pool2d", values.get(source, order), [1, 1]), order
    dims = [order.index(rank - 3), order.index(rank - 2)]
    return output, values.call("aten.mean.dim", values.get(source, order), dims, True), order


def _resize(values: Values, table: Table) -> Result:
    height, width, source, output, flags = _fields(table, 5)
    args = values.get(source, NCHW), [height, width], bool(flags & _ALIGN_CORNERS)
    return output, values.call("aten.upsample_bilinear2d", *args), NCHW


# In the order of the schema's union.
_KINDS: list[tuple[str, Callable[[Values, Table], Result]]] = [
    ("Add", partial(_binary, "aten.add.Tensor")),
    ("FullyConnected", _fully_connected),
    ("Softmax", _softmax),
    ("Sigmoid", partial(_unary, "aten.sigmoid")),
    ("StaticTranspose", _transpose),
    ("Clamp", _identity),
    ("Conv2d", partial(_convolution, "plain")),
    ("Div", partial(_binary, "aten.div.Tensor")),
    ("StaticResizeBilinear2D", _resize),
    ("StaticConstantPad", _pad),
    ("AvgPooling2d", partial(_pooling, "xnnpack.average_pool")),
    ("Minimum", partial(_binary, "aten.minimum")),
    ("DepthwiseConv2d", partial(_convolution, "depthwise")),
    ("MaxPooling2d", partial(_pooling, "xnnpack.max_pool")),
    ("Multiply", partial(_binary, "aten.mul.Tensor")),
    ("Subtract", partial(_binary, "aten.sub.Tensor")),
    ("Floor", partial(_unary, "aten.floor")),
    ("Convert", _identity),
    ("GlobalAvgPooling2d", _global_average),
    ("StaticReshape", _reshape),
    ("ArgMaxPooling2d", _argmax_pooling),
    ("SquareRoot", partial(_unary, "aten.sqrt")),
    ("Ceiling", partial(_unary, "aten.ceil")),
    ("Hardswish", partial(_unary, "aten.hardswish")),
    ("LeakyReLU", partial(_with_parameter, "aten.leaky_relu")),
    ("Maximum", partial(_binary, "aten.maximum")),
    ("Negate", partial(_unary, "aten.neg")),
    ("Square", partial(_unary, "aten.square")),
    ("ELU", partial(_with_parameter, "aten.elu")),
    ("Abs", partial(_unary, "aten.abs")),
    ("PReLU", _prelu),
    ("Concatenate2", partial(_concatenate, 2)),
    ("Concatenate3", partial(_concatenate, 3)),
    ("Concatenate4", partial(_concatenate, 4)),
    ("StaticSlice", _slice),
    ("ScaledDotProductAttention", _attention),
    ("BatchMatrixMultiply", _batch_matmul),
    ("Concatenate5", partial(_concatenate, 5)),
    ("ConvTranspose2d", partial(_convolution, "transposed")),
    ("ReciprocalSquareRoot", partial(_unary, "aten.rsqrt")),
    ("Log", partial(_unary, "aten.log")),
    ("Gelu", partial(_unary, "aten.gelu")),  # always the erf form, even if the model asked for tanh
    ("Tanh", partial(_unary, "aten.tanh")),
    ("Exp", partial(_unary, "aten.exp")),
    ("Sin", partial(_unary, "aten.sin")),
    ("Copy", _identity),
    ("Cos", partial(_unary, "aten.cos")),
]
_CLAMPING = frozenset(
    """Add Subtract Multiply Div Clamp FullyConnected Conv2d DepthwiseConv2d ConvTranspose2d MaxPooling2d AvgPooling2d
    GlobalAvgPooling2d""".split()
)
