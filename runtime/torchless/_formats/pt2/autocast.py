"""Spells out the casts that autocast makes on the way into an operator.

An export records neither those casts nor an autocast that was opened around `torch.export.export`. It does record the
dtype of each result, which shows what autocast did on that device and in that release of torch.
"""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from torchless._core.dtypes import FLOAT32, FLOATS, HALVES, DType
from torchless._graph.aliasing import CONVERSIONS, functional_form, name_of
from torchless._graph.ir import Node, TensorType, Value, values_in

# What autocast runs in half precision on some device, and the operators that are made of those.
_NARROWED = frozenset(
    """linear matmul linalg_matmul mm mv bmm addmm addmv addr addbmm baddbmm _addmm_activation einsum tensordot inner
    chain_matmul linalg_vecdot linalg_multi_dot matrix_power linalg_matrix_power prelu conv1d conv2d conv3d conv_tbc
    conv_transpose1d conv_transpose2d conv_transpose3d convolution _convolution cudnn_convolution
    cudnn_convolution_transpose scaled_dot_product_attention _scaled_dot_product_flash_attention
    _native_multi_head_attention lstm gru rnn_tanh rnn_relu lstm_cell gru_cell rnn_tanh_cell rnn_relu_cell
    _thnn_fused_lstm_cell _thnn_fused_gru_cell""".split()
)
_MASKS = ("attn_mask", "mask")


@dataclass(frozen=True)
class Autocast:
    """The state of autocast at some place in a program. Devices are named by their type, such as `cuda`."""

    regions: Mapping[str, bool] = field(default_factory=dict)
    """For each device that has a region around this place, whether the innermost one is enabled."""
    outer: set[str] = field(default_factory=set)
    """The devices on which the whole export has been seen to run under autocast. All places share this set."""

    def inside(self, device: str, enabled: bool) -> Autocast:
        return replace(self, regions={**self.regions, _type_of(device): enabled})

    def with_casts(self, node: Node) -> list[Node]:
        """The casts of the operands of `node`, followed by the call that takes them."""
        results = [result for result in _tensor_types(node.outputs) if result.dtype in FLOATS]
        if not results or not node.op.startswith("aten.") or functional_form(node.op):
            return [node]
        dtype = results[0].dtype
        if dtype in HALVES and name_of(node.op) in _NARROWED:
            return _cast(node, self._narrowed(node, results[0]), dtype)
        if all(result.dtype == FLOAT32 for result in results) and not _chooses_dtype(node):
            # Type promotion would widen these operands too, so it does not matter whether autocast is on.
            return _cast(node, _convertible_operands(node, FLOAT32), FLOAT32)
        return [node]

    def _narrowed(self, node: Node, result: TensorType) -> list[Value]:
        """The operands that were rounded to half precision."""
        device = _type_of(result.device)
        operands = _convertible_operands(node, result.dtype)
        # Attention takes a float32 mask as it is when autocast is off. Any other mix of dtypes would be an error.
        masks = [node.kwargs.get(name) for name in _MASKS]
        if any(operand not in masks for operand in operands):
            if device not in self.regions:
                self.outer.add(device)
            return operands
        return operands if self.regions.get(device, device in self.outer) else []


def _chooses_dtype(node: Node) -> bool:
    """Whether the call itself says what dtype its result has."""
    if name_of(node.op) in CONVERSIONS or node.kwargs.get("half_to_float"):
        return True
    return any(node.kwargs.get(name) is not None for name in ("dtype", "out_dtype", "out"))


def _type_of(device: str) -> str:
    return device.partition(":")[0]


def _tensor_types(values: list[Value]) -> list[TensorType]:
    return [value.type for value in values if isinstance(value.type, TensorType)]


def _convertible_operands(node: Node, dtype: DType) -> list[Value]:
    """The operands that autocast would convert to `dtype`. It leaves float64 alone."""
    others = {FLOAT32, *HALVES} - {dtype}
    operands = values_in([node.args, list(node.kwargs.values())])
    return [value for value in operands if isinstance(value.type, TensorType) and value.type.dtype in others]


def _cast(node: Node, operands: list[Value], dtype: DType) -> list[Node]:
    converted = {
        value: Value(value.name, replace(value.type, dtype=dtype))
        for value in operands
        if isinstance(value.type, TensorType)
    }
    casts = [
        Node("aten._to_copy.default", [value], {"dtype": dtype}, [result], node.instruction)
        for value, result in converted.items()
    ]
    return [*casts, node.mapped(lambda value: converted.get(value, value))]
