"""Copies and conversions. Values never change once made, so most of these are free."""

from torchless._core.dtypes import INT64, INTEGERS, DType
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Size, Tensor, as_tensor


@lowers(
    "aten.alias", "aten.alias_copy", "aten.detach", "aten.detach_copy", "aten.lift_fresh", "aten.lift_fresh_copy",
    "aten.positive", "aten.real", "aten.conj", "aten._conj", "aten.conj_physical", "aten._conj_physical",
    "aten.resolve_conj", "aten.resolve_neg",
)  # fmt: skip
def alias(self: Tensor) -> Tensor:
    return self


@lowers("aten.clone", "aten.contiguous")
def clone(self: Tensor, *_placement: object) -> Tensor:
    return self


@lowers("prims.device_put")
def device_put(a: Tensor, *_placement: object) -> Tensor:
    return a


@lowers("prims.copy_strided")
def copy_strided(a: Tensor, stride: list[Size]) -> Tensor:
    return a


def convert(value: Scalar, dtype: DType) -> Tensor:
    """PyTorch's cast. A float reaches a narrow integer by way of int64, and so wraps instead of saturating."""
    if isinstance(value, Tensor) and value.is_float and dtype in INTEGERS and dtype.itemsize < 4:
        value = value.to(INT64)
    return as_tensor(value, dtype)


@lowers("aten._to_copy")
def to_copy(self: Tensor, dtype: DType | None = None, *_placement: object) -> Tensor:
    return self if dtype is None else convert(self, dtype)


@lowers("aten.to.dtype")
def to_dtype(self: Tensor, dtype: DType, non_blocking: bool = False, copy: bool = False, *_placement: object) -> Tensor:
    return convert(self, dtype)


@lowers("aten.to.device")
def to_device(
    self: Tensor, device: object, dtype: DType, non_blocking: bool = False, copy: bool = False, *_placement: object
) -> Tensor:
    return convert(self, dtype)


@lowers("aten.to.dtype_layout")
def to_dtype_layout(
    self: Tensor,
    dtype: DType | None = None,
    layout: object = None,
    device: object = None,
    pin_memory: bool | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    *_placement: object,
) -> Tensor:
    return to_copy(self, dtype)


@lowers("aten.to.other")
def to_other(
    self: Tensor, other: Tensor, non_blocking: bool = False, copy: bool = False, *_placement: object
) -> Tensor:
    return convert(self, other.dtype)


@lowers("aten.type_as")
def type_as(self: Tensor, other: Tensor) -> Tensor:
    return convert(self, other.dtype)


@lowers("aten.copy")
def copy(self: Tensor, src: Scalar, *_placement: object) -> Tensor:
    source = convert(src, self.dtype)
    if source.ndim > self.ndim:  # assignment drops leading dimensions of size 1
        source = source.reshape(source.shape[source.ndim - self.ndim :])
    return source.expand(self.shape)


@lowers("aten.fill.Scalar", "aten.fill.Tensor")
def fill(self: Tensor, value: Scalar) -> Tensor:
    return copy(self, value)


@lowers("aten.zero")
def zero(self: Tensor) -> Tensor:
    return copy(self, 0)
