"""TorchScript's static types, as far as choosing among overloads needs them."""

import functools
from collections.abc import Iterable

from torchless._formats.annotations import Annotation
from torchless._formats.bytecode import Object, QuantizedWeight, Weight

TENSOR = Annotation("Tensor")
INT = Annotation("int")
FLOAT = Annotation("float")
COMPLEX = Annotation("complex")
BOOL = Annotation("bool")
STR = Annotation("str")
NUMBER = Annotation("number")
NONE = Annotation("NoneType")
ANY = Annotation("Any")
UNKNOWN = Annotation("unknown")
"""What an unsupported operator gives. No call gets past one, so this fits wherever it is used."""
ENUM = "AnyEnumType"
"""The name of every enum's type. Its items are the enum's class, and the type of its values."""

_VARIABLES = frozenset({"t", "tVal", "t1", "t2", "T"})
_FAMILIES = {"tuple": "Tuple", "list": "List", ENUM: ENUM}

Bindings = dict[str, Annotation]
"""What each of a schema's type variables stands for."""


def list_of(item: Annotation) -> Annotation:
    return Annotation("List", (item,))


def tuple_of(items: Iterable[Annotation]) -> Annotation:
    return Annotation("Tuple", tuple(items))


def members(kind: Annotation) -> tuple[Annotation, ...]:
    """The types of which a value of this type has one."""
    if kind.name == "Optional":
        return *members(kind.items[0]), NONE
    return kind.items if kind.name == "Union" else (kind,)


def fits(given: Annotation, wanted: Annotation, bindings: Bindings) -> bool:
    """Whether `given` is a subtype of `wanted`. A type variable is bound to the first type that it meets."""
    if given in (wanted, UNKNOWN) or wanted == ANY:
        return True
    if wanted.name in _VARIABLES:
        bindings[wanted.name] = unified(bindings.get(wanted.name, given), given)
        return True
    if wanted.name in ("Optional", "Union") or given.name in ("Optional", "Union"):
        choices = sorted(members(wanted), key=lambda choice: choice != NONE)
        return all(any(fits(member, choice, bindings) for choice in choices) for member in members(given))
    if wanted == NUMBER:
        return given in (INT, FLOAT, COMPLEX)
    if wanted.name in _FAMILIES and not wanted.items:
        return given.name == _FAMILIES[wanted.name]
    if wanted.name == "AnyClassType":
        return given.name.startswith("__torch__.")
    if given.name != wanted.name or len(given.items) != len(wanted.items):
        return False
    pairs = zip(given.items, wanted.items, strict=True)
    # A list or a dict can be written to, so its items must have the very type that is wanted.
    is_exact = given.name != "Tuple"
    return all(fits(*pair, bindings) and (not is_exact or _is_alike(*pair)) for pair in pairs)


def _is_alike(given: Annotation, wanted: Annotation) -> bool:
    return given.name == wanted.name or wanted.name in _VARIABLES or given == UNKNOWN


def substituted(kind: Annotation, bindings: Bindings) -> Annotation:
    if kind.name in _VARIABLES:
        return bindings.get(kind.name, UNKNOWN)
    return Annotation(kind.name, tuple(substituted(item, bindings) for item in kind.items))


def unified(first: Annotation, second: Annotation) -> Annotation:
    """The type of a value that has either type."""
    if first == UNKNOWN or fits(first, second, {}):
        return second
    if fits(second, first, {}):
        return first
    if first.name == second.name == "Tuple" and len(first.items) == len(second.items):
        return tuple_of(map(unified, first.items, second.items))
    kinds = tuple(kind for kind in dict.fromkeys((*members(first), *members(second))) if kind != NONE)
    is_optional = NONE in (*members(first), *members(second))
    if is_optional and len(kinds) == 2 and kinds[0].name == kinds[1].name == "Tuple":
        kinds = (unified(*kinds),)
    kind = kinds[0] if len(kinds) == 1 else Annotation("Union", kinds)
    return Annotation("Optional", (kind,)) if is_optional else kind


def type_of(value: object) -> Annotation:
    """The type of one of the file's constants."""
    if isinstance(value, Weight | QuantizedWeight):
        return TENSOR
    if isinstance(value, Object):
        return Annotation(value.type)
    if isinstance(value, tuple):
        return tuple_of(map(type_of, value))
    if isinstance(value, list):
        return list_of(common_type(map(type_of, value)))
    if isinstance(value, dict):
        return Annotation("Dict", (common_type(map(type_of, value)), common_type(map(type_of, value.values()))))
    return Annotation(type(value).__name__)


def common_type(kinds: Iterable[Annotation]) -> Annotation:
    return functools.reduce(unified, kinds, UNKNOWN)
