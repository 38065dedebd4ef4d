"""ONNX's own type and shape inference, one node at a time."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import onnx
import onnx_ir as ir

from torchless._dtypes import INT64, DType
from torchless._errors import InvalidProgramError
from torchless._trace.kernels import OPSETS
from torchless._trace.size import Size, SymInt
from torchless._trace.tensor import Tensor

_OPSET_IMPORTS = [onnx.helper.make_opsetid("", OPSETS[""])]


def infer(
    name: str, inputs: Sequence[Tensor | None], attributes: Mapping[str, Any], outputs: int
) -> list[tuple[DType, list[Size | None] | None]]:
    """The dtype and shape of each output, with None for a size or a rank that ONNX cannot work out."""
    named = {f"in{index}": tensor for index, tensor in enumerate(inputs) if tensor is not None}
    node = onnx.helper.make_node(
        name,
        ["" if tensor is None else f"in{index}" for index, tensor in enumerate(inputs)],
        [f"out{index}" for index in range(outputs)],
        **attributes,
    )
    types = {
        key: onnx.helper.make_tensor_type_proto(ir.DataType.from_numpy(tensor.dtype), dims(tensor.shape))
        for key, tensor in named.items()
    }
    data = {
        key: onnx.numpy_helper.from_array(np.asarray(tensor.data))
        for key, tensor in named.items()
        if tensor.data is not None and tensor.data.size <= 32 and (tensor.dtype == INT64 or tensor.ndim <= 1)
    }
    schema = onnx.defs.get_schema(name, OPSETS[""])
    try:
        found = onnx.shape_inference.infer_node_outputs(schema, node, types, data, opset_imports=_OPSET_IMPORTS)
    except (onnx.shape_inference.InferenceError, onnx.checker.ValidationError) as error:
        operands = ", ".join(f"{tensor.dtype}{list(tensor.shape)}" for tensor in named.values())
        raise InvalidProgramError(f"{name} cannot take {operands}: {error}") from error
    symbols = {size.name: size for tensor in named.values() for size in tensor.shape if isinstance(size, SymInt)}
    return [_read(found[output].tensor_type, symbols) for output in node.output]


def dims(shape: Sequence[Size]) -> list[int | str]:
    return [size.name if isinstance(size, SymInt) else size for size in shape]


def _read(found: onnx.TypeProto.Tensor, symbols: Mapping[str, SymInt]) -> tuple[DType, list[Size | None] | None]:
    shape = [dim.dim_value if dim.HasField("dim_value") else symbols.get(dim.dim_param) for dim in found.shape.dim]
    return ir.DataType(found.elem_type).numpy(), shape if found.HasField("shape") else None
