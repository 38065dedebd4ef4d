"""TorchScript's operators on numbers, strings, lists and dicts. One function serves all of an operator's overloads.

A string is bytes to TorchScript, so here it has one character for each byte of its UTF-8.
"""

import math
import operator
import re
from collections.abc import Callable
from typing import Any

import numpy as np

from torchless._script.values import Several, Tensor

MAX_ITEMS = 2**24


def require_room(items: int) -> None:
    if items > MAX_ITEMS:
        raise ValueError(f"a list or string would have more than {MAX_ITEMS:,} items")


def narrowed(text: str) -> str:
    """Turns Python's text into a TorchScript string, with one character for each byte of its UTF-8."""
    return text if text.isascii() else text.encode(errors="surrogatepass").decode("latin-1")


def widened(text: str) -> str:
    """The inverse of `narrowed`."""
    return text if text.isascii() else text.encode("latin-1", errors="replace").decode(errors="replace")


def _on_bytes(name: str) -> Callable[[str], Any]:
    """Wraps a method of `bytes`, since to TorchScript only ASCII has letters, digits and spaces."""

    def method(self: str) -> Any:
        result = getattr(self.encode("latin-1"), name)()
        return result.decode("latin-1") if isinstance(result, bytes) else result

    return method


def _split(self: str, separator: str | None = None, max: int = -1) -> list[str]:
    pieces = self.encode("latin-1").split(None if separator is None else separator.encode("latin-1"), max)
    return [piece.decode("latin-1") for piece in pieces]


def _search(method: Callable[..., Any]) -> Callable[..., Any]:
    """Wraps a method such as `str.find`. To TorchScript, an `end` of -1 means the end of the string."""
    return lambda self, part, start=0, end=-1: method(self, part, start, end if end >= 0 else len(self) + end + 1)


def text_of(value: Any) -> str:
    """Formats a value as PyTorch's C++ prints it."""
    if isinstance(value, float):
        is_whole = value.is_integer() and abs(value) < 1e10
        return f"{value:.0f}." if is_whole else f"{value:.17g}"
    if isinstance(value, list):
        return f"[{_join(', ', [text_of(item) for item in value])}]"
    if isinstance(value, tuple):
        items = _join(", ", [text_of(item) for item in value])
        return f"({items},)" if len(value) == 1 else f"({items})"
    if isinstance(value, dict):
        pairs = [f"{text_of(key)}: {text_of(item)}" for key, item in value.items()]
        return "{" + _join(", ", pairs) + "}"
    if value is None or isinstance(value, int | str):
        return str(value)
    raise TypeError(f"a {type(value).__name__} cannot be turned into text")


def _format(self: str, *values: Any) -> str:
    first, *pieces = self.split("{}")
    if len(values) < len(pieces):
        raise ValueError(f"too few arguments for {self!r}")
    return _join("", [first, *(text_of(value) + piece for value, piece in zip(values, pieces, strict=False))])


def _join(self: str, values: list[str]) -> str:
    require_room(sum(map(len, values)) + len(self) * len(values))
    return self.join(values)


def _replace(self: str, old: str, new: str, max: int = -1) -> str:
    require_room(self.count(old) * len(new))
    return self.replace(old, new, max)


def _multiply(a: Any, b: Any) -> Any:
    if isinstance(a, list | str) or isinstance(b, list | str):
        require_room(len(a) * b if isinstance(b, int) else len(b) * a)
    return a * b


def _in_c(function: Callable[..., Any]) -> Callable[..., float]:
    """Wraps a numpy function of two floats to give an infinity or NaN, as C does, where Python would raise."""

    def compute(a: float, b: float) -> float:
        with np.errstate(all="ignore"):
            return float(function(float(a), float(b)))

    return compute


def _unary(function: Callable[..., Any]) -> Callable[[float], float]:
    return lambda a: _in_c(lambda x, _: function(x))(a, 0.0)


def _extreme(choose: Callable[..., Any]) -> Callable[..., Any]:
    def extreme(a: Any, b: Any = None) -> Any:
        found = choose(a) if b is None else choose(a, b)
        return float(found) if isinstance(a, float) or isinstance(b, float) else found

    return extreme


def _power(a: Any, b: Any) -> float:
    if a == 0 and b < 0 and isinstance(a, int) and isinstance(b, int):
        raise ZeroDivisionError("0 cannot be raised to a negative power")
    return _in_c(np.power)(a, b)


def _floor_divide(a: Any, b: Any) -> Any:
    return a // b if isinstance(a, int) and isinstance(b, int) else float(np.floor(_in_c(np.divide)(a, b)))


def _is(a: Any, b: Any) -> bool:
    return a is b or (isinstance(a, Tensor) and isinstance(b, Tensor) and (a.memory, a.recipe) == (b.memory, b.recipe))


def _raise(message: str, kind: str | None = None) -> None:
    raise ValueError(f"{kind.rpartition('.')[2]}: {message}" if kind else message)


def _set_item(self: Any, key: Any, value: Any) -> Any:
    self[key] = value
    return self if isinstance(self, list) else Several()


def _pop(self: Any, key: Any = -1, *default: Any) -> Any:
    return self.pop(key, *default)


_WHITESPACE = " \n\t\f\v"
_MATH = "sqrt exp expm1 log1p log10 sin cos tan sinh cosh tanh fabs degrees radians"
_TEXT = "lower upper capitalize title swapcase isalnum isalpha isdigit islower isspace istitle isupper"

