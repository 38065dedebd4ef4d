"""Creating constant tensors, such as `full`, `zeros` and `eye`. `empty` gives zeros, and strides are ignored."""

from collections.abc import Sequence

from torchless._core.dtypes import FLOAT32, DType
from torchless._ops.shape.copies import convert
from torchless._ops.support.promotion import scalar_dtype
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Size, Tensor, arange


@lowers("aten.full")
def full(size: Sequence[Size], fill_value: Scalar, dtype: DType | None = None, *_placement: object) -> Tensor:
    return convert(fill_value, dtype or scalar_dtype(fill_value)).expand(size)


@lowers("aten.full_like")
def full_like(self: Tensor, fill_value: Scalar, dtype: DType | None = None, *_placement: object) -> Tensor:
    return full(self.shape, fill_value, dtype or self.dtype)


@lowers("aten.new_full")
def new_full(
    self: Tensor, size: Sequence[Size], fill_value: Scalar, dtype: DType | None = None, *_placement: object
) -> Tensor:
    return full(size, fill_value, dtype or self.dtype)


@lowers("aten.scalar_tensor")
def scalar_tensor(s: Scalar, dtype: DType | None = None, *_placement: object) -> Tensor:
    return convert(s, dtype or FLOAT32)


@lowers("aten.zeros", "aten.empty.memory_format", "aten._efficientzerotensor")
def zeros(size: Sequence[Size], dtype: DType | None = None, *_placement: object) -> Tensor:
    return full(size, 0.0, dtype)


@lowers("aten.zeros_like", "aten.empty_like")
def zeros_like(self: Tensor, dtype: DType | None = None, *_placement: object) -> Tensor:
    return full_like(self, 0, dtype)


@lowers("aten.new_zeros", "aten.new_empty")
def new_zeros(self: Tensor, size: Sequence[Size], dtype: DType | None = None, *_placement: object) -> Tensor:
    return new_full(self, size, 0, dtype)


@lowers("aten.ones")
def ones(size: Sequence[Size], dtype: DType | None = None, *_placement: object) -> Tensor:
    return full(size, 1.0, dtype)


@lowers("aten.ones_like")
def ones_like(self: Tensor, dtype: DType | None = None, *_placement: object) -> Tensor:
    return full_like(self, 1, dtype)


@lowers("aten.new_ones")
def new_ones(self: Tensor, size: Sequence[Size], dtype: DType | None = None, *_placement: object) -> Tensor:
    return new_full(self, size, 1, dtype)


@lowers("aten.empty_strided")
def empty_strided(
    size: Sequence[Size], stride: Sequence[Size], dtype: DType | None = None, *_placement: object
) -> Tensor:
    return zeros(size, dtype)


@lowers("aten.empty_permuted")
def empty_permuted(
    size: Sequence[Size], physical_layout: Sequence[int], dtype: DType | None = None, *_placement: object
) -> Tensor:
    return zeros(size, dtype)


@lowers("aten.new_empty_strided")
def new_empty_strided(
    self: Tensor, size: Sequence[Size], stride: Sequence[Size], dtype: DType | None = None, *_placement: object
) -> Tensor:
    return new_zeros(self, size, dtype)


@lowers("aten.eye.m")
def eye(n: Size, m: Size, dtype: DType | None = None, *_placement: object) -> Tensor:
    return arange(n).unsqueeze(1).eq(arange(m)).to(dtype or FLOAT32)


@lowers("aten.eye")
def square_eye(n: Size, dtype: DType | None = None, *_placement: object) -> Tensor:
    return eye(n, n, dtype)
