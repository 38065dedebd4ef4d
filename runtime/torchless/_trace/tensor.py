"""A value of the ONNX graph, with the arithmetic and the reshaping that every lowering needs."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any, NoReturn, TypeAlias

import numpy as np
import onnx_ir as ir

from torchless._core.dtypes import BOOL, FLOATS, INT64, Array, DType
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._trace.context import current
from torchless._trace.size import Size, SymInt

SMALL = 1024
"""Constants of up to this many elements are copied freely and stored in the graph itself."""


@dataclass(frozen=True)
class Rows:
    """Says that a tensor is `base` with `values` in place of the slices at `indices` (1-d, in range) along `dim`.

    State that changes this way is committed row by row, and the whole tensor is never built unless something reads it.
    """

    base: Tensor
    dim: int
    indices: Tensor
    values: Tensor
    start: Size | None = None
    """Set when the indices are consecutive from here."""


@dataclass(frozen=True, eq=False)
class Tensor:
    """Operators need equal dtypes; a Python number or a SymInt takes the tensor's. Dims may be negative."""

    value: ir.Value = field(repr=False)
    dtype: DType
    shape: tuple[Size, ...]
    data: Array | None = field(default=None, repr=False)
    """The elements, if this is a constant."""
    weak: bool = False
    """It stands for a Python scalar, which counts for less in type promotion than a 0-d tensor."""
    rows: Rows | None = field(default=None, repr=False)

    __array_ufunc__ = None  # so that a numpy scalar on the left defers to the reflected operators

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def numel(self) -> Size:
        return math.prod(self.shape)

    @property
    def is_float(self) -> bool:
        return self.dtype in FLOATS

    def __bool__(self) -> NoReturn:
        raise UnsupportedError("needs a value that is fixed at export, and this one varies")

    __index__ = __float__ = __bool__

    def item(self, low: float = -math.inf, high: float = math.inf) -> Size:
        """The one element of an integer tensor, as a size. The caller vouches for the bounds."""
        if self.data is not None:
            return int(self.data.item())
        return SymInt.atom((self.value, low, high), lambda: self.reshape([]).to(INT64), low, high)

    def with_shape(self, shape: Sequence[Size]) -> Tensor:
        """The same value, with sizes that the caller knows better than ONNX's inference does."""
        return current().annotate(replace(self, shape=tuple(shape)))

    def to(self, dtype: DType) -> Tensor:
        if dtype == self.dtype:
            return replace(self, weak=False) if self.weak else self
        if self.data is not None and self.data.size <= SMALL:
            with np.errstate(all="ignore"):
                return current().constant(self.data.astype(dtype))
        return _emit("Cast", self, to=dtype, shape=self.shape)

    def reshape(self, shape: Sequence[Size]) -> Tensor:
        """One size may be -1."""
        sizes = list(shape)
        if -1 in sizes:
            others = math.prod(size for size in sizes if size != -1)
            sizes[sizes.index(-1)] = 0 if 0 in (self.numel, others) else self.numel // others
        if tuple(sizes) == self.shape:
            return self
        varying = [index for index, size in enumerate(sizes) if isinstance(size, SymInt)]
        if self.data is not None and not varying and (self.data.flags.c_contiguous or self.data.size <= SMALL):
            if math.prod(sizes) != self.data.size:
                raise InvalidProgramError(f"a tensor of shape {list(self.shape)} cannot take the shape {sizes}")
            return current().constant(self.data.reshape(sizes))
        # With -1 for the only varying size, the shape is a constant and costs no nodes.
        target = [-1 if [index] == varying and 0 not in sizes else size for index, size in enumerate(sizes)]
        earlier = current().made_by(self, "Reshape")
        source = earlier[0] if earlier else self
        if source.shape == tuple(sizes):
            return source
        return _emit("Reshape", source, size_vector(target), allowzero=1, shape=sizes)

    def flatten(self) -> Tensor:
        return self.reshape([self.numel])

    def unsqueeze(self, dim: int) -> Tensor:
        dim %= self.ndim + 1
        shape = [*self.shape[:dim], 1, *self.shape[dim:]]
        if self.data is not None:
            return current().constant(np.expand_dims(self.data, dim))
        return _emit("Unsqueeze", self, size_vector([dim]), shape=shape)

    def squeeze(self, dim: int) -> Tensor:
        """Drops a dimension, which must have size 1."""
        dim %= self.ndim
        if self.data is not None:
            return current().constant(self.data.squeeze(dim))
        return _emit("Squeeze", self, size_vector([dim]), shape=self.shape[:dim] + self.shape[dim + 1 :])

    def permute(self, dims: Sequence[int]) -> Tensor:
        order = [dim % self.ndim for dim in dims]
        if order == list(range(self.ndim)):
            return self
        if self.data is not None:
            return current().constant(self.data.transpose(order))
        shape = [self.shape[dim] for dim in order]
        earlier = current().before_transpose(self)
        if earlier is not None:
            source, earlier_order = earlier
            return source.permute([earlier_order[dim] for dim in order]).with_shape(shape)
        return _emit("Transpose", self, perm=order, shape=shape)

    def transpose(self, first: int, second: int) -> Tensor:
        order = list(range(self.ndim))
        order[first], order[second] = order[second], order[first]
        return self.permute(order)

    def movedim(self, source: int, destination: int) -> Tensor:
        order = list(range(self.ndim))
        order.insert(destination % self.ndim, order.pop(source))
        return self.permute(order)

    def expand(self, shape: Sequence[Size]) -> Tensor:
        """Broadcasts to exactly `shape`."""
        if tuple(shape) == self.shape:
            return self
        padded = [*[1] * (len(shape) - self.ndim), *self.shape]
        growth = [1 if new == old else new for old, new in zip(padded, shape, strict=True)]
        return _emit("Expand", self, size_vector(growth), shape=shape)

    def narrow(self, dim: int, start: Size, length: Size, step: int = 1) -> Tensor:
        """`length` elements, `step` apart, from `start`. They must all be in range."""
        dim %= self.ndim
        if start == 0 and step == 1 and length == self.shape[dim]:
            return self
        stop = start + length * step
        if self.data is not None and isinstance(start, int) and isinstance(stop, int):
            return current().constant(self.data[(slice(None),) * dim + (slice(start, stop, step),)])
        limits = [size_vector([size]) for size in (start, stop, dim, step)]
        return _emit("Slice", self, *limits, shape=[*self.shape[:dim], length, *self.shape[dim + 1 :]])

    def take(self, dim: int, index: Tensor | Size) -> Tensor:
        """ONNX's Gather: the dimensions of `index` replace `dim`. Indices must be in range."""
        dim %= self.ndim
        if self.data is not None and isinstance(index, int):
            return current().constant(self.data[(slice(None),) * dim + (index, ...)])
        index = as_tensor(index, INT64)
        return _emit("Gather", self, index, axis=dim, shape=self.shape[:dim] + index.shape + self.shape[dim + 1 :])

    def _binary(self, name: str, other: Operand, reflected: bool = False) -> Tensor:
        if not isinstance(other, Tensor) or other.weak:
            if isinstance(other, float) and not self.is_float:
                raise TypeError(f"{name} of {self.dtype} and {other}: convert the tensor first")
            other = as_tensor(other, self.dtype)
        return _emit(name, other, self) if reflected else _emit(name, self, other)

    def __add__(self, other: Operand) -> Tensor:
        return self._binary("Add", other)

    def __sub__(self, other: Operand) -> Tensor:
        return self._binary("Sub", other)

    def __rsub__(self, other: Operand) -> Tensor:
        return self._binary("Sub", other, reflected=True)

    def __mul__(self, other: Operand) -> Tensor:
        return self if isinstance(other, int | float) and other == 1 else self._binary("Mul", other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __truediv__(self, other: Operand) -> Tensor:
        return self._floating()._binary("Div", other)

    def __rtruediv__(self, other: Operand) -> Tensor:
        return self._floating()._binary("Div", other, reflected=True)

    def truncated_div(self, other: Operand) -> Tensor:
        """C's integer division. The lowest integer divided by -1 kills the process, so the caller must rule it out."""
        return self._binary("Div", other)

    def _floating(self) -> Tensor:
        if not self.is_float:
            raise TypeError(f"/ of {self.dtype}: convert the tensor first")
        return self

    def __neg__(self) -> Tensor:
        return _emit("Neg", self)

    def __abs__(self) -> Tensor:
        return _emit("Abs", self)

    def __lt__(self, other: Operand) -> Tensor:
        return self._binary("Less", other)

    def __le__(self, other: Operand) -> Tensor:
        return self._binary("LessOrEqual", other)

    def __gt__(self, other: Operand) -> Tensor:
        return self._binary("Greater", other)

    def __ge__(self, other: Operand) -> Tensor:
        return self._binary("GreaterOrEqual", other)

    def eq(self, other: Operand) -> Tensor:
        return self._binary("Equal", other)

    def ne(self, other: Operand) -> Tensor:
        return ~self.eq(other)

    def __and__(self, other: Operand) -> Tensor:
        return self._binary("And" if self.dtype == BOOL else "BitwiseAnd", other)

    def __or__(self, other: Operand) -> Tensor:
        return self._binary("Or" if self.dtype == BOOL else "BitwiseOr", other)

    def __xor__(self, other: Operand) -> Tensor:
        return self._binary("Xor" if self.dtype == BOOL else "BitwiseXor", other)

    __rand__ = __and__
    __ror__ = __or__

    def __invert__(self) -> Tensor:
        return _emit("Not" if self.dtype == BOOL else "BitwiseNot", self)


Scalar: TypeAlias = bool | int | float | SymInt | Tensor
"""ATen's Scalar. One that is computed at run time is a SymInt, or a 0-d Tensor marked `weak`."""
Operand: TypeAlias = Tensor | SymInt | float


def as_tensor(value: Operand | Array | Sequence[float], dtype: DType) -> Tensor:
    """A tensor of `dtype` from a tensor, a size, a number or constant data. Integers wrap, as a C cast does."""
    if isinstance(value, SymInt):
        value = value.tensor()
    if isinstance(value, Tensor):
        return value.to(dtype)
    with np.errstate(all="ignore"):
        return current().constant(np.asarray(value).astype(dtype, copy=False))


def size_vector(sizes: Sequence[Size]) -> Tensor:
    """The sizes as a 1-d int64 tensor."""
    if all(isinstance(size, int) for size in sizes):
        return current().constant(np.array(sizes, np.int64))
    pieces = [as_tensor(size, INT64).unsqueeze(0) for size in sizes]
    return pieces[0] if len(pieces) == 1 else _emit("Concat", *pieces, axis=0, shape=[len(pieces)])


def _emit(name: str, *inputs: Tensor, shape: Sequence[Size] | None = None, **attributes: Any) -> Tensor:
    return current().emit(name, inputs, attributes, None if shape is None else [shape])[0]
