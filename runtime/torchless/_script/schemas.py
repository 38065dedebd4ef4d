"""Converts between the arguments and results in a method's schema and the flat lists of values that callers use."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from torchless._core.errors import InvalidArgumentError, InvalidProgramError
from torchless._core.signature import SCALAR_TAGS, Spec, Value
from torchless._formats.annotations import Annotation, parse
from torchless._formats.bytecode import Function, Parameter, Weight
from torchless._script.scalars import narrowed, require_room, widened
from torchless._script.values import Tensor, Varying

_TAGS: dict[str, str | None] = {
    "Tensor": "Tensor",
    "int": "Int",
    "float": "Double",
    "bool": "Bool",
    "str": "String",
    "NoneType": "None",
    "None": "None",
    "number": None,
    "Scalar": None,
}
_PLACEHOLDERS: dict[str | None, Any] = {"Int": 1, "Double": 1.0, "Bool": True, "String": "", None: 1}


def inputs_of(function: Function) -> tuple[list[Spec], str | None]:
    """Returns the method's flat inputs, and the reason why it cannot be called, if there is one.

    An argument that cannot be written as a tagged value is left at its default.
    """
    specs: list[Spec] = []
    for parameter in function.parameters[1:]:
        kind = parse(parameter.type)
        has_default = parameter.default is not None or kind.name == "Optional"
        parts = _specs(parameter.name, kind)
        if parts is None and not has_default:
            return [], f"its argument {parameter.name} is a {parameter.type}, which cannot be written as a tagged value"
        defaults = iter(_default_leaves(parameter) if parts else ())
        for name, tag, nullable in parts or ():
            value = next(defaults, None if nullable else _PLACEHOLDERS.get(tag))
            value = None if isinstance(value, Tensor) else value
            specs.append(Spec(name, tag, value=value, nullable=nullable, has_default=has_default))
    return specs, None


def _default_leaves(parameter: Parameter) -> list[Any]:
    try:
        return [] if parameter.default is None else leaves(_adopted(parameter.default))
    except InvalidArgumentError as error:
        raise InvalidProgramError(f"the file is damaged: the default of {parameter.name}: {error}") from error


def outputs_of(function: Function) -> list[Spec] | None:
    """Returns the method's flat outputs, or None if their number is only known once it has run."""
    kind = parse(function.returns)
    parts = _specs("", kind)
    if parts is None or _has_optional_tuple(kind):
        return None
    return [Spec(f"output_{index}", tag, nullable=nullable) for index, (_, tag, nullable) in enumerate(parts)]


def _specs(name: str, kind: Annotation, nullable: bool = False) -> list[tuple[str, str | None, bool]] | None:
    """The name, tag and nullability of each leaf of a type, or None if it cannot be written as tagged values."""
    if kind.name == "Optional":
        return _specs(name, kind.items[0], nullable=True)
    if kind.name != "Tuple":
        return [(name, _TAGS[kind.name], nullable)] if kind.name in _TAGS else None
    parts = [_specs(f"{name}_{index}", item, nullable) for index, item in enumerate(kind.items)]
    return None if None in parts else [leaf for part in parts for leaf in part or ()]


def _has_optional_tuple(kind: Annotation) -> bool:
    return (kind.name == "Optional" and kind.items[0].name == "Tuple") or any(map(_has_optional_tuple, kind.items))


def arguments(function: Function, inputs: Sequence[Value]) -> list[Any]:
    """Builds the method's arguments from flat inputs, which have been checked against `inputs_of`."""
    stack = []
    position = 0
    for parameter in function.parameters[1:]:
        kind = parse(parameter.type)
        count = len(_specs("", kind) or ())
        given = inputs[position : position + count]
        position += count
        if 0 < len(given) < count:
            raise InvalidArgumentError(f"{parameter.name} is {count} inputs, but only {len(given)} of them were given")
        stack.append(_assembled(parameter, kind, list(given)) if given else _adopted(parameter.default))
    return stack


def flat_inputs(function: Function, given: Sequence[Any]) -> list[Any]:
    """Flattens one set of bundled arguments. It is the inverse of `arguments`."""
    inputs: list[Any] = []
    for parameter, value in zip(function.parameters[1:], given, strict=False):
        specs = _specs("", parse(parameter.type))
        if specs is not None:
            inputs += [None] * len(specs) if value is None else leaves(value)
        elif value != parameter.default:
            raise InvalidArgumentError(f"its {parameter.name} cannot be written as a tagged value")
    return inputs


def _assembled(parameter: Parameter, kind: Annotation, values: list[Value]) -> Any:
    if kind.name == "Optional":
        return None if all(value is None for value in values) else _assembled(parameter, kind.items[0], values)
    if kind.name == "Tuple":
        rest = iter(values)
        return tuple(_assembled(parameter, item, [next(rest) for _ in _specs("", item) or ()]) for item in kind.items)
    (value,) = values
    if value is None and _TAGS[kind.name] != "None":
        raise InvalidArgumentError(f"the parts of {parameter.name} must all be None, or none of them")
    if isinstance(value, np.ndarray):
        return Tensor.of(value)
    return Varying(value) if isinstance(value, float) else _adopted(value)


def _adopted(value: Any) -> Any:
    """An input or a default, as a value that the bytecode may change."""
    if isinstance(value, list | tuple):
        return type(value)(map(_adopted, value))
    if isinstance(value, dict):
        return {_adopted(key): _adopted(item) for key, item in value.items()}
    if isinstance(value, Weight):
        return Tensor.of(value.data)
    return narrowed(value) if isinstance(value, str) else value


def leaves(value: Any) -> list[Any]:
    """The tensors and scalars in a nested value, in pytree order."""
    found: list[Any] = []
    for leaf in _walk(value):
        found.append(leaf)
        require_room(len(found))
    return found


def _walk(value: Any) -> Iterator[Any]:
    if isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _walk(item)
    elif isinstance(value, Varying):
        yield float(value)
    elif isinstance(value, Tensor) or type(value) in SCALAR_TAGS:
        yield widened(value) if isinstance(value, str) else value
    else:
        raise InvalidArgumentError(f"a {type(value).__name__} cannot be written as a tagged value")
