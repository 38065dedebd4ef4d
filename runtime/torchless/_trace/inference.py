"""ONNX's own type and shape inference, one node at a time."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
import onnx
import onnx_ir as ir

from torchless._core.dtypes import INT64, DType
from torchless._core.errors import InvalidProgramError
from torchless._trace.kernels import OPSETS
from torchless._trace.size import Size, SymInt
from torchless._trace.tensor import Tensor

_OPSET_IMPORTS = [onnx.helper.make_opsetid("", OPSETS[""])]
_Operand: TypeAlias = tuple[DType, tuple[int | str, ...], bytes | None]
"""A dtype, a shape, and the elements of a constant that inference may look at."""


def infer(
    name: str, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any], outputs: int
) -> list[tuple[DType, list[Size | None] | None]]:
    """The dtype and shape of each output, with None for a size or a rank that ONNX cannot work out."""
    operands = tuple(None if tensor is None else _operand(tensor) for tensor in inputs)
    present = [tensor for tensor in inputs if tensor is not None]
    settings = tuple((key, tuple(value) if isinstance(value, list) else value) for key, value in attributes.items())
    try:
        found = _infer(name, operands, settings, outputs)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        given = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in present)
        raise InvalidProgramError(f"{name} cannot take {given}: {error}") from error
    symbols = {size.name: size for tensor in present for size in tensor.shape if isinstance(size, SymInt)}
    return [_read(output, symbols) for output in found]


def _operand(tensor: Tensor) -> _Operand:
    matters = tensor.data is not None and tensor.data.size <= 32 and (tensor.dtype == INT64 or tensor.ndim <= 1)
    return tensor.dtype, tuple(dims(tensor.shape)), np.asarray(tensor.data).tobytes() if matters else None


@functools.lru_cache(maxsize=1024)  # the layers of a model ask the same questions
def _infer(
    name: str, operands: tuple[_Operand | None, ...], attributes: tuple[tuple[str, Any], ...], outputs: int
) -> list[onnx.TypeProto.Tensor]:
    named = {f"in{index}": operand for index, operand in enumerate(operands) if operand is not None}
    inputs = ["" if operand is None else f"in{index}" for index, operand in enumerate(operands)]
    node = onnx.helper.make_node(name, inputs, [f"out{index}" for index in range(outputs)], **dict(attributes))
    types = {
        key: onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(dtype), shape)
        for key, (dtype, shape, _) in named.items()
    }
    data = {
        key: onnx.numpy_helper.from_array(np.frombuffer(elements, dtype).reshape([*map(int, shape)]))
        for key, (dtype, shape, elements) in named.items()
        if elements is not None
    }
    schema = onnx.defs.get_schema(name, OPSETS[""])
    found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=_OPSET_IMPORTS)
    return [found[output].tensor_type for output in node.output]


def dims(shape: Sequence[Size]) -> list[int | str]:
    return [size.name if isinstance(size, SymInt) else size for size in shape]


def _read(found: onnx.TypeProto.Tensor, symbols: Mapping[str, SymInt]) -> tuple[DType, list[Size | None] | None]:
    shape = [dim.dim_value if dim.HasField("dim_value") else symbols.get(dim.dim_param) for dim in found.shape.dim]
    return ir.DataType(found.elem_type).numpy(), shape if found.HasField("shape") else None
