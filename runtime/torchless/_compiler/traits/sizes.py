"""Sizes as polynomials in the number of rows, and in atoms that do not depend on it."""

import math
from collections import Counter
from collections.abc import Iterable
from typing import NoReturn

from torchless._engine.inputs import MOST_SIZE
from torchless._trace import Size, SymInt, bounds
from torchless._trace.size import Atom


def _never() -> NoReturn:
    raise TypeError("these sizes are only reasoned about")


_ROWS = Atom("rows", _never, 1, MOST_SIZE, False)
ROWS = SymInt({(_ROWS,): 1})


def unknown(key: object, low: float = 0, high: float = math.inf) -> SymInt:
    """An integer that all calls share. Equal keys give the same one."""
    return SymInt.atom(("shared", key), _never, low, high)


def per_row(size: Size) -> Size | None:
    """`size / ROWS`, if that does not depend on the number of rows."""
    if isinstance(size, int) or any(atoms.count(_ROWS) != 1 for atoms in size.terms):
        return None
    terms = {tuple(atom for atom in atoms if atom != _ROWS): n for atoms, n in size.terms.items()}
    return SymInt(terms) if any(terms) else terms[()]


def has_rows(size: Size) -> bool:
    return isinstance(size, SymInt) and any(_ROWS in atoms for atoms in size.terms)


def at_most(small: Size | None, large: Size | None) -> bool:
    """Whether `small <= large` is certain."""
    return small is not None and large is not None and bounds(large - small)[0] >= 0


def is_tame(size: Size) -> bool:
    """Whether the size is simple enough to follow. Long polynomials are slow, and large numbers may have overflowed."""
    if isinstance(size, int):
        return -(2**63) <= size < 2**63
    return len(size.terms) <= 32 and all(len(atoms) <= 8 and abs(n) <= MOST_SIZE for atoms, n in size.terms.items())


def product(sizes: Iterable[Size]) -> Size:
    total: Size = 1
    for size in sizes:
        total = total * size
        if not is_tame(total):
            raise OverflowError("a size is too intricate")
    return total


def quotient(dividend: Size, divisor: Size) -> Size | None:
    """`dividend / divisor` by long division, or None unless it never leaves a remainder."""
    if divisor == 1:
        return dividend
    if dividend == divisor and divisor != 0:
        return 1
    result: Size = 0
    while dividend != 0 and divisor != 0 and is_tame(result):
        atoms, coefficient = _leading(dividend)
        factors, scale = _leading(divisor)
        if coefficient % scale or not factors <= atoms:
            return None
        rest = tuple(sorted((atoms - factors).elements()))
        term = SymInt({rest: coefficient // scale}) if rest else coefficient // scale
        result = result + term
        dividend = dividend - term * divisor
    return result if dividend == 0 and divisor != 0 else None


def broadcast(sizes: Iterable[Size]) -> Size:
    distinct = frozenset(size for size in sizes if size != 1)
    if len(distinct) <= 1:
        return next(iter(distinct), 1)
    if any(map(has_rows, distinct)):
        raise ValueError("the rows meet a dimension of another size")
    fixed = [size for size in distinct if isinstance(size, int)]
    if fixed:
        return fixed[0]
    lows, highs = zip(*map(bounds, distinct), strict=True)
    return unknown(("broadcast", distinct), min(*lows, 1), max(*highs, 1))


def _leading(size: Size) -> tuple[Counter[Atom], int]:
    if isinstance(size, int):
        return Counter(), size
    atoms = max(size.terms, key=lambda atoms: (len(atoms), atoms))
    return Counter(atoms), size.terms[atoms]
