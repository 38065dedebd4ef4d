"""The operators that cross between tensors and the interpreter's other values, and TorchScript's own conversions."""

import math
from typing import Any

import numpy as np

from torchless._core.dtypes import (
    BOOL,
    COMPLEXES,
    FLOAT32,
    FLOAT64,
    FLOATS,
    INT64,
    QUANTIZED_SCALAR_TYPES,
    from_scalar_type,
    scalar_type,
)
from torchless._script import aten
from torchless._script.call import CallContext, is_row_major
from torchless._script.registry import implements
from torchless._script.scalars import require_room
from torchless._script.values import Several, Tensor, Varying

_QUANTIZED_CODES = {dtype.name: code for code, dtype in QUANTIZED_SCALAR_TYPES.items()}
_PRESERVE_FORMAT = 1
_INTERPOLATIONS = {"nearest": "upsample_nearest", "nearest-exact": "_upsample_nearest_exact"}

implements("aten::size", "aten::sym_size", "prim::shape")(lambda call, self: list(self.shape))
implements("aten::size.int", "aten::sym_size.int")(lambda call, self, dim: self.shape[dim])
implements("aten::dim")(lambda call, self: len(self.shape))
implements("aten::numel")(lambda call, self: math.prod(self.shape))
implements("aten::len.Tensor")(lambda call, self: self.shape[0])
implements("aten::element_size")(lambda call, self: self.dtype.itemsize)
implements("aten::is_floating_point")(lambda call, self: self.dtype in FLOATS and not self.quantization)
implements("aten::is_complex")(lambda call, self: self.dtype in COMPLEXES)
implements("prim::is_quantized")(lambda call, self: self.quantization is not None)
implements("prim::is_cpu")(lambda call, self: True)
implements("prim::layout")(lambda call, self: 0)
implements("prim::data", "aten::cpu")(lambda call, self: self)
implements("aten::requires_grad_")(lambda call, self, requires_grad=True: self)
implements("prim::abs")(lambda call, self: call("aten.abs.default", self))
implements("aten::is_same_size")(lambda call, self, other: self.shape == other.shape)
implements("aten::contiguous")(aten.contiguous)
implements(
    "prim::requires_grad",
    *(f"prim::is_{kind}" for kind in "cuda meta mkldnn mps sparse sparse_csr vulkan xla xpu".split()),
)(lambda call, self: False)


@implements("prim::dtype")
def dtype_of(call: CallContext, self: Tensor) -> int:
    return _QUANTIZED_CODES[self.quantization.dtype] if self.quantization else scalar_type(self.dtype)


@implements("aten::is_contiguous")
def is_contiguous(call: CallContext, self: Tensor) -> bool:
    if not is_row_major(self):
        raise ValueError("the tensor's strides are not known")
    return True


@implements("aten::item", "aten::_local_scalar_dense", "aten::ScalarImplicit")
def item(call: CallContext, self: Tensor) -> Any:
    if math.prod(self.shape) != 1:
        raise ValueError(f"a tensor of shape {list(self.shape)} is not one number")
    number = call.read(self)[0].item()
    is_fixed = self.memory.is_known or self.memory.weight is not None
    return Varying(number) if isinstance(number, float) and not is_fixed else number


@implements("aten::Float.Tensor", "aten::FloatImplicit")
def to_float(call: CallContext, self: Tensor) -> float:
    number = item(call, self)
    return number if isinstance(number, float) else float(number)


implements("aten::Int.Tensor", "aten::IntImplicit")(lambda call, self: int(item(call, self)))
implements("aten::Bool.Tensor", "aten::is_nonzero")(lambda call, self: bool(item(call, self)))
implements("aten::equal")(lambda call, self, other: item(call, call("aten.equal.default", self, other)))


