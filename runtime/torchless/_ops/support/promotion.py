"""PyTorch's type promotion: https://docs.pytorch.org/docs/stable/tensor_attributes.html#type-promotion-doc"""

import functools
import inspect
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchless._core.dtypes import BOOL, FLOAT32, FLOAT64, FLOATS, HALVES, INT64, DType
from torchless._trace import Scalar, SymInt, Tensor, as_tensor


def promote_types(first: DType, second: DType) -> DType:
    if first == second:
        return first
    if _category(first) != _category(second):
        return max(first, second, key=_category)
    if first in FLOATS:  # Two different floats, even float16 and bfloat16, need at least float32.
        return FLOAT64 if FLOAT64 in (first, second) else FLOAT32
    return np.promote_types(first, second)


def result_type(*operands: Scalar) -> DType:
    """Tensors with dimensions outrank 0-d tensors, which outrank scalars, unless the lesser is of a higher category."""
    by_priority: dict[int, DType] = {}
    for operand in operands:
        if isinstance(operand, Tensor) and not is_scalar(operand):
            priority = 0 if operand.ndim else 1
            dtype = operand.dtype
        else:
            priority = 2
            dtype = scalar_dtype(operand)
        by_priority[priority] = promote_types(by_priority.get(priority, dtype), dtype)
    # Of those in the highest category, `max` takes the first.
    return max((by_priority[priority] for priority in sorted(by_priority)), key=_category)


def is_scalar(operand: Scalar) -> bool:
    """Whether PyTorch has a Python number here. One that is known only at run time is held in a weak tensor."""
    return not isinstance(operand, Tensor) or operand.weak


def scalar_dtype(scalar: Scalar) -> DType:
    """The dtype of the tensor that PyTorch makes from a Python scalar."""
    if isinstance(scalar, Tensor):
        return FLOAT32 if scalar.is_float else scalar.dtype
    if isinstance(scalar, bool):
        return BOOL
    return INT64 if isinstance(scalar, int | SymInt) else FLOAT32


def compute_dtype(dtype: DType) -> DType:
    """PyTorch does half-precision arithmetic in float32, and rounds once at the end."""
    return FLOAT32 if dtype in HALVES else dtype


@dataclass(frozen=True)
class Promotion:
    """Converts the named parameters (tensors, scalars, lists of them, or None) to tensors of one compute dtype.

    Results that have the compute dtype are converted to the promoted one.
    """

    names: tuple[str, ...]
    adjust: Callable[[DType], DType]
    exact: bool = False

    def wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def promoted(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = {name: bound.arguments[name] for name in self.names if bound.arguments[name] is not None}
            operands = [item for value in given.values() for item in (value if isinstance(value, list) else [value])]
            dtype = self.adjust(result_type(*operands))
            compute = dtype if self.exact else compute_dtype(dtype)
            bound.arguments.update({name: _convert(value, dtype, compute) for name, value in given.items()})
            return _restore(function(*bound.args, **bound.kwargs), dtype, compute)

        return promoted


def common(*names: str) -> Promotion:
    """For arithmetic that keeps integers as integers, such as `add`."""
    return Promotion(names, lambda dtype: dtype)


def floating(*names: str) -> Promotion:
    """For functions that turn integers and bools into float32, such as `sin`."""
    return Promotion(names, lambda dtype: dtype if dtype in FLOATS else FLOAT32)


def exact(*names: str) -> Promotion:
    """For operators that compare or move values. Half precision is not widened, so scalars are rounded to it."""
    return Promotion(names, lambda dtype: dtype, exact=True)


def _convert(value: Any, dtype: DType, compute: DType) -> Any:
    if isinstance(value, list):
        return [_convert(item, dtype, compute) for item in value]
    return as_tensor(value if is_scalar(value) else value.to(dtype), compute)


def _restore(result: Any, dtype: DType, compute: DType) -> Any:
    if isinstance(result, list | tuple):
        return type(result)(_restore(item, dtype, compute) for item in result)
    return result.to(dtype) if isinstance(result, Tensor) and result.dtype == compute else result


def _category(dtype: DType) -> int:
    """Floats outrank integers, which outrank bools."""
    if dtype == BOOL:
        return 0
    return 2 if dtype in FLOATS else 1
