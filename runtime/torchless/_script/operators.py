"""Finds what carries out each operator of a `.ptl` file, and how many arguments it takes from the stack."""

import inspect
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchless._core.dtypes import FLOATS
from torchless._formats.ptl.bytecode import Operator
from torchless._script import aten, packed, quantized, scalars, sequences, tensors  # noqa: F401  (they register)
from torchless._script.call import CallContext
from torchless._script.registry import IMPLEMENTATIONS
from torchless._script.values import Several, Tensor, Varying

RETURNS_LIST = re.compile(
    r"aten\.((unsafe_|tensor_|[dhv])?split(_with_sizes)?(_copy)?|(unsafe_)?chunk|unbind(_copy)?|meshgrid|gradient"
    r"|broadcast_tensors|nonzero_numpy|_histogramdd_bin_edges)\.\w+|aten\.(where\.default|atleast_\dd\.Sequence)"
)
# Overloads with these names may work on numbers, strings, lists or dicts, which `scalars` does in plain Python.
_SCALAR_OVERLOAD = re.compile(
    r"(?!.*_out)(|t|Scalar|Tensor|Dict|default|self|left|right|int|float|bool|str|list|any|device|enum)(_\w*)?"
)
# Old files do not say how many arguments they give, so the Python function's parameters are counted. For these
# overloads that count would be wrong, and the key is the right one.
_SCALAR_ARITIES = {
    0: r"aten::dict",
    1: r"prim::(min|max)\.self_\w+",
    2: r"aten::get\.(?!default)\w+|aten::log\.\w+_\w+",
    3: r"aten::pop\.Dict_default_\w+",
    4: r"aten::(count|index\.str)",
}


@dataclass(frozen=True, slots=True)
class Linked:
    """An operator's implementation, and how many arguments it takes from the stack."""

    name: str
    arity: int
    function: Callable[..., Any]
    """Takes the CallContext, and then the arguments."""


def lowered_name(operator: Operator) -> str:
    return f"{operator.name.replace('::', '.')}.{operator.overload or 'default'}"


def link(operator: Operator, version: int, lowered: Mapping[str, int]) -> Linked | None:
    """Finds the operator's implementation, if it has one.

    `version` is the file's operator version. `lowered` has the number of arguments of each operator that has a
    lowering.
    """
    full_name = str(operator)
    op = lowered_name(operator)
    name = operator.name.partition("::")[2]
    is_scalar = operator.name.startswith(("aten::", "prim::")) and _SCALAR_OVERLOAD.fullmatch(operator.overload)
    function: Callable[..., Any]
    old_version = _old_version(op, version)
    scalar_function = scalars.function_of(full_name) if is_scalar else None
    if old_version is not None:
        function, arity = old_version
    elif full_name in IMPLEMENTATIONS:
        function = IMPLEMENTATIONS[full_name]
        arity = lowered.get(op) or _arity(function) - 1  # the CallContext is not on the stack
    elif op in lowered:
        function = _on_tensors(op)
        arity = lowered[op]
    elif scalar_function is not None:
        function = partial(_on_scalars, scalar_function, name in scalars.MUTATING)
        arity = next(
            (count for count, names in _SCALAR_ARITIES.items() if re.fullmatch(names, full_name)),
            _arity(scalar_function),
        )
    else:
        return None
    return Linked(full_name, arity if operator.given is None else operator.given, function)


def _arity(function: Callable[..., Any]) -> int:
    parameters = inspect.signature(function).parameters.values()
    return sum(parameter.kind <= parameter.POSITIONAL_OR_KEYWORD for parameter in parameters)


def _on_tensors(op: str) -> Callable[..., Any]:
    handler = aten.handler_of(op)
    returns_list = RETURNS_LIST.fullmatch(op)

    def run(call: CallContext, *args: Any) -> Any:
        results = handler(call, op, args)
        if returns_list:
            return results
        return results[0] if len(results) == 1 else Several(results)

    return run


def _on_scalars(function: Callable[..., Any], mutates: bool, call: CallContext, *args: Any) -> Any:
    if mutates:
        call.require_own(args[0])
    result = function(*args)
    if type(result) is int:
        return (result + 2**63) % 2**64 - 2**63  # TorchScript's integers wrap around at 64 bits
    if type(result) is float:
        return Varying(result) if Varying in map(type, args) else result
    # A file must not exhaust memory or time, so a container's length is bounded, and making a long one counts as work.
    sized = args[0] if mutates else result
    if isinstance(sized, list | str | dict):
        scalars.require_room(len(sized))
        if not mutates and len(sized) > 64:
            call.spend(len(sized) // 64)
    return result


def _old_version(op: str, version: int) -> tuple[Callable[..., Any], int] | None:
    """The function and arity that an operator had at this operator version, or None if they are still the same."""
    if version < 4 and re.fullmatch(r"aten\.div_?\.(Tensor|Scalar)", op):
        return partial(_old_division, op), 2
    if version < 8 and op == "aten.linspace.default":
        return partial(_old_spacing, op), 7
    if version < 9 and op == "aten.logspace.default":
        return partial(_old_spacing, op), 8
    if version < 10 and op == "aten.gelu.default":
        return _on_tensors(op), 1
    return None


def _old_division(op: str, call: CallContext, self: Tensor, other: Any) -> Tensor:
    """Before operator version 4, `div` truncated when neither operand was a float."""
    other_is_float = other.dtype in FLOATS if isinstance(other, Tensor) else isinstance(other, float)
    if self.dtype in FLOATS or other_is_float:
        return aten.apply(call, op, self, other)
    return aten.apply(call, f"{op}_mode", self, other, "trunc")


def _old_spacing(op: str, call: CallContext, start: float, end: float, steps: int | None = None, *rest: Any) -> Tensor:
    """In old files, `linspace` and `logspace` may leave out `steps`, which is then 100."""
    return call(op, start, end, 100 if steps is None else steps, *rest)