@implements("aten::allclose")
def allclose(
    call: CallContext, a: Tensor, b: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Any:
    return item(call, call("aten.allclose.default", a, b, rtol, atol, equal_nan))


@implements("aten::sorted.Tensor")
def sorted_tensors(call: CallContext, tensors: list[Tensor], *, reverse: bool = False) -> list[Tensor]:
    numbers = dict(zip(map(id, tensors), call.read(*tensors), strict=True))
    return sorted(tensors, key=lambda tensor: numbers[id(tensor)].item(), reverse=reverse)


@implements("aten::sort.Tensor")
def sort_tensors(call: CallContext, self: list[Tensor], reverse: bool = False) -> Several:
    call.require_own(self)
    self[:] = sorted_tensors(call, self, reverse=reverse)
    return Several()


@implements("prim::tolist")
def tolist(call: CallContext, self: Tensor, dims: int, _element_type: int) -> Any:
    if dims != len(self.shape):
        raise ValueError(f"the list has {dims} dimensions, and the tensor {len(self.shape)}")
    require_room(math.prod(max(size, 1) for size in self.shape))
    call.spend(math.prod(self.shape) // 16)
    return call.read(self)[0].tolist()


@implements("prim::NumToTensor.Scalar", "prim::NumToTensor.bool", "prim::NumToTensor")
def number_to_tensor(call: CallContext, number: float) -> Tensor:
    if isinstance(number, bool):
        dtype = BOOL
    elif isinstance(number, int):
        dtype = INT64
    else:
        dtype = FLOAT64
    return Tensor.of(np.array(number, dtype), is_known=not isinstance(number, Varying))


@implements("aten::tensor", "aten::tensor.bool", "aten::tensor.int", "aten::tensor.float")
def tensor(
    call: CallContext, data: Any, dtype: int | None = None, device: Any = None, requires_grad: bool = False
) -> Tensor:
    require_room(_count(data))
    array = np.array(data)
    if array.dtype.kind not in "bif":
        raise TypeError("a tensor is made of numbers")
    if not array.size and dtype is None:
        raise ValueError("an empty list needs a dtype")
    inferred = FLOAT32 if array.dtype == FLOAT64 else array.dtype
    wanted = inferred if dtype is None else from_scalar_type(dtype)
    with np.errstate(all="ignore"):
        return Tensor.of(array.astype(wanted), is_known=not isinstance(data, Varying))


def _count(data: Any) -> int:
    return len(data) * _count(data[0]) if isinstance(data, list) and data else 1


@implements("aten::as_tensor", *(f"aten::as_tensor.{overload}" for overload in ("bool", "int", "float", "list")))
def as_tensor(call: CallContext, data: Any, dtype: int | None = None, device: Any = None) -> Tensor:
    return to(call, data, dtype) if isinstance(data, Tensor) else tensor(call, data, dtype)


@implements("aten::_shape_as_tensor")
def shape_as_tensor(call: CallContext, self: Tensor) -> Tensor:
    return Tensor.of(np.array(self.shape, INT64))


@implements("aten::to.dtype")
def to(
    call: CallContext,
    self: Tensor,
    dtype: int | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: int | None = None,
) -> Tensor:
    is_same = dtype is None or dtype == dtype_of(call, self)
    if self.quantization and not is_same:
        raise TypeError("a quantised tensor cannot be converted; dequantise it")
    result = self if is_same and not copy else call("aten._to_copy.default", self, None if is_same else dtype)
    result.quantization = self.quantization
    return result if memory_format in (None, _PRESERVE_FORMAT) else aten.contiguous(call, result, memory_format)


@implements("aten::to.device")
def to_device(
    call: CallContext,
    self: Tensor,
    device: Any,
    dtype: int | None = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: int | None = None,
) -> Tensor:
    return to(call, self, dtype, non_blocking, copy, memory_format)


@implements("aten::to.dtype_layout")
def to_layout(
    call: CallContext,
    self: Tensor,
    dtype: int | None = None,
    layout: Any = None,
    device: Any = None,
    pin_memory: Any = None,
    non_blocking: bool = False,
    copy: bool = False,
    memory_format: int | None = None,
) -> Tensor:
    return to(call, self, dtype, non_blocking, copy, memory_format)


implements("aten::to.other")(
    lambda call, self, other, non_blocking=False, copy=False, memory_format=None: to(
        call, self, dtype_of(call, other), non_blocking, copy, memory_format
    )
)
implements("aten::to.prim_Device")(
    lambda call, self, device, dtype=None, non_blocking=False, copy=False: to(call, self, dtype, non_blocking, copy)
)
implements("aten::to.prim_dtype")(
    lambda call, self, dtype=None, non_blocking=False, copy=False: to(call, self, dtype, non_blocking, copy)
)
implements("aten::to.prim_other")(
    lambda call, self, non_blocking=False, copy=False: to(call, self, None, non_blocking, copy)
)
implements("aten::type_as")(lambda call, self, other: to(call, self, dtype_of(call, other)))


@implements(*(f"aten::__interpolate{s}" for s in ("", ".scale_list", ".size_list", ".size_list_scale_list")))
def interpolate(
    call: CallContext,
    input: Tensor,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
    """Unlike `F.interpolate` in Python, it recomputes the scales unless told not to, and never antialiases."""
    rank = len(input.shape) - 2
    size, scales = ([each] * rank if isinstance(each, int | float) else each for each in (size, scale_factor))
    if size is None and (recompute_scale_factor is not False or mode == "area"):
        size = [math.floor(old * scale) for old, scale in zip(input.shape[2:], scales, strict=True)]
        scales = None
    if mode == "area":
        return aten.apply(call, f"aten.adaptive_avg_pool{rank}d.default", input, size)
    if mode in _INTERPOLATIONS:
        return aten.apply(call, f"aten.{_INTERPOLATIONS[mode]}{rank}d.vec", input, size, scales)
    return aten.apply(call, f"aten.upsample_{mode}{rank}d.vec", input, size, bool(align_corners), scales)
