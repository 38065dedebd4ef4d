"""Makes lowerings of the custom operators in plug-ins, for the length of one job."""

import functools
import inspect
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchless._compiler.lowering.lowerer import as_list
from torchless._compiler.lowering.misuse import call_lowering
from torchless._core import plugins
from torchless._core.dtypes import DType
from torchless._core.errors import InternalError, UnsupportedError
from torchless._formats.annotations import Annotation
from torchless._formats.schemas import overloads
from torchless._formats.torchscript import types
from torchless._formats.torchscript.overloads import REPEAT, resolve
from torchless._graph.aliasing import functional_form
from torchless._ops.support.numbers import Number
from torchless._ops.support.registry import CUSTOM_LOWERINGS, LOWERINGS, Lowering, lowering_of
from torchless._trace import Complex, Size, SymInt, Tensor, as_tensor


@contextmanager
def custom_operators(references: Sequence[plugins.Reference]) -> Iterator[None]:
    functions = {name: function for each in references for name, function in plugins.operators_of(each).items()}
    lowerings = {name: Lowering(_lowering(function), takes_complex=True) for name, function in functions.items()}
    tokens = CUSTOM_LOWERINGS.set(lowerings), plugins.call_operator.set(_call)
    try:
        yield
    finally:
        CUSTOM_LOWERINGS.reset(tokens[0])
        plugins.call_operator.reset(tokens[1])


def _method(name: str, is_reflected: bool = False) -> Callable[..., Any]:
    if is_reflected:
        return lambda self, other: _call(f"aten.{name}.Tensor", other, self)
    return lambda self, *others: _call(f"aten.{name}", self, *others)


@dataclass(frozen=True, eq=False)
class CustomTensor:
    """A tensor as a plug-in sees it. Any ATen operator is a method, and dtypes are promoted as in PyTorch."""

    _traced: Number

    __array_ufunc__ = None  # so that numpy leaves `array * tensor` to us

    @property
    def shape(self) -> tuple[Size, ...]:
        return self._traced.shape

    @property
    def ndim(self) -> int:
        return self._traced.ndim

    @property
    def dtype(self) -> DType:
        return self._traced.dtype

    def __getattr__(self, name: str) -> Callable[..., Any]:
        if name.startswith("__"):
            raise AttributeError(name)
        return functools.partial(_call, f"aten.{name}", self)

    def __bool__(self) -> bool:
        raise TypeError("a tensor has no value while a program is being compiled; use `ops.aten.where`")

    __add__ = __radd__ = _method("add")
    __mul__ = __rmul__ = _method("mul")
    __sub__ = _method("sub")
    __rsub__ = _method("sub", is_reflected=True)
    __truediv__ = _method("div")
    __rtruediv__ = _method("div", is_reflected=True)
    __pow__ = _method("pow")
    __matmul__ = _method("matmul")
    __neg__ = _method("neg")
    __invert__ = _method("bitwise_not")
    __and__ = _method("bitwise_and")
    __or__ = _method("bitwise_or")
    __eq__ = _method("eq")
    __ne__ = _method("ne")
    __lt__ = _method("lt")
    __le__ = _method("le")
    __gt__ = _method("gt")
    __ge__ = _method("ge")


def _lowering(function: plugins.Function) -> plugins.Function:
    @functools.wraps(function)
    def lower(**arguments: Any) -> Any:
        try:
            results = _traced(function(**{name: _wrapped(value) for name, value in arguments.items()}))
        except (InternalError, MemoryError):
            raise
        except Exception as error:
            raise UnsupportedError(f"its plug-in raised {_described(error, function)}") from error
        if not as_list(results):
            raise UnsupportedError(
                "its plug-in returns nothing; an operator that writes to its inputs is not supported"
            )
        return results

    return lower


def _described(error: Exception, function: plugins.Function) -> str:
    file = inspect.getfile(function)
    lines = [frame.lineno for frame in traceback.extract_tb(error.__traceback__) if frame.filename == file]
    return f"{type(error).__name__}: {error}" + (f", at line {lines[-1]} of {file}" if lines else "")


def _call(name: str, *args: Any, **kwargs: Any) -> Any:
    given = _traced(args)
    named = {key: _traced(value) for key, value in kwargs.items()}
    op = name if name.count(".") == 2 else _overload(name, given, named)
    if functional_form(op):
        raise UnsupportedError(f"{op} works in place; use the form that returns its result")
    lowering = LOWERINGS.get(op) or lowering_of(op)
    if lowering is None:
        raise UnsupportedError(f"there is no operator {op}")
    return _wrapped(call_lowering(op, lowering, given, named))


def _overload(name: str, args: list[Any], kwargs: dict[str, Any]) -> str:
    """The overload that PyTorch would choose. A number that stands for a list of them is replaced with that list."""
    qualified = name.replace(".", "::")
    if not overloads(qualified):
        return f"{name}.default"
    found = resolve(qualified, tuple(map(_type, args)), tuple((key, _type(value)) for key, value in kwargs.items()))
    if found is None:
        raise UnsupportedError(f"no overload of {name} takes these arguments; sizes go in one list, as in [2, 3]")
    for step in found.steps:
        if step.conversion == REPEAT and step.argument and step.source is not None:
            place: Any = (args, step.source) if step.source < len(args) else (kwargs, step.argument.name)
            place[0][place[1]] = [place[0][place[1]]] * (step.argument.length or 1)
    return f"{name}.{found.schema.overload or 'default'}"


def _type(value: Any) -> Annotation:
    if isinstance(value, list):
        return types.list_of(types.common_type(map(_type, value)))
    if isinstance(value, Tensor | Complex):
        return types.TENSOR
    return types.INT if isinstance(value, SymInt | np.dtype) else types.type_of(value)


def _wrapped(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_wrapped(item) for item in value]
    return CustomTensor(value) if isinstance(value, Tensor | Complex) else value


def _traced(value: Any) -> Any:
    if isinstance(value, list | tuple):
        return [_traced(item) for item in value]
    if isinstance(value, np.ndarray):
        return Complex.constant(value) if value.dtype.kind == "c" else as_tensor(value, value.dtype)
    if isinstance(value, type):
        return np.dtype(value)
    return value._traced if isinstance(value, CustomTensor) else value
