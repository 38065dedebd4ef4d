"""What lowerings are written in: tensors whose operations add nodes to the ONNX graph under construction.

Every tensor knows its dtype, its rank, and each size as an `int` or a `SymInt`. Nothing here promotes dtypes or
follows ATen's conventions; that is the lowerings' job.
"""

from torchless._trace.builder import Builder
from torchless._trace.complex import Complex
from torchless._trace.control import branch, loop
from torchless._trace.functions import (
    any_true,
    arange,
    broadcast,
    check,
    check_sizes,
    concat,
    full,
    made_by,
    matmul,
    notes,
    pad,
    recorded_shapes,
    stack,
    where,
)
from torchless._trace.operators import op
from torchless._trace.size import Size, SymInt, bounds, broadcast_shapes, larger, same_size, smaller, static
from torchless._trace.tensor import Operand, Rows, Scalar, Tensor, as_tensor, size_vector

__all__ = [
    "Builder",
    "Complex",
    "Operand",
    "Rows",
    "Scalar",
    "Size",
    "SymInt",
    "Tensor",
    "any_true",
    "arange",
    "as_tensor",
    "bounds",
    "branch",
    "broadcast",
    "broadcast_shapes",
    "check",
    "check_sizes",
    "concat",
    "full",
    "larger",
    "loop",
    "made_by",
    "matmul",
    "notes",
    "op",
    "pad",
    "recorded_shapes",
    "same_size",
    "size_vector",
    "smaller",
    "stack",
    "static",
    "where",
]
