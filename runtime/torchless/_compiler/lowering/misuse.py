"""Tells a call that PyTorch would have refused from a bug in its lowering.

Lowerings take it for granted that their arguments are as ATen requires. A damaged file's may not be, and nor may the
tensors that a caller gives to a `.ptl`. The arguments are only looked at once a lowering has failed, so a rule that is
too strict can misplace the blame, but can never refuse a program that runs.
"""

import inspect
import typing
from collections.abc import Iterator, Mapping, Sequence
from types import UnionType
from typing import Any

from torchless._compiler.lowering.preconditions import violations
from torchless._core.dtypes import INT64
from torchless._core.errors import Error, InvalidProgramError, UnsupportedError, internal_error
from torchless._ops.complex.rules import function_for, real_part
from torchless._ops.support.registry import Lowering
from torchless._trace import Complex, SymInt, Tensor, as_tensor


def call_lowering(op: str, lowering: Lowering, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
    """If the lowering fails, raises InvalidProgramError when its arguments are wrong, and InternalError otherwise.

    An empty tensor is the exception. Some lowerings have no answer for one, and that is an UnsupportedError.
    """
    arguments = lowering.bind(args, kwargs)
    function = function_for(op, lowering, arguments)
    try:
        return function(**arguments)
    except (Error, MemoryError):
        raise
    except Exception as error:
        if function is not lowering.function:  # a rule for complex numbers takes what the lowering would
            arguments = {name: real_part(value) for name, value in arguments.items()}
        problem = misuse(op, lowering, arguments)
        if problem is not None:
            raise InvalidProgramError(problem) from error
        if any(isinstance(value, Tensor | Complex) and 0 in value.shape for value in arguments.values()):
            raise UnsupportedError("it cannot take an empty tensor") from error
        raise internal_error(f"lowering {op}", error) from error


def misuse(op: str, lowering: Lowering, arguments: Mapping[str, Any]) -> str | None:
    """What is wrong with the arguments, if anything."""
    if hasattr(lowering.function, "__wrapped__") or op.endswith(".Scalar"):  # type promotion makes tensors of scalars
        tensors = {each.name for each in lowering.parameters.values() if each.annotation is Tensor}
        scalars = {name for name in tensors if isinstance(arguments.get(name), int | float | SymInt)}
        arguments = {name: as_tensor(0, INT64) if name in scalars else value for name, value in arguments.items()}
    problem = next(_wrong_types(lowering, arguments), None)
    if problem:
        return problem
    complete = {name: arguments.get(each.name, each.default) for name, each in lowering.parameters.items()}
    return next(violations(op, complete), None)


def _wrong_types(lowering: Lowering, arguments: Mapping[str, Any]) -> Iterator[str]:
    for name, parameter in lowering.parameters.items():
        if parameter.name not in arguments:
            if parameter.default is parameter.empty and parameter.kind is not parameter.VAR_KEYWORD:
                yield f"the argument {name} is missing"
        elif not _is_instance(arguments[parameter.name], parameter.annotation):
            yield f"the argument {name} cannot be {_described(arguments[parameter.name])}"


def _is_instance(value: Any, kind: Any) -> bool:
    if isinstance(kind, typing.TypeVar):
        return any(_is_instance(value, member) for member in kind.__constraints__)
    origin = typing.get_origin(kind) or kind
    if origin in (UnionType, typing.Union):
        return any(_is_instance(value, member) for member in typing.get_args(kind))
    if origin in (Sequence, list):
        (item_kind,) = typing.get_args(kind)
        return isinstance(value, list | tuple) and all(_is_instance(item, item_kind) for item in value)
    if origin in (float, bool) and isinstance(value, int):
        return True
    if origin in (Any, inspect.Parameter.empty) or not isinstance(origin, type):
        return True
    return isinstance(value, origin)


def _described(value: Any) -> str:
    if isinstance(value, Tensor | Complex):
        return f"{value.dtype}{list(value.shape)}"
    if isinstance(value, list | tuple):
        return f"[{', '.join(map(_described, value[:8]))}{', ...' if len(value) > 8 else ''}]"
    return "a size that varies" if isinstance(value, SymInt) else repr(value)[:80]
