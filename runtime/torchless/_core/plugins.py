"""Python that whoever runs torchless has named, and the custom operators in it. No program can name any."""

import functools
import hashlib
import importlib
import importlib.util
import inspect
import re
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any, TypeAlias, TypeVar

import msgspec

from torchless._core.errors import InvalidStateError, LoadError

Function: TypeAlias = Callable[..., Any]
_Function = TypeVar("_Function", bound=Function)

_NAME = re.compile(r"(\w+)(?:::|\.)(\w+)(?:\.(\w+))?")

_registered: list[tuple[str, Function]] = []
call_operator: ContextVar[Function] = ContextVar("call_operator")
"""What `ops` calls, with an operator's name and arguments. The compiler sets it."""


def operator(name: str, /) -> Callable[[_Function], _Function]:
    """Makes a function of a plug-in stand for the operator `namespace::name`, or `namespace::name.overload`.

    Its parameters have the names and defaults of the operator's schema. It is called while a program is compiled, with
    tensors that have no values yet, and builds its results from their methods and from `torchless.ops`.
    """
    parts = _NAME.fullmatch(name) if isinstance(name, str) else None
    if parts is None:
        raise ValueError(f"an operator's name is like 'acme::blend', and not {name!r}")

    def register(function: _Function) -> _Function:
        _registered.append((".".join(parts.groups("default")), function))
        return function

    return register


@dataclass(frozen=True)
class Operators:
    """PyTorch's operators, as `torch.ops` has them: `ops.aten.cat([a, b], 1)`, or `ops.aten.add.Tensor(a, b)`."""

    _path: tuple[str, ...] = ()

    def __getattr__(self, name: str) -> "Operators":
        if name.startswith("__"):
            raise AttributeError(name)
        return Operators((*self._path, name))

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        call = call_operator.get(None)
        if call is None:
            raise InvalidStateError("torchless.ops works only in a custom operator, while a program is being compiled")
        return call(".".join(self._path), *args, **kwargs)


ops = Operators()


class Reference(msgspec.Struct, frozen=True):
    """How another process finds a plug-in, and knows that it is the same."""

    name: str
    folder: str
    digest: str


@dataclass(frozen=True)
class Plugin:
    module: ModuleType
    operators: Mapping[str, Function]
    """By names such as `acme.blend.default`."""
    _reference: Reference


def import_plugin(name: str, /) -> Plugin:
    """Imports a module by its name, or a `.py` file by its path, once. Raises LoadError if that fails."""
    return _imported(str(Path(name).absolute()) if name.endswith(".py") else name)


def operators_of(reference: Reference) -> Mapping[str, Function]:
    with _on_path(Path(reference.folder)):
        plugin = _imported(reference.name)
    if plugin._reference.digest != reference.digest:
        raise refused(reference.name, "it has changed since this process imported it; restart the process")
    return plugin.operators


def refused(name: str, reason: str) -> LoadError:
    return LoadError(f"--plugin {name}: {reason}", "InvalidArgument")


@functools.cache
def _imported(name: str) -> Plugin:
    try:
        module = _import_file(Path(name)) if name.endswith(".py") else _import_by_name(name)
    except (Exception, SystemExit) as error:
        raise refused(name, _describe(error)) from error
    own = {Path(place) for place in getattr(module, "__path__", [module.__file__ or name])}
    operators = {
        op: function for op, function in _registered if own & {_file_of(function), *_file_of(function).parents}
    }
    digest = hashlib.sha256(b"".join(file.read_bytes() for file in sorted(set(map(_file_of, operators.values())))))
    return Plugin(module, operators, Reference(name, str(_folder_of(name, module)), digest.hexdigest()))


def _file_of(function: Function) -> Path:
    return Path(inspect.getfile(inspect.unwrap(function)))


def _folder_of(name: str, module: ModuleType) -> Path:
    """The folder from which it was imported."""
    top = module if name.endswith(".py") else sys.modules[name.partition(".")[0]]
    return Path(next(iter(getattr(top, "__path__", ())), top.__file__ or ".")).absolute().parent


def _import_by_name(name: str) -> ModuleType:
    with _on_path(Path.cwd()):
        return importlib.import_module(name)


def _import_file(path: Path) -> ModuleType:
    name = f"torchless_plugin_{path.stem}"  # a file called wave.py must not take the place of the standard module
    spec: Any = importlib.util.spec_from_file_location(name, path)
    module = importlib.util.module_from_spec(spec)
    sys.modules[name] = module
    with _on_path(path.parent):
        spec.loader.exec_module(module)
    return module


@contextmanager
def _on_path(folder: Path) -> Iterator[None]:
    """Last and only for a moment, so that no file which lies among models is ever imported by the server itself."""
    sys.path.append(str(folder))
    try:
        yield
    finally:
        del sys.path[max(index for index, entry in enumerate(sys.path) if entry == str(folder))]


def _describe(error: BaseException) -> str:
    """With the line of the plug-in's own code that failed."""
    frames = [frame for frame in traceback.extract_tb(error.__traceback__) if frame.name == "<module>"]
    place = f" ({frames[-1].filename}, line {frames[-1].lineno})" if frames else ""
    return f"{type(error).__name__}: {error}{place}"
