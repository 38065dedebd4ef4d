"""Functions of several tensors, or of none, with ONNX's semantics and exact shapes."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from torchless._core.dtypes import BOOL, INT32, INT64, DType
from torchless._trace.builder import NO_FAILURE
from torchless._trace.context import current
from torchless._trace.guards import least_of
from torchless._trace.operators import op
from torchless._trace.size import Size, SymInt, broadcast_shapes, same_size
from torchless._trace.tensor import SMALL, Operand, Tensor, as_tensor


def full(shape: Sequence[Size], value: Operand, dtype: DType) -> Tensor:
    return as_tensor(value, dtype).expand(shape)


def arange(count: Size, start: Size = 0, step: int = 1) -> Tensor:
    """`count` int64 values."""
    if isinstance(count, int) and isinstance(start, int) and count <= SMALL:
        return as_tensor(start + np.arange(count) * step, INT64)
    return op.Range(start, start + count * step, step, shape=[count])


def where(condition: Tensor | bool, chosen: Operand, otherwise: Operand) -> Tensor:
    """A number takes the dtype of the other choice, which must then be a tensor."""
    dtype = next(choice.dtype for choice in (chosen, otherwise) if isinstance(choice, Tensor))
    choices = [choice if isinstance(choice, Tensor) else as_tensor(choice, dtype) for choice in (chosen, otherwise)]
    return op.Where(as_tensor(condition, BOOL), *choices)


def concat(tensors: Sequence[Tensor], dim: int) -> Tensor:
    dim %= tensors[0].ndim
    kept = [tensor for tensor in tensors if tensor.shape[dim] != 0] or [tensors[0]]
    if len(kept) == 1:
        return kept[0]
    columns = zip(*(tensor.shape for tensor in kept), strict=True)
    shape = [min(sizes, key=lambda size: isinstance(size, SymInt)) for sizes in columns]  # a fixed size, if any
    shape[dim] = sum(tensor.shape[dim] for tensor in kept)
    # The kernel does not look at the sizes of an empty input, and leaves that input's part of the result unwritten.
    for tensor in kept:
        for axis, size in enumerate(tensor.shape):
            if axis != dim:
                check(same_size(size, shape[axis]), "the tensors' sizes differ in a dimension that is not joined")
    return op.Concat(*kept, axis=dim, shape=shape)


def stack(tensors: Sequence[Tensor], dim: int) -> Tensor:
    return concat([tensor.unsqueeze(dim) for tensor in tensors], dim)


def pad(tensor: Tensor, before: Sequence[Size], after: Sequence[Size], value: Operand = 0) -> Tensor:
    """Adds `value` around each dimension. Amounts are not negative."""
    if all(amount == 0 for amount in (*before, *after)):
        return tensor
    shape = [size + first + last for size, first, last in zip(tensor.shape, before, after, strict=True)]
    if tensor.numel == 0:
        return full(shape, value, tensor.dtype)
    return op.Pad(tensor, [*before, *after], as_tensor(value, tensor.dtype), shape=shape)


def matmul(left: Tensor, right: Tensor) -> Tensor:
    """The batched product of tensors of two or more dimensions."""
    if left.shape[-1] == 0:
        batch = broadcast_shapes(left.shape[:-2], right.shape[:-2])
        return full([*batch, left.shape[-2], right.shape[-1]], 0, left.dtype)
    return op.MatMul(left, right)


def broadcast(*tensors: Tensor) -> list[Tensor]:
    shape = broadcast_shapes(*(tensor.shape for tensor in tensors))
    return [tensor.expand(shape) for tensor in tensors]


def any_true(mask: Tensor) -> Tensor:
    """Whether any element of a bool tensor is true, as a 0-d bool."""
    if mask.data is not None or mask.numel == 0:
        return as_tensor(mask.data is not None and bool(mask.data.any()), BOOL)
    if mask.numel == 1:
        return mask.reshape([])
    return op.ReduceMax(mask.to(INT32), keepdims=False) > 0


def recorded_shapes() -> Sequence[Sequence[object]]:
    """What the file records for each result of the operator being lowered, for the few whose arguments do not tell."""
    return current().recorded_shapes


def made_by(tensor: Tensor, op_type: str) -> list[Tensor]:
    """The inputs of the node that made `tensor`, if that is an `op_type`, and otherwise none."""
    return current().made_by(tensor, op_type)


def notes() -> dict[Any, object]:
    """Where one lowering can leave word about a tensor's `value` for another."""
    return current().notes


def check_sizes(tensor: Tensor, sizes: Sequence[Size], message: str) -> None:
    """Fails the call if any of `sizes` is below 1. Those that a guard upstream of `tensor` covers cost nothing."""
    check(least_of(tensor, sizes) > 0, message)


def check(holds: Tensor | bool, message: str) -> None:
    """Fails the call with `message` unless every element of `holds` is true.

    The run goes on to its end before the failure is reported, so what follows must be safe either way.
    """
    if holds is True:
        return
    builder = current()
    broken = as_tensor(True, BOOL) if holds is False else any_true(~holds)
    key = ("check", broken.value)
    may_fail = broken.data is None or bool(broken.data)
    if may_fail and key not in builder.scope.emitted:
        builder.scope.emitted[key] = []  # a second check of the same thing could never be the first to fail
        builder.scope.failures.append(where(broken, as_tensor(len(builder.messages), INT64), NO_FAILURE))
        builder.messages.append(f"{builder.place}: {message}")
