"""TorchScript's types, as a file spells them: `Optional[Tuple[Tensor, int]]`."""

from __future__ import annotations

import functools
import re
from dataclasses import dataclass

from torchless._core.errors import InvalidProgramError
from torchless._formats.source import require

_MAX_DEPTH = 32


@dataclass(frozen=True)
class Annotation:
    name: str
    items: tuple[Annotation, ...] = ()


@functools.lru_cache(maxsize=1024)
def parse(text: str) -> Annotation:
    """Parses a type. A named tuple, `Name[NamedTuple, [[field, type], ...]]`, comes out as a plain tuple."""
    levels: list[list[Annotation]] = [[]]
    names = []
    damaged = f"{text[:80]!r} is not a type"
    for name, bracket in re.findall(r"([\w.]*)\s*([\[\],]|$)", text):
        if bracket == "[":
            names.append(name)
            levels.append([])
            if len(names) > _MAX_DEPTH:
                raise InvalidProgramError(f"a type is nested more than {_MAX_DEPTH} deep")
            continue
        if name:
            require(name != "Optional", damaged)
            levels[-1].append(Annotation(name))
        if bracket == "]":
            require(names, damaged)
            items = tuple(levels.pop())
            require(items or names[-1] != "Optional", damaged)
            if items and items[0].name == "NamedTuple":
                require(len(items) == 2 and all(len(field.items) == 2 for field in items[1].items), damaged)
                names[-1] = "Tuple"
                items = tuple(field.items[1] for field in items[1].items)
            levels[-1].append(Annotation(names.pop(), items))
    require(len(levels) == 1 and len(levels[0]) == 1, damaged)
    return levels[0][0]
