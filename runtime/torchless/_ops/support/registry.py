"""The table of lowerings. A lowering's parameters are its operator's schema: no file format stores one."""

import functools
import inspect
from collections.abc import Callable, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass
from typing import Any, TypeVar

from torchless._core.dtypes import from_scalar_type
from torchless._core.errors import UnsupportedError
from torchless._ops.support.promotion import Promotion

_Function = TypeVar("_Function", bound=Callable[..., Any])

PLACEMENT = frozenset({"layout", "device", "pin_memory", "memory_format", "non_blocking", "generator"})
"""Arguments that do not affect values. A lowering may write `*_placement` for those at the end of its schema."""


@dataclass(frozen=True)
class Lowering:
    """The function that builds an operator's ONNX nodes, and how a call's arguments are bound to it."""

    function: Callable[..., Any]
    takes_complex: bool = False
    """The function was written for complex tensors too. Any other needs a rule in `_ops/complex` for them."""

    @functools.cached_property
    def parameters(self) -> dict[str, inspect.Parameter]:
        """The parameters by ATen's names. A Python keyword such as `from` has a trailing underscore in the function."""
        parameters = inspect.signature(self.function).parameters.values()
        return {p.name.removesuffix("_"): p for p in parameters if p.kind is not p.VAR_POSITIONAL}

    @functools.cached_property
    def takes_placement(self) -> bool:
        return "_placement" in inspect.signature(self.function).parameters

    def bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        """The function's keyword arguments. Positional ones fill, in order, the parameters not given by name."""
        free = [name for name in self.parameters if name not in kwargs]
        if len(args) > len(free) and not self.takes_placement:
            raise UnsupportedError(
                f"takes {len(self.parameters)} arguments, but the file has {len(args) + len(kwargs)}"
            )
        bound = dict(zip(free, args, strict=False)) | dict(kwargs)
        unknown = bound.keys() - self.parameters.keys() - PLACEMENT
        if unknown:
            raise UnsupportedError(f"the argument {', '.join(sorted(unknown))} is not supported")
        arguments = {}
        for name, value in bound.items():
            if name in self.parameters:
                # On ATen's stack a dtype is its ScalarType number.
                is_scalar_type = name.endswith("dtype") and isinstance(value, int)
                arguments[self.parameters[name].name] = from_scalar_type(value) if is_scalar_type else value
        return arguments


LOWERINGS: dict[str, Lowering] = {}
CUSTOM_LOWERINGS: ContextVar[Mapping[str, Lowering]] = ContextVar("custom_lowerings")
"""Those from the plug-ins of the program that is being compiled."""


def lowering_of(op: str) -> Lowering | None:
    """A plug-in's comes first, so that it goes on working when torchless gains the same operator."""
    return CUSTOM_LOWERINGS.get({}).get(op) or LOWERINGS.get(op)


def lowers(
    *operators: str, promote: Promotion | None = None, takes_complex: bool = False
) -> Callable[[_Function], _Function]:
    """Registers a function for operators such as `aten.add.Tensor`; `aten.relu` is short for `aten.relu.default`.

    In-place variants are derived, and are not registered. The function stays callable from other lowerings, with
    `promote` applied.
    """

    def register(function: Any) -> Any:
        function = promote.wrap(function) if promote else function
        for operator in operators:
            name = operator if operator.count(".") == 2 else f"{operator}.default"
            if name in LOWERINGS:
                raise ValueError(f"{name} already has a lowering")
            LOWERINGS[name] = Lowering(function, takes_complex)
        return function

    return register
