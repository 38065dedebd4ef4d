"""Integers that are only known at run time, with Python's arithmetic.

A SymInt is a polynomial in opaque atoms, kept in normal form, so `(2 * n + 2) // 2 - 1` is `n` again and no node is
emitted until a tensor needs the number. `==` asks whether two sizes are *known* to be equal. An ordering gives a
`bool` when the bounds decide it and a 0-d tensor otherwise, which refuses to be used in an `if`.
"""

from __future__ import annotations

import functools
import math
import operator
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NoReturn, TypeAlias

import numpy as np

from torchless._core.errors import UnsupportedError
from torchless._trace.context import current

if TYPE_CHECKING:
    from torchless._trace.tensor import Tensor


@dataclass(frozen=True, order=True)
class Atom:
    name: str
    emit: Callable[[], Tensor] = field(compare=False)
    low: float = field(compare=False)
    high: float = field(compare=False)
    measured: bool = field(compare=False)
    """Whether it is merely read from a tensor's shape at run time. The file's name for that size is then preferred."""


_Terms: TypeAlias = dict[tuple[Atom, ...], int]
"""Maps each product of atoms to its coefficient. The empty product holds the constant term."""


class SymInt:
    def __init__(self, terms: _Terms) -> None:
        self.terms = dict(sorted(terms.items()))
        self.name = "+".join("*".join([str(n), *(atom.name for atom in atoms)]) for atoms, n in self.terms.items())

    @staticmethod
    def atom(
        key: object, emit: Callable[[], Tensor], low: float = -math.inf, high: float = math.inf, measured: bool = False
    ) -> SymInt:
        """An opaque integer that `emit` computes as a 0-d int64. Equal keys give the same integer."""
        atoms = current().atoms
        atom = atoms.setdefault(key, Atom(f"n{len(atoms)}", emit, low, high, measured))
        return SymInt({(atom,): 1})

    @property
    def measured(self) -> bool:
        return all(len(atoms) == 1 and n == 1 and atoms[0].measured for atoms, n in self.terms.items())

    def tensor(self) -> Tensor:
        """The value as a 0-d int64."""
        emitted = current().scope.emitted
        if self not in emitted:
            emitted[self] = [self._computed()]
        return emitted[self][0]

    def _computed(self) -> Tensor:
        products = (_emit_term(atoms, coefficient) for atoms, coefficient in self.terms.items())
        total: Tensor = functools.reduce(operator.add, products)
        return total

    def __repr__(self) -> str:
        return self.name

    def __hash__(self) -> int:
        return hash(self.name)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymInt) and self.name == other.name

    def __index__(self) -> NoReturn:
        raise UnsupportedError("needs a size that is fixed at export, and this one varies")

    __bool__ = __float__ = __index__

    def __add__(self, other: Size) -> Size:
        if not isinstance(other, int | SymInt):
            return NotImplemented
        total = Counter(self.terms)
        total.update(_terms(other))
        return _normal(total)

    def __mul__(self, other: Size) -> Size:
        if not isinstance(other, int | SymInt):
            return NotImplemented
        product: Counter[tuple[Atom, ...]] = Counter()
        for left, m in self.terms.items():
            for right, n in _terms(other).items():
                product[tuple(sorted(left + right))] += m * n
        return _normal(product)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other if isinstance(other, int | SymInt) else NotImplemented

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return _floor_divide(self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return _floor_divide(other, self)

    def __mod__(self, other: Size) -> Size:
        return self - self // other * other

    def __rmod__(self, other: Size) -> Size:
        return other - other // self * self

    def __lt__(self, other: Size) -> bool | Tensor:
        return _less(self, other)

    def __gt__(self, other: Size) -> bool | Tensor:
        return _less(other, self)

    def __le__(self, other: Size) -> bool | Tensor:
        return _less(self, other + 1)

    def __ge__(self, other: Size) -> bool | Tensor:
        return _less(other, self + 1)


Size: TypeAlias = int | SymInt


def static(size: Size) -> int:
    """`size` as an int. Refuses the operator if the size varies."""
    return operator.index(size)


def bounds(size: Size) -> tuple[float, float]:
    """The least and the most that `size` can be."""
    low = high = 0.0
    for atoms, n in _terms(size).items():
        ends = [float(n)]
        for atom in atoms:
            products = [a * b if a and b else 0.0 for a in ends for b in (atom.low, atom.high)]
            ends = [min(products), max(products)]
        low = low + min(ends)
        high = high + max(ends)
    return low, high


def smaller(a: Size, b: Size) -> Size:
    a_is_smaller = _at_most(a, b)
    if a_is_smaller is not None:
        return a if a_is_smaller else b

    def emit() -> Tensor:
        return current().emit("Min", [_tensor(a), _tensor(b)])[0]

    low, high = map(min, bounds(a), bounds(b))
    return SymInt.atom(("min", frozenset((a, b))), emit, low, high)


def larger(a: Size, b: Size) -> Size:
    a_is_smaller = _at_most(a, b)
    if a_is_smaller is not None:
        return b if a_is_smaller else a

    def emit() -> Tensor:
        return current().emit("Max", [_tensor(a), _tensor(b)])[0]

    low, high = map(max, bounds(a), bounds(b))
    return SymInt.atom(("max", frozenset((a, b))), emit, low, high)


def same_size(a: Size, b: Size) -> bool | Tensor:
    """Whether the sizes are equal, decided now if that is possible and at run time otherwise."""
    low, high = bounds(a - b)
    if low > 0 or high < 0:
        return False
    if low == high:
        return True
    return _tensor(a).eq(_tensor(b))


def broadcast_shapes(*shapes: Sequence[Size]) -> list[Size]:
    rank = max(map(len, shapes))
    padded = [[*[1] * (rank - len(shape)), *shape] for shape in shapes]
    columns = zip(*padded, strict=True)
    return [_broadcast({size for size in column if size != 1}) for column in columns]


def _broadcast(sizes: set[Size]) -> Size:
    """Broadcasting the same sizes together, in any order and however often, gives the same size."""
    fixed = [size for size in sizes if isinstance(size, int)]
    if fixed or len(sizes) < 2:
        return next(iter(fixed or sizes), 1)
    members = frozenset(member for size in sizes for member in current().broadcasts.get(size, [size]))
    ordered = sorted(members, key=repr)

    def emit() -> Tensor:
        return _tensor(functools.reduce(larger, ordered) * functools.reduce(smaller, [*ordered, 1]))  # 0 wins over 1

    result = SymInt.atom(("broadcast", members), emit, 0, max(bounds(size)[1] for size in members), measured=True)
    current().broadcasts[result] = members
    return result


def _at_most(a: Size, b: Size) -> bool | None:
    """True if a <= b always, False if a >= b always, and None if neither is known."""
    low, high = bounds(a - b)
    if high <= 0:
        return True
    return False if low >= 0 else None


def _less(a: Size, b: Size) -> bool | Tensor:
    if not isinstance(a, int | SymInt) or not isinstance(b, int | SymInt):
        return NotImplemented
    low, high = bounds(a - b)
    if high < 0:
        return True
    if low >= 0:
        return False
    return _tensor(a) < _tensor(b)


def _floor_divide(a: Size, b: Size) -> Size:
    if a == b:
        return 1
    divisor = _terms(b)
    if len(divisor) != 1 or b == 0:
        return _quotient(a, b)
    ((factors, scale),) = divisor.items()
    whole = Counter[tuple[Atom, ...]]()
    rest = {}
    for atoms, n in _terms(a).items():
        if n % scale == 0 and Counter(factors) <= Counter(atoms):
            whole[tuple(sorted((Counter(atoms) - Counter(factors)).elements()))] += n // scale
        else:
            rest[atoms] = n
    remainder = _normal(rest)
    if remainder == 0 or (isinstance(remainder, int) and isinstance(b, int)):
        return _normal(whole) + (remainder // b if remainder != 0 else 0)
    return _quotient(a, b)


def _quotient(a: Size, b: Size) -> SymInt:
    """`a // b` as a new atom."""
    low, high = bounds(a)
    least, _ = bounds(b)
    natural = low >= 0 and least >= 0

    def emit() -> Tensor:
        dividend = _tensor(a)
        divisor = _tensor(b)
        if not natural:  # ONNX's Div truncates, while its Mod takes the divisor's sign as Python's does
            dividend = dividend - current().emit("Mod", [dividend, divisor])[0]
        return dividend.truncated_div(divisor)

    if isinstance(b, int) and b > 0:
        low, high = (end // b if math.isfinite(end) else end for end in (low, high))
    else:
        low, high = (0, high) if natural else (-math.inf, math.inf)
    return SymInt.atom(("//", a, b), emit, low, high)


def _emit_term(atoms: tuple[Atom, ...], coefficient: int) -> Tensor:
    factors = [atom.emit() for atom in atoms]
    if coefficient != 1 or not atoms:
        factors.append(_tensor(coefficient))
    return functools.reduce(operator.mul, factors)


def _terms(size: Size) -> _Terms:
    return size.terms if isinstance(size, SymInt) else {(): size}


def _normal(terms: _Terms) -> Size:
    kept = {atoms: n for atoms, n in terms.items() if n}
    return SymInt(kept) if any(kept) else kept.get((), 0)


def _tensor(size: Size) -> Tensor:
    return size.tensor() if isinstance(size, SymInt) else current().constant(np.array(size, np.int64))