PURE: dict[str, Callable[..., Any]] = {
    **{name: getattr(operator, name) for name in "add sub neg eq ne lt le gt ge".split()},
    **{name: _unary(getattr(np, name)) for name in _MATH.split()},
    **{name: _unary(getattr(np, f"arc{name[1:]}")) for name in "asin acos atan asinh acosh atanh".split()},
    **{name: getattr(math, name) for name in "floor ceil erf erfc isnan isinf isfinite copysign".split()},
    **{name: _on_bytes(name) for name in _TEXT.split()},
    **{name: _search(getattr(str, name)) for name in "find rfind startswith endswith".split()},
    "mul": _multiply,
    "div": _in_c(np.divide),
    "floordiv": _floor_divide,
    "remainder": operator.mod,
    "fmod": _in_c(np.fmod),
    "atan2": _in_c(np.arctan2),
    "pow": _power,
    "log": lambda a, base=math.e: _in_c(lambda x, y: np.log(x) / np.log(y))(a, base),
    "round": lambda a: round(float(a), 0),
    "abs": abs,
    "min": _extreme(min),
    "max": _extreme(max),
    "__and__": operator.and_,
    "__or__": operator.or_,
    "__xor__": operator.xor,
    "__not__": operator.not_,
    "__lshift__": lambda a, b: a << (b % 64),
    "__rshift__": lambda a, b: a >> (b % 64),
    "__is__": _is,
    "__isnot__": lambda a, b: not _is(a, b),
    "__round_to_zero_floordiv": lambda a, b: abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1),
    "__range_length": lambda start, stop, step: len(range(start, stop, step)),
    "__derive_index": lambda index, start, step: start + index * step,
    "Int": lambda a: int(a),
    "Float": lambda a: float(a),
    "Bool": lambda a: bool(a),
    "str": text_of,
    "chr": lambda code: bytes([code]).decode("ascii"),
    "ord": ord,
    "len": len,
    "Size": lambda sizes: sizes,
    "list": lambda items: list(items),
    "dict": lambda items=(): dict(items),
    "copy": lambda self: self.copy(),
    "sorted": lambda items: sorted(items),
    "sum": lambda items: sum(items),
    "any": any,
    "all": all,
    "slice": lambda items, start=None, end=None, step=1: items[start:end:step],
    "select": operator.getitem,
    "__getitem__": operator.getitem,
    "__contains__": operator.contains,
    "index": lambda self, item: self.index(item),
    "count": lambda self, item: self.count(item),
    "keys": lambda self: list(self),
    "values": lambda self: list(self.values()),
    "items": lambda self: list(self.items()),
    "get": lambda self, key, default=None: self.get(key, default),
    "format": _format,
    "join": _join,
    "replace": _replace,
    "split": _split,
    "strip": lambda self, chars=_WHITESPACE: self.strip(chars),
    "lstrip": lambda self, chars=_WHITESPACE: self.lstrip(chars),
    "rstrip": lambda self, chars=_WHITESPACE: self.rstrip(chars),
    "TupleIndex": operator.getitem,
    "TupleUnpack": lambda items: Several(items),
    "ModuleContainerIndex": lambda self, key: self.slots[key if isinstance(key, int) else self.names.index(key)],
    "EnumValue": lambda member: member,
    "unchecked_cast": lambda value: value,
    "unchecked_unwrap_optional": lambda value: value,
    "_unwrap_optional": lambda value: _raise("an optional value is None") if value is None else value,
    "Uninitialized": lambda: None,
    "RaiseException": _raise,
    "Print": lambda *_values: Several(),
    "warn": lambda _message, _stacklevel=2: Several(),
    "device": lambda of: of if isinstance(of, str) else "cpu",
    "type": lambda device: re.sub(":.*", "", device),
    "is_scripting": lambda: True,
    "set_grad_enabled": lambda _enabled: Several(),
    "has_torch_function": lambda *_values: False,
    **dict.fromkeys(("is_grad_enabled", "is_autocast_enabled", "is_autocast_cpu_enabled"), lambda: False),
}

MUTATING: dict[str, Callable[..., Any]] = {
    "append": lambda self, item: self.append(item) or self,
    "add_": lambda self, items: self.extend(items) or self,
    "extend": lambda self, items: self.extend(items) or Several(),
    "insert": lambda self, index, item: self.insert(index, item) or Several(),
    "remove": lambda self, item: self.remove(item) or Several(),
    "reverse": lambda self: self.reverse() or Several(),
    "sort": lambda self, reverse=False: self.sort(reverse=reverse) or Several(),
    "clear": lambda self: self.clear() or Several(),
    "update": lambda self, items: self.update(items) or Several(),
    "Delete": lambda self, key: operator.delitem(self, key) or Several(),
    "setdefault": lambda self, key, default: self.setdefault(key, default),
    "pop": _pop,
    "_set_item": _set_item,
}
"""These change their first argument."""

_OVERLOADS: dict[str, Callable[..., Any] | None] = {
    "aten::pow.int_to_int": lambda a, b: pow(a, b, 2**64) if b >= 0 else int(a**b),
    "aten::sum.float": lambda items: sum(items, 0.0),
    "aten::count": _search(str.count),
    "aten::index.str": _search(str.index),
    "aten::values": None,  # of a sparse tensor
    "prim::index": None,  # of a device
}


def function_of(operator_name: str) -> Callable[..., Any] | None:
    name = operator_name.partition("::")[2].partition(".")[0]
    return _OVERLOADS.get(operator_name, PURE.get(name) or MUTATING.get(name))
