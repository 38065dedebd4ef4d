"""Writes a program one statement at a time, and runs each statement at once so that shapes and dtypes are known."""

import random
from collections.abc import Callable, Sequence
from types import SimpleNamespace
from typing import Any, TypeVar

import torch

from fuzzing.program import CALLS, HEADER, Buffer, Input, Program, Shape, Size, Statement, Value, names_in

T = TypeVar("T")

FLOATS = ("float32", "float64", "float16", "bfloat16")
INTEGERS = ("int64", "int32", "int16", "int8", "uint8")

_MAX_ELEMENTS = 3_000_000
_MAX_RANK = 6
_MAX_MAGNITUDE = 1e12
_REUSED_ELEMENTS = 20_000


class RejectedError(Exception):
    """The pattern does not fit the operands that it drew."""


class Builder:
    def __init__(self, seed: int) -> None:
        self.seed = seed
        self.random = random.Random(seed)
        self.float_dtype = self.random.choices(FLOATS, [85, 7, 6, 2])[0]
        self._miss_rate = 0.0
        # With one size for everything, a wrong axis gives wrong values instead of an error that the optimiser sees.
        self._square_size = self.pick(2, 3, 4, 4, 8) if self.chance(0.35) else None
        self._dynamic_sizes = [self._dynamic_size() for _ in range(self.pick(0, 0, 1, 2, 3))]
        self._inputs: list[Input] = []
        self._buffers: list[Buffer] = []
        self._statements: list[Statement] = []
        self._kept: list[Value] = []
        self._scopes = self._replayed()

    def attempt(self, pattern: Callable[["Builder"], object]) -> bool:
        """Adds the pattern's statements, or nothing if PyTorch rejects one of them."""
        self._miss_rate = self.pick(0.0, 0.08, 0.15, 0.3)
        parts: list[list[Any]] = [self._inputs, self._buffers, self._statements, self._kept]
        lengths = [len(part) for part in parts]
        try:
            pattern(self)
        except RejectedError:
            for part, length in zip(parts, lengths, strict=True):
                del part[length:]
            self._scopes = self._replayed()
            return False
        return True

    def finish(self) -> Program:
        """The outputs are the results that nothing reads, and a few that thereby get an extra reader."""
        read = set().union(*(names_in(statement.code) for statement in self._statements))
        rate = self.pick(0.0, 0.0, 0.1, 0.2)
        results = [
            value for value in self._results() if value.name not in read or value in self._kept or self.chance(rate)
        ]
        outputs = tuple(value.name for value in results)
        return Program(self.seed, tuple(self._inputs), tuple(self._buffers), tuple(self._statements), outputs).pruned()

    # Random choices

    def chance(self, probability: float) -> bool:
        return self.random.random() < probability

    def pick(self, *options: T) -> T:
        return self.random.choice(options)

    def usually(self, hit: T, *misses: T) -> T:
        """What a fusion expects, or now and then one of the near misses."""
        return self.pick(*misses) if self.chance(self._miss_rate) else hit

    def fixed_size(self) -> int:
        return self._square_size or self.pick(1, 2, 2, 3, 3, 4, 4, 5, 6, 8)

    def size(self) -> Size:
        return self.pick(*self._dynamic_sizes) if self._dynamic_sizes and self.chance(0.6) else self.fixed_size()

    def shape(self, rank: int) -> Shape:
        """Any sizes, though the last is seldom dynamic."""
        last = self.size() if self.chance(0.25) else self.fixed_size()
        return (*(self.size() for _ in range(rank - 1)), last) if rank else ()

    def axis(self, x: Value) -> int:
        return self.random.randrange(-x.rank, x.rank) if x.rank else self.pick(0, -1)

    def permutation(self, rank: int) -> list[int]:
        return self.random.sample(range(rank), rank)

    def any_dtype(self) -> str:
        return self.pick(self.float_dtype, self.float_dtype, self.pick(*FLOATS, *INTEGERS, "int64", "bool"))

    def broadcastable(self, shape: Shape) -> Shape:
        """A shape that broadcasts to `shape`."""
        start = self.random.randint(0, len(shape))
        return tuple(size if self.chance(0.6) else 1 for size in shape[start:])

    # Operands

    def tensor(self, *ranks: int, dtype: str | None = None) -> Value:
        """An earlier result of one of these ranks, or else a new input."""
        ranks = ranks or (0, 1, 1, 2, 2, 2, 3, 3, 3, 4, 4)
        dtype = dtype or self.float_dtype
        earlier = self.earlier(lambda value: value.rank in ranks and value.dtype == dtype)
        return earlier or self.input(self.shape(self.pick(*ranks)), dtype)

    def earlier(self, fits: Callable[[Value], bool]) -> Value | None:
        """Most often a result that fits, if there is one. The latest are preferred, so that patterns chain."""
        results = [value for value in self._results() if fits(value) and self.sample(value).numel() < _REUSED_ELEMENTS]
        if not results or self.chance(0.2):
            return None
        return results[-1] if self.chance(0.7) else self.pick(*results)

    def input(self, shape: Sequence[Size], dtype: str | None = None, **options: float) -> Value:
        value = Value(f"x{len(self._inputs)}", tuple(shape), dtype or self.float_dtype)
        item = Input(value, self.random.randrange(1000), _keywords(options))
        self._inputs.append(item)
        for call, scope in enumerate(self._scopes):
            scope[value.name] = eval(item.code(call), scope)
        return value

    def constant(
        self, shape: Sequence[Size], dtype: str | None = None, *, state: bool = False, **options: float
    ) -> Value:
        """A buffer of random values. It has 1 in place of each dynamic size."""
        fixed = tuple(size if isinstance(size, int) else 1 for size in shape)
        dtype = dtype or self.float_dtype
        return self.buffer(f"values({self.random.randrange(1000)}, {fixed}, torch.{dtype}{_keywords(options)})", state)

    def buffer(self, code: str, state: bool = False) -> Value:
        name = f"self.{'s' if state else 'c'}{len(self._buffers)}"
        self._execute(f"{name} = {code}")
        self._buffers.append(Buffer(name, code))
        return self._value(name)

    def operand(self, shape: Sequence[Size], dtype: str | None = None, **options: float) -> Value:
        """A constant or an input of just this shape."""
        if all(isinstance(size, int) for size in shape) and self.chance(0.6):
            return self.constant(shape, dtype, **options)
        return self.input(shape, dtype, **options)

    def number(self, number: float, like: Value) -> str:
        """The number as a literal or as a constant of one element, whose rank may exceed that of `like`."""
        if self.chance(0.6):
            return repr(number)
        rank = self.usually(0, 1, 1, like.rank, like.rank + 1)
        return self.buffer(f"torch.full({(1,) * rank}, {number!r}, dtype=torch.{like.dtype})").name

    def fixed(self, size: Size) -> int:
        """The size, which the pattern needs to be the same in every call."""
        if not isinstance(size, int):
            raise RejectedError
        return size

    # Statements

    def let(self, code: str, *, infinite: bool = False) -> Value:
        """Assigns the expression to a new variable. Its values must be finite, unless it is a mask."""
        name = f"v{len(self._statements)}"
        self._execute(f"{name} = {code}")
        for scope in self._scopes:
            _require_tame(scope[name], infinite)
        value = self._value(name)
        self._statements.append(Statement(code, value))
        return value

    def either_way(self, first: object, operator: str, second: object) -> Value:
        """A commutative operator, with its operands in either order."""
        return self.let(self.pick(f"{first} {operator} {second}", f"{second} {operator} {first}"))

    def write(self, code: str, target: Value) -> None:
        """Adds a statement that changes `target` in place."""
        self._execute(code)
        for scope in self._scopes:
            _require_tame(eval(target.name, scope), infinite=False)
        self._statements.append(Statement(code, None))

    def keep(self, value: Value) -> None:
        """Makes the value an output even though it has readers."""
        self._kept.append(value)

    def sample(self, value: Value) -> torch.Tensor:
        """The tensor in the first call."""
        return eval(value.name, self._scopes[0])

    def _dynamic_size(self) -> Size:
        first = self._square_size or self.pick(2, 3, 4, 5, 6)
        second = self.pick(*(size for size in range(2, 10) if size != first))
        return (first, second, self.pick(1, 1, first, 7))

    def _results(self) -> list[Value]:
        return [statement.result for statement in self._statements if statement.result]

    def _value(self, name: str) -> Value:
        tensors = [eval(name, scope) for scope in self._scopes]
        if len({tensor.ndim for tensor in tensors}) > 1:
            raise RejectedError
        by_axis = zip(*(tensor.shape for tensor in tensors), strict=True)
        shape = tuple(sizes[0] if len(set(sizes)) == 1 else sizes for sizes in by_axis)
        return Value(name, shape, str(tensors[0].dtype).removeprefix("torch."))

    def _execute(self, code: str) -> None:
        compiled = compile(code, "<program>", "exec")
        try:
            for scope in self._scopes:
                exec(compiled, scope)
        except (RuntimeError, IndexError, ValueError, TypeError, AssertionError, ZeroDivisionError) as error:
            raise RejectedError from error

    def _replayed(self) -> list[dict[str, Any]]:
        """The variables of each call, computed afresh, since a rejected pattern may have written to them."""
        scopes = []
        for call in range(CALLS):
            lines = [
                HEADER,
                *(f"{item.value} = {item.code(call)}" for item in self._inputs),
                *(f"{buffer.name} = {buffer.code}" for buffer in self._buffers),
                *map(str, self._statements),
            ]
            scope: dict[str, Any] = {"self": SimpleNamespace()}
            exec("\n".join(lines), scope)
            scopes.append(scope)
        return scopes


def _keywords(options: dict[str, float]) -> str:
    return "".join(f", {name}={number!r}" for name, number in options.items())


def _require_tame(tensor: torch.Tensor, infinite: bool) -> None:
    """Rejects what is empty, huge or not a number. The tables in conformance/ cover those operator by operator."""
    if not 0 < tensor.numel() <= _MAX_ELEMENTS or tensor.ndim > _MAX_RANK:
        raise RejectedError
    if not infinite and not tensor.double().abs().max() < _MAX_MAGNITUDE:
        raise RejectedError
