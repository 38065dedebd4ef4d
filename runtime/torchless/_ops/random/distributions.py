"""Random values. They follow PyTorch's distributions, but not its generator: seeds have no effect."""

import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

from torchless._core.dtypes import FLOAT32, FLOAT64, DType
from torchless._ops.support.promotion import compute_dtype, result_type
from torchless._ops.support.random_bits import unit_exponential, unit_uniform
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Size, Tensor, as_tensor, broadcast_shapes, check, op, where

_Function = TypeVar("_Function", bound=Callable[..., Tensor])


def with_generator(*operators: str) -> Callable[[_Function], _Function]:
    """Registers a function for the overloads whose schema has a `generator`, always None, just before `dtype`."""

    def register(function: _Function) -> _Function:
        def overload(generator: object = None, **arguments: Any) -> Tensor:
            return function(**arguments)

        signature = inspect.signature(function)
        parameters = list(signature.parameters.values())
        position = list(signature.parameters).index("dtype")
        parameters.insert(position, inspect.signature(overload).parameters["generator"])
        vars(overload)["__signature__"] = signature.replace(parameters=parameters)
        lowers(*operators)(overload)
        return function

    return register


@lowers("aten.rand")
@with_generator("aten.rand.generator")
def rand(size: Sequence[Size], dtype: DType | None = None, *_placement: object) -> Tensor:
    return unit_uniform(size, dtype or FLOAT32)


@lowers("aten.rand_like")
@with_generator("aten.rand_like.generator")
def rand_like(self: Tensor, dtype: DType | None = None, *_placement: object) -> Tensor:
    return rand(self.shape, dtype or self.dtype)


@lowers("aten.uniform")
def uniform(self: Tensor, from_: Scalar = 0.0, to: Scalar = 1.0, *_placement: object) -> Tensor:
    low = as_tensor(from_, FLOAT64)
    high = as_tensor(to, FLOAT64)
    values = (unit_uniform(self.shape) * (high - low) + low).to(self.dtype)
    return where(values < high.to(self.dtype), values, low.to(self.dtype))


@lowers("aten.randn")
@with_generator("aten.randn.generator")
def randn(size: Sequence[Size], dtype: DType | None = None, *_placement: object) -> Tensor:
    """Draws normal values by the Box-Muller transform."""
    wide = compute_dtype(dtype or FLOAT32)
    radius = op.Sqrt(2 * unit_exponential(size, wide))
    angle = 2 * math.pi * unit_uniform(size, wide)
    return (radius * op.Cos(angle)).to(dtype or FLOAT32)


@lowers("aten.randn_like")
@with_generator("aten.randn_like.generator")
def randn_like(self: Tensor, dtype: DType | None = None, *_placement: object) -> Tensor:
    return randn(self.shape, dtype or self.dtype)


@lowers("aten.normal.float_float")
def normal(
    mean: Scalar,
    std: Scalar,
    size: Sequence[Size],
    generator: object = None,
    dtype: DType | None = None,
    *_placement: object,
) -> Tensor:
    wide = compute_dtype(dtype or FLOAT32)
    check(std >= 0, "the standard deviation must not be negative")
    return (randn(size, wide) * as_tensor(std, wide) + as_tensor(mean, wide)).to(dtype or FLOAT32)


@lowers("aten.normal.Tensor_float", "aten.normal.float_Tensor", "aten.normal.Tensor_Tensor")
def normal_each(mean: Scalar, std: Scalar = 1.0, *_placement: object) -> Tensor:
    tensors = [operand for operand in (mean, std) if isinstance(operand, Tensor)]
    return normal(mean, std, broadcast_shapes(*(tensor.shape for tensor in tensors)), dtype=result_type(*tensors))


@lowers("aten.normal_functional")
def normal_functional(self: Tensor, mean: Scalar = 0.0, std: Scalar = 1.0, *_placement: object) -> Tensor:
    return normal(mean, std, self.shape, dtype=self.dtype)


@lowers("aten.log_normal")
def log_normal(self: Tensor, mean: Scalar = 1.0, std: Scalar = 2.0, *_placement: object) -> Tensor:
    return op.Exp(normal(mean, std, self.shape, dtype=compute_dtype(self.dtype))).to(self.dtype)


@lowers("aten.exponential")
def exponential(self: Tensor, lambd: Scalar = 1.0, *_placement: object) -> Tensor:
    return (unit_exponential(self.shape) / lambd).to(self.dtype)


@lowers("aten.cauchy")
def cauchy(self: Tensor, median: Scalar = 0.0, sigma: Scalar = 1.0, *_placement: object) -> Tensor:
    angle = (unit_uniform(self.shape) - 0.5) * math.pi
    return (op.Sin(angle) / op.Cos(angle) * sigma + median).to(self.dtype)
