"""PyTorch's operator schemas, which no file stores. They say which overload a call means, and its types."""

import ast
import functools
import re
from dataclasses import dataclass
from importlib import resources
from typing import Any

from torchless._formats.annotations import Annotation, parse

NAMESPACES = ("aten::", "prim::", "quantized::", "prepacked::")
"""Those whose schemas are known."""


@dataclass(frozen=True)
class Argument:
    name: str
    type: Annotation
    is_keyword_only: bool
    has_default: bool
    default: Any
    length: int | None
    """For a list that one number may stand for, how many times the number is repeated."""


@dataclass(frozen=True)
class Schema:
    name: str
    overload: str
    arguments: tuple[Argument, ...]
    takes_more: bool
    """Any number of other arguments may follow."""
    returns: tuple[Annotation, ...] | None
    """None if they depend on the arguments."""


@functools.lru_cache(maxsize=4096)
def overloads(name: str) -> tuple[Schema, ...]:
    """The schemas of an operator such as `aten::add`, in the order in which TorchScript tries them."""
    return tuple(_schema(name, line) for line in _table().get(name, ()))


def schema_of(name: str, overload: str) -> Schema | None:
    return next((schema for schema in overloads(name) if schema.overload == overload), None)


@functools.cache
def _table() -> dict[str, list[str]]:
    table: dict[str, list[str]] = {}
    for line in resources.files(__package__).joinpath("schemas.txt").read_text().splitlines()[1:]:
        name, _, rest = line.partition(" ")
        table.setdefault(name, []).append(rest)
    return table


def _schema(name: str, line: str) -> Schema:
    """A line has the overload's name, and then a signature in Python's syntax."""
    overload, _, signature = line.partition(" ")
    (function,) = ast.parse(f"def _{signature}: pass").body
    assert isinstance(function, ast.FunctionDef)
    given = function.args
    defaults = [*[None] * (len(given.args) - len(given.defaults)), *given.defaults]
    arguments = [_argument(*pair, is_keyword_only=False) for pair in zip(given.args, defaults, strict=True)]
    arguments += [
        _argument(*pair, is_keyword_only=True) for pair in zip(given.kwonlyargs, given.kw_defaults, strict=True)
    ]
    returns = None
    if isinstance(function.returns, ast.List):
        returns = tuple(_type(item)[0] for item in function.returns.elts)
    return Schema(name, overload.strip("-"), tuple(arguments), given.vararg is not None, returns)


def _argument(parameter: ast.arg, default: ast.expr | None, is_keyword_only: bool) -> Argument:
    assert parameter.annotation is not None
    kind, length = _type(parameter.annotation)
    value = None if default is None else ast.literal_eval(default)
    return Argument(parameter.arg, kind, is_keyword_only, default is not None, value, length)


def _type(node: ast.expr) -> tuple[Annotation, int | None]:
    text = ast.unparse(node)
    sized = re.search(r"Sized\[(\w+), (\d+)\]", text)
    if sized is None:
        return parse(text), None
    return parse(text.replace(sized[0], f"List[{sized[1]}]")), int(sized[2])
