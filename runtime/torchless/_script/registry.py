"""The operators that the interpreter carries out itself, or spells in terms of those that have lowerings."""

from collections.abc import Callable
from typing import Any, TypeVar

_Function = TypeVar("_Function", bound=Callable[..., Any])

IMPLEMENTATIONS: dict[str, Callable[..., Any]] = {}
"""Functions by operator name. Each takes the CallContext, and then every argument of the operator's schema."""


def implements(*operators: str) -> Callable[[_Function], _Function]:
    def register(function: _Function) -> _Function:
        repeated = IMPLEMENTATIONS.keys() & operators
        if repeated:
            raise ValueError(f"{min(repeated)} is already implemented")
        IMPLEMENTATIONS.update(dict.fromkeys(operators, function))
        return function

    return register
