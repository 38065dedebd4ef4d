"""Chooses an operator's overload from the types of its arguments, as TorchScript does when it loads a file."""

import functools
from dataclasses import dataclass

from torchless._formats.annotations import Annotation
from torchless._formats.schemas import Argument, Schema, overloads
from torchless._formats.torchscript import types

Types = tuple[Annotation, ...]
Keywords = tuple[tuple[str, Annotation], ...]

_IMPLICIT = {
    (types.TENSOR, types.INT): "aten::IntImplicit",
    (types.TENSOR, types.FLOAT): "aten::FloatImplicit",
    (types.TENSOR, types.NUMBER): "aten::ScalarImplicit",
    (types.NUMBER, types.INT): "aten::Int.Scalar",
    (types.NUMBER, types.FLOAT): "aten::Float.Scalar",
    (types.BOOL, types.NUMBER): "",
    (types.STR, Annotation("Device")): "",
}
"""The operator that makes each conversion, if it takes one."""
REPEAT = "repeat"


@dataclass(frozen=True)
class Step:
    """How one of a schema's arguments gets its value."""

    argument: Argument | None
    """None for one of those that may follow the schema's own."""
    source: int | None
    """Its place among the positional and then the keyword arguments, or None if it has its default."""
    conversion: str = ""


@dataclass(frozen=True)
class Match:
    schema: Schema
    steps: tuple[Step, ...]
    """They end with the last argument that is given."""
    returns: Types


@functools.lru_cache(maxsize=4096)
def resolve(name: str, positional: Types, keywords: Keywords) -> Match | None:
    """The first overload that fits as it is, or else the first that fits with implicit conversions."""
    for converts in (False, True):
        for schema in overloads(name):
            # A dtype is an int to TorchScript, so it never takes `view(x, 3)` for a view as another dtype.
            found = (
                None
                if (name, schema.overload) == ("aten::view", "dtype")
                else _match(schema, positional, keywords, converts)
            )
            if found:
                return found
    return None


def implicit_conversion(given: Annotation, wanted: Annotation) -> str | None:
    return _IMPLICIT.get((given, wanted.items[0] if wanted.name == "Optional" else wanted))


def _match(schema: Schema, positional: Types, keywords: Keywords, converts: bool) -> Match | None:
    given = [*positional, *(kind for _, kind in keywords)]
    named = {name: index for index, (name, _) in enumerate(keywords, len(positional))}
    bindings: types.Bindings = {}
    steps = []
    for index, argument in enumerate(schema.arguments):
        is_positional = index < len(positional) and not argument.is_keyword_only
        source = index if is_positional else named.get(argument.name)
        if source is None:
            conversion = "" if argument.has_default else None
        else:
            conversion = _conversion(given[source], argument, bindings, converts)
        if conversion is None:
            return None
        steps.append(Step(argument, source, conversion))
    if schema.takes_more:
        steps += [Step(None, source) for source in range(len(steps), len(positional))]
    if sum(step.source is not None for step in steps) != len(given):
        return None
    while steps and steps[-1].source is None:
        steps.pop()
    returns = (types.UNKNOWN,) if schema.returns is None else schema.returns
    return Match(schema, tuple(steps), tuple(types.substituted(kind, bindings) for kind in returns))


def _conversion(given: Annotation, argument: Argument, bindings: types.Bindings, converts: bool) -> str | None:
    """What the value needs to fit the argument, or None if it cannot."""
    if types.fits(given, argument.type, bindings):
        return ""
    if argument.length and types.fits(types.list_of(given), argument.type, {}):
        return REPEAT
    return implicit_conversion(given, argument.type) if converts else None
