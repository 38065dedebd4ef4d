"""The table of rules. An operator that meets a complex number and has no rule is refused."""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any, TypeVar

import numpy as np

from torchless._core.dtypes import COMPLEXES, FLOAT32, FLOAT64, FLOATS, DType
from torchless._core.errors import UnsupportedError
from torchless._ops.support.promotion import result_type
from torchless._ops.support.registry import Lowering
from torchless._trace import Complex, as_tensor

_Function = TypeVar("_Function", bound=Callable[..., Any])
Arguments = Mapping[str, Any]
Rule = Callable[[Callable[..., Any], Arguments], Any]
"""Takes an operator's lowering for real tensors, and the arguments by that function's names."""

RULES: dict[str, Rule] = {}
"""By the operator's name, without namespace or overload."""


def function_for(op: str, lowering: Lowering, arguments: Arguments) -> Callable[..., Any]:
    """What lowers this call: the operator's own lowering, unless a rule has to stand in for it."""
    if lowering.takes_complex or not any(map(is_complex, arguments.values())):
        return lowering.function
    rule = RULES.get(op.split(".")[1])
    if rule is None:
        raise UnsupportedError("it cannot take complex numbers; apply it to `torch.view_as_real` of them")
    return lambda **given: rule(lowering.function, given)


def add_rule(names: str, rule: Rule) -> None:
    for name in names.split():
        if name in RULES:
            raise ValueError(f"{name} already has a rule for complex numbers")
        RULES[name] = rule


def formula(names: str, promote: str = "") -> Callable[[_Function], _Function]:
    """Registers a function with the operator's parameters. Those in `promote` arrive complex, with one dtype."""

    def register(function: Any) -> Any:
        signature = inspect.signature(function)

        @functools.wraps(function)
        def promoting(*args: Any, **kwargs: Any) -> Any:
            bound = signature.bind(*args, **kwargs)
            bound.apply_defaults()
            given = {name: bound.arguments[name] for name in promote.split() if bound.arguments[name] is not None}
            bound.arguments.update(zip(given, promoted(*given.values()), strict=True))
            return function(*bound.args, **bound.kwargs)

        add_rule(names, lambda _, arguments: promoting(**arguments))
        return promoting

    return register


def is_complex(argument: Any) -> bool:
    if isinstance(argument, list):
        return any(map(is_complex, argument))
    return isinstance(argument, Complex | complex) or (isinstance(argument, np.dtype) and argument in COMPLEXES)


def real_part(argument: Any) -> Any:
    if isinstance(argument, list):
        return [real_part(item) for item in argument]
    return argument.real if isinstance(argument, Complex | complex) else argument


def promoted(*operands: Any) -> list[Complex]:
    """Tensors and scalars as complex tensors of one dtype. Its precision is what their real parts promote to."""
    if not operands:
        return []
    dtype = result_type(*map(real_part, operands))
    return [as_complex(operand, FLOAT64 if dtype == FLOAT64 else FLOAT32) for operand in operands]


def as_complex(operand: Any, part_dtype: DType) -> Complex:
    if part_dtype not in FLOATS:
        raise UnsupportedError(f"it cannot give {part_dtype} from complex numbers")
    if isinstance(operand, Complex | complex):
        return Complex(as_tensor(operand.real, part_dtype), as_tensor(operand.imag, part_dtype))
    return Complex.of(as_tensor(operand, part_dtype))
