"""Imports the modules that `--plugin` names, and collects their handlers. No request can reach this."""

import functools
import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias, TypeVar, overload

import torchless

Function: TypeAlias = Callable[[Any], object]
_Function = TypeVar("_Function", bound=Function)

_NAME = re.compile(r"\w[\w.-]{0,127}")


class _Registration(NamedTuple):
    name: str
    function: Function


_registrations: list[_Registration] = []


@overload
def handler(name: str, /) -> Callable[[_Function], _Function]: ...


@overload
def handler(function: _Function, /) -> _Function: ...


def handler(target: Any, /) -> Any:
    """Serves a function at `POST /predictions/{name}`. Write `@handler("name")`, or `@handler` for the function's own.

    The function is given a `Request`, on a thread, and other requests may call it at the same time. It returns bytes,
    text, anything that JSON can hold (numpy arrays too), or a Starlette `Response`. `torchless.InvalidArgumentError`
    becomes a 400 with its message, and an exception of any other library a 500 whose traceback is logged.
    """
    if isinstance(target, str):
        return functools.partial(_register, target)
    return _register(target.__name__, target)


def handlers_of(plugins: Sequence[str]) -> dict[str, Function]:
    """By name. Raises LoadError if a plug-in cannot be imported or defines nothing, or if two handlers share a name."""
    handlers: dict[str, Function] = {}
    for plugin in plugins:
        for name, function in _registered_by(plugin):
            if handlers.setdefault(name, function) is not function:
                raise _refusal(plugin, f"two handlers have the name {name!r}")
    return handlers


def _register(name: str, function: _Function) -> _Function:
    if not _NAME.fullmatch(name):
        raise ValueError(f"a handler's name is up to 128 letters, digits, dots, hyphens and underscores, not {name!r}")
    if inspect.iscoroutinefunction(function) or inspect.isgeneratorfunction(function):
        raise TypeError(f"the handler {name!r} must be a plain function that returns its answer; it runs on a thread")
    try:
        inspect.signature(function).bind("request")
    except TypeError as error:
        raise TypeError(f"the handler {name!r} must take one argument, the request") from error
    _registrations.append(_Registration(name, function))
    return function


@functools.cache
def _registered_by(plugin: str) -> list[_Registration]:
    earlier = list(_registrations)
    imported = torchless.import_plugin(plugin)
    module = imported.module
    # Another plug-in, or the host of `create_app`, may have imported the module before.
    found = [item for item in earlier if item.function.__module__ == module.__name__] + _registrations[len(earlier) :]
    if not (found or imported.operators):
        raise _refusal(
            plugin, f"{module!r} has no function marked with torchless_service.handler or torchless.operator"
        )
    return found


def _refusal(plugin: str, reason: str) -> torchless.LoadError:
    return torchless.LoadError(f"--plugin {plugin}: {reason}", "InvalidArgument")
