"""The IR values that stand for a delegate's tensors.

Two things are kept out of the graph. A transpose is only remembered, so the ones that take a convolution to NHWC and
back cancel. And a quantised tensor is held as the real numbers that it stands for, between the pair of quantise and
dequantise nodes that onnxruntime turns into integer kernels.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchless._core.dtypes import FLOAT32, HALVES, INTEGERS, DType, limits
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._formats.source import require
from torchless._formats.xnnpack.graph import FourBit, Graph, PerChannel, PerTensor, PerToken
from torchless._graph.ir import Argument, Instruction, Node, Value

Order = tuple[int, ...]
"""For each dimension of an IR value, which dimension of the XNNPACK tensor it is."""

NCHW: Order = (0, 3, 1, 2)


@dataclass(frozen=True)
class Held:
    value: Value
    order: Order


class Values:
    def __init__(self, graph: Graph, instruction: Instruction) -> None:
        self.tensors = graph.tensors
        self.nodes: list[Node] = []
        self._instruction = instruction
        self._held: dict[int, Held] = {}

    def call(self, op: str, *args: Argument, output: Value | None = None) -> Value:
        result = output or Value(op)
        name = op if op.count(".") == 2 else f"{op}.default"
        self.nodes.append(Node(name, list(args), {}, [result], self._instruction, casts=output is not None))
        return result

    def rank(self, id_: int) -> int:
        return len(self.tensors[id_].dims)

    def order(self, *ids: int) -> Order:
        """The order in which an elementwise operator on these tensors needs the fewest transposes."""
        rank = max(map(self.rank, ids))
        computed = (self._held[id_].order for id_ in ids if id_ in self._held and self.rank(id_) == rank)
        return next(computed, tuple(range(rank)))

    def get(self, id_: int, order: Order | None = None) -> Value:
        """The tensor's real values, with dimensions in `order`, which may have leading ones that it broadcasts over."""
        rank = self.rank(id_)
        order = tuple(range(rank)) if order is None else order
        require(len(order) >= rank, f"XNNPACK value {id_} has {rank} dimensions, where a node takes {len(order)}")
        if order == tuple(range(len(order))):
            order = order[:rank]
        if self.tensors[id_].data is not None:
            return self._constant(id_, order)
        if id_ not in self._held:
            raise InvalidProgramError(f"XNNPACK value {id_} is read before any node writes it")
        value = self._held[id_].value
        extra = len(order) - rank
        for _ in range(extra):
            value = self.call("aten.unsqueeze", value, 0)
        present = [*range(extra), *(axis + extra for axis in self._held[id_].order)]
        value = self._permuted(value, [present.index(axis) for axis in order])
        if value is not self._held[id_].value and isinstance(self.tensors[id_].quantization, PerTensor):
            return self._rounded(id_, value)  # changes nothing, but an integer kernel must directly follow the pair
        return value

    def hold(self, id_: int, value: Value, order: Order | None) -> None:
        """Defines a tensor as `value`, with no clamping or rounding."""
        rank = self.rank(id_)
        require(order is None or len(order) == rank, f"XNNPACK value {id_} is given another rank than its {rank}")
        self._held[id_] = Held(value, tuple(range(self.rank(id_))) if order is None else order)

    def put(self, id_: int, value: Value, order: Order | None, low: float = -math.inf, high: float = math.inf) -> None:
        """Defines a tensor as `value`, clamped, and rounded as the tensor's type demands."""
        tensor = self.tensors[id_]
        require(not math.isnan(low) and not math.isnan(high), f"XNNPACK value {id_} is clamped at NaN")
        low = min(low, high)  # as in `torch.clamp`, the upper bound wins
        if isinstance(tensor.quantization, PerTensor):
            value = self._rounded(id_, value, low, high)
        elif (low, high) == (0, math.inf):
            value = self.call("aten.relu", value)
        elif (low, high) != (-math.inf, math.inf):
            value = self.call("aten.hardtanh", value, low, high)
        if tensor.dtype in HALVES:
            value = self.call("aten._to_copy", self.call("aten._to_copy", value, tensor.dtype), FLOAT32)
        self.hold(id_, value, order)

    def enter(self, id_: int, argument: Value, dim_order: Sequence[int]) -> None:
        """Defines a tensor as an argument of the delegate call. XNNPACK sees its dimensions in memory order."""
        tensor = self.tensors[id_]
        if isinstance(tensor.quantization, PerTensor):
            argument = self.call("quantized_decomposed.dequantize_per_tensor", argument, *self._parameters(id_))
        elif tensor.dtype != FLOAT32:
            argument = self.call("aten._to_copy", argument, self._compute_dtype(tensor.dtype))
        if len(dim_order) != self.rank(id_):  # a 0-d tensor is [1] to XNNPACK
            argument = self.call("aten.reshape", argument, tensor.dims)
            dim_order = range(self.rank(id_))
        self._held[id_] = Held(argument, _logical(dim_order))

    def leave(self, id_: int, result: Value, dim_order: Sequence[int]) -> None:
        """Computes `result`, an output of the delegate call, from a tensor."""
        same_rank = len(dim_order) == self.rank(id_)
        value = self.get(id_, _logical(dim_order) if same_rank else None)
        if isinstance(self.tensors[id_].quantization, PerTensor):
            value = self.call("quantized_decomposed.quantize_per_tensor", value, *self._parameters(id_))
        if not same_rank:
            value = self.call("aten.reshape", value, [1] * len(dim_order))
        self.call("aten.clone", value, output=result)

    def _rounded(self, id_: int, value: Value, low: float = -math.inf, high: float = math.inf) -> Value:
        scale, zero_point, least, most, dtype = self._parameters(id_)
        ends = [round(min(max(end / scale + zero_point, least), most)) for end in (low, high)]
        levels = self.call("quantized_decomposed.quantize_per_tensor", value, scale, zero_point, *ends, dtype)
        return self.call("quantized_decomposed.dequantize_per_tensor", levels, *self._parameters(id_))

    def _permuted(self, value: Value, dims: list[int]) -> Value:
        return value if dims == sorted(dims) else self.call("aten.permute", value, dims)

    def _constant(self, id_: int, order: Order) -> Value:
        tensor = self.tensors[id_]
        data = np.asarray(tensor.data)
        extra = len(order) - self.rank(id_)
        constant = Value.constant(f"xnnpack {id_}", data.reshape((1,) * extra + data.shape).transpose(order))
        match tensor.quantization:
            case PerTensor():
                return self.call("quantized_decomposed.dequantize_per_tensor", constant, *self._parameters(id_))
            case PerChannel(scales, axis):
                arguments = (
                    Value.constant("scales", scales),
                    None,
                    order.index(axis + extra),
                    *limits(data.dtype),
                    data.dtype,
                )
                return self.call("quantized_decomposed.dequantize_per_channel", constant, *arguments)
            case FourBit() | PerToken():
                raise UnsupportedError("it uses 4-bit weights outside a fully connected node")
        return (
            constant if data.dtype == FLOAT32 else self.call("aten._to_copy", constant, self._compute_dtype(data.dtype))
        )

    def _parameters(self, id_: int) -> list[Argument]:
        tensor = self.tensors[id_]
        if not isinstance(tensor.quantization, PerTensor):
            raise InvalidProgramError(f"XNNPACK value {id_} has no scale")
        zero_point = tensor.quantization.zero_point
        least, most = limits(tensor.dtype)
        if not least <= zero_point <= most:  # ExecuTorch exports this from uint8 pairs, and then refuses it too
            raise InvalidProgramError(
                f"XNNPACK value {id_} is {tensor.dtype}, which cannot hold its zero point {zero_point}"
            )
        return [tensor.quantization.scale, zero_point, least, most, tensor.dtype]

    @staticmethod
    def _compute_dtype(dtype: DType) -> DType:
        """The dtype to compute in. Half precision is held as float32, and rounded after each node."""
        return dtype if dtype in INTEGERS else FLOAT32


def _logical(dim_order: Sequence[int]) -> Order:
    """Inverts a dim order, which gives the place in memory order of each logical dimension."""
    return tuple(list(dim_order).index(axis) for axis in range(len(dim_order)))
