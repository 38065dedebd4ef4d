"""What each operator of the bytecode does when its arguments are symbols."""

import functools
import operator
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from torchless._compiler.straight.recorder import Recorder
from torchless._compiler.straight.symbols import NotStraightError, SizeTensor, Symbol, SymbolicTensor
from torchless._core.dtypes import INT64, INTEGERS
from torchless._formats.bytecode import Operator
from torchless._formats.schemas import NAMESPACES, Schema, schema_of
from torchless._graph import aliasing
from torchless._ops import lowering_of
from torchless._script import packed
from torchless._script.call import SIZE_ARITHMETIC
from torchless._script.operators import Linked, as_returned, has_changed, lowered_name
from torchless._script.registry import IMPLEMENTATIONS
from torchless._script.values import Tensor
from torchless._trace import bounds

# The interpreter's own implementations of these ask nothing of a tensor that a symbol cannot tell.
_AS_INTERPRETED = frozenset(
    """size sym_size shape dim numel len element_size is_floating_point is_complex dtype layout data cpu requires_grad
    requires_grad_ is_quantized is_nested is_cpu is_cuda is_mps is_meta is_sparse to type_as __interpolate
    linear_clamp_run""".split()
)
_READS_A_NUMBER = frozenset({"Int", "IntImplicit", "ScalarImplicit", "item"})
_ON_SIZES: dict[str, Callable[..., Any]] = {
    "add": lambda self, other, alpha=1: self + other * alpha,
    "sub": lambda self, other, alpha=1: self - other * alpha,
    "rsub": lambda self, other, alpha=1: other - self * alpha,
    "mul": operator.mul,
    "neg": operator.neg,
    "floor_divide": operator.floordiv,
    "remainder": operator.mod,
}


def relinked(called: Operator, linked: Linked) -> Linked:
    return replace(linked, function=functools.partial(_carry_out, called, linked.function))


def _carry_out(called: Operator, interpreted: Callable[..., Any], call: Recorder, *args: Any) -> Any:
    op = lowered_name(called)
    name = called.name.partition("::")[2]
    is_implemented = str(called) in IMPLEMENTATIONS
    functional, _ = aliasing.functional_form(op) or (op, 0)
    leaves = list(leaves_of(args))
    tensors = [leaf for leaf in leaves if isinstance(leaf, Tensor)]
    if not any(isinstance(leaf, Symbol | SizeTensor | SymbolicTensor) for leaf in leaves):
        is_size_arithmetic = name.removesuffix("_") in SIZE_ARITHMETIC and all(t.memory.is_known for t in tensors)
        if is_size_arithmetic or name in _READS_A_NUMBER or not lowering_of(functional) or name == "to":
            return interpreted(call.concrete, *args)
    if has_changed(op, call.bytecode):
        raise NotStraightError(f"it has an old version of {called}")
    if name == "NumToTensor":
        return SizeTensor(args[0])
    if name in _READS_A_NUMBER:
        return _number_in(call, args[0])
    if name == "floordiv":
        return args[0] // args[1]
    if any(isinstance(leaf, SizeTensor) for leaf in leaves):
        result = _size_arithmetic(name, args)
        if result is not None:
            return result
        args = tuple(call.symbolic(argument) for argument in args) if is_implemented else args
    if name in ("conv2d_clamp_run", "conv2d_transpose_clamp_run"):
        return packed.clamped(call, args[1].convolve(call, args[0], args[1].weight, args[1].bias), args[1])  # type: ignore[arg-type]
    if is_implemented and name in _AS_INTERPRETED:
        return interpreted(call, *args)
    if not called.name.startswith(NAMESPACES) and not call.bytecode.is_mobile:
        return interpreted(call, *args)  # a custom operator, which calls `compute`
    if lowering_of(functional) and (not is_implemented or name == "contiguous"):
        return _recorded(call, op, args, schema_of(called.name, called.overload))
    if is_implemented:
        raise NotStraightError(f"it uses {called}, which needs a tensor's elements or its exact sizes")
    return interpreted(call, *args)  # an operator on numbers or containers


def _recorded(call: Recorder, op: str, args: Sequence[Any], schema: Schema | None) -> Any:
    name = aliasing.name_of(op).removesuffix("_")
    if name in aliasing.DROPOUTS and not (args[1] and args[2]):
        return args[0]
    return as_returned(call.compute(op, args), schema)


def _number_in(call: Recorder, value: Any) -> Any:
    if isinstance(value, SizeTensor):
        return value.size
    if not isinstance(value, SymbolicTensor):
        return value
    if value.dtype not in INTEGERS or any(size != 1 for size in value.traced.shape):
        raise NotStraightError("it reads a number from a tensor of floats")
    wide = call("aten._to_copy.default", value, 4)
    return call.integer("aten.item.default", [wide], wide.traced.item())  # type: ignore[union-attr]


def _size_arithmetic(name: str, args: Sequence[Any]) -> SizeTensor | None:
    """The result, if this is integer arithmetic on sizes."""
    function = _ON_SIZES.get(name.removesuffix("_"))
    numbers = [_integer(argument) for argument in args]
    if name.removesuffix("_") == "div" and len(args) == 3 and args[2] in ("floor", "trunc"):
        function = operator.floordiv
        numbers = numbers[:2]
        if args[2] == "trunc" and isinstance(numbers[0], Symbol) and bounds(numbers[0].size)[0] < 0:
            return None
    if function is None or any(number is None for number in numbers):
        return None
    if function in (operator.floordiv, operator.mod) and not (type(numbers[1]) is int and numbers[1] > 0):
        return None
    if not name.endswith("_"):
        return SizeTensor(function(*numbers))
    if not isinstance(args[0], SizeTensor):
        return None
    args[0].size = function(*numbers)
    return args[0]


def _integer(value: Any) -> int | Symbol | None:
    if isinstance(value, Tensor) and value.memory.is_known and value.dtype == INT64 and not value.shape:
        return None if value.memory.data is None else int(value.memory.data)
    if isinstance(value, SizeTensor):
        return value.size
    return value if type(value) is int or isinstance(value, Symbol) else None


def leaves_of(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from leaves_of(item)
    else:
        yield value
