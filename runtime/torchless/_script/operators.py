"""Finds what carries out each operator of the bytecode, and how many arguments it takes from the stack."""

import re
from collections.abc import Callable, Collection
from dataclasses import dataclass
from functools import partial
from typing import Any

from torchless._core.dtypes import FLOATS
from torchless._formats.bytecode import Bytecode, Operator
from torchless._formats.schemas import Schema, schema_of
from torchless._script import aten, packed, quantized, scalars, sequences, tensors  # noqa: F401  (they register)
from torchless._script.call import CallContext
from torchless._script.registry import IMPLEMENTATIONS
from torchless._script.values import Several, Tensor, Varying

# Overloads with these names may work on numbers, strings, lists or dicts, which `scalars` does in plain Python.
_SCALAR_OVERLOAD = re.compile(
    r"(?!.*_out)(|t|Scalar|Tensor|Dict|default|self|left|right|int|float|bool|str|list|any|device|enum)(_\w*)?"
)
_UNLIKE_THE_SCHEMA = {"prim::tolist": 3}


@dataclass(frozen=True, slots=True)
class Linked:
    """An operator's implementation, and how many arguments it takes from the stack."""

    name: str
    arity: int
    function: Callable[..., Any]
    """Takes the CallContext, and then the arguments."""


def lowered_name(operator: Operator) -> str:
    return f"{operator.name.replace('::', '.')}.{operator.overload or 'default'}"


def link(operator: Operator, bytecode: Bytecode, lowered: Collection[str]) -> Linked | None:
    """Finds the operator's implementation, if it has one. `lowered` has the operators that have a lowering."""
    if not operator.is_resolved:
        return None
    full_name = str(operator)
    op = lowered_name(operator)
    schema = schema_of(operator.name, operator.overload)
    # Bytecode 4 and 5 do not say how many arguments they give, which is all that the schema has.
    arity = _UNLIKE_THE_SCHEMA.get(full_name, len(schema.arguments) if schema else 0)
    is_scalar = operator.name.startswith(("aten::", "prim::")) and _SCALAR_OVERLOAD.fullmatch(operator.overload)
    function: Callable[..., Any]
    old_version = _old_version(op, bytecode)
    scalar_function = scalars.function_of(full_name) if is_scalar else None
    if old_version is not None:
        function, arity = old_version
    elif full_name in IMPLEMENTATIONS:
        function = IMPLEMENTATIONS[full_name]
    elif op in lowered:
        function = _on_tensors(op, schema) if schema or bytecode.is_mobile else partial(_custom, op)
    elif scalar_function is not None and not is_on_tensors(schema):
        function = partial(_on_scalars, scalar_function, operator.name.partition("::")[2] in scalars.MUTATING)
    else:
        return None
    return Linked(full_name, arity if operator.given is None else operator.given, function)


def as_returned(results: list[Any], schema: Schema | None) -> Any:
    """A lowering's tensors as the schema returns them. A list comes last, and has all that are left."""
    if schema and schema.returns:
        count = len(schema.returns)
        results = (
            [*results[: count - 1], results[count - 1 :]] if schema.returns[-1].name == "List" else results[:count]
        )
    return results[0] if len(results) == 1 else Several(results)


def is_on_tensors(schema: Schema | None) -> bool:
    """Whether the operator computes a tensor from a tensor, so that no function of Python's values can stand for it."""
    if schema is None or not schema.returns or not schema.arguments:
        return False
    return schema.arguments[0].type.name == schema.returns[0].name == "Tensor"


def _on_tensors(op: str, schema: Schema | None = None) -> Callable[..., Any]:
    handler = aten.handler_of(op)
    return lambda call, *args: as_returned(handler(call, op, args), schema)


def _custom(op: str, call: CallContext, *args: Any) -> Any:
    """TorchScript's source takes the results of a custom operator as one value."""
    results = call.compute(op, args)
    return results[0] if len(results) == 1 else tuple(results)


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


def has_changed(op: str, bytecode: Bytecode) -> bool:
    """Whether the operator meant something else when the file was written. `gelu` has only gained an argument."""
    return _old_version(op, bytecode) is not None and op != "aten.gelu.default"


def _old_version(op: str, bytecode: Bytecode) -> tuple[Callable[..., Any], int] | None:
    """The function and arity that an operator had at this operator version, or None if they are still the same."""
    version = bytecode.operator_version
    if version < 5 and op == "aten.full.default" and not bytecode.is_mobile:
        return _old_full, 6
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


def _old_full(call: CallContext, size: list[int], fill_value: float, *rest: Any) -> Tensor:
    """Before operator version 5, `full` gave floats unless it was told a dtype. The lite interpreter ignores that."""
    has_dtype = rest and rest[0] is not None
    return call("aten.full.default", size, fill_value if has_dtype else float(fill_value), *rest)


def _old_spacing(op: str, call: CallContext, start: float, end: float, steps: int | None = None, *rest: Any) -> Tensor:
    """In old files, `linspace` and `logspace` may leave out `steps`, which is then 100."""
    return call(op, start, end, 100 if steps is None else steps, *rest)
