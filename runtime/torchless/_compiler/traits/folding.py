"""Follows the arithmetic that a graph does on shapes."""

import functools
import operator
from collections.abc import Callable

from torchless._compiler.traits.facts import BOOL, INT64, Fact, Node
from torchless._compiler.traits.sizes import at_most, has_rows, is_tame, product, quotient
from torchless._trace import Size, larger, smaller

LONGEST = 32
"""The longest vector whose elements are followed."""


def folded(node: Node) -> Fact | None:
    """The result, if each of its elements is known as a size."""
    if node.operator == "Shape":
        return Fact.of_elements(INT64, node[0].shape[node.attribute("start") : node.attribute("end")], 1)
    if node.operator == "Size":
        return Fact.of_elements(INT64, [product(node[0].shape)], 0)
    if not node.given or any(fact.elements is None for fact in node.given):
        return None
    return _elementwise(node) if node.operator in _ELEMENTWISE else _rearranged(node)


def _decided(true: bool, false: bool) -> int | None:
    """1 or 0 for a comparison that is known to be true or false, and None otherwise."""
    if true:
        return 1
    return 0 if false else None


def _less(a: Size, b: Size) -> int | None:
    return _decided(at_most(a + 1, b), at_most(b, a))


def _divided(a: Size, b: Size) -> Size | None:
    exact = quotient(a, b)
    if exact is not None or has_rows(a) or has_rows(b):
        return exact
    return a // b if at_most(0, a) and at_most(1, b) else None


def _either(choose: Callable[[Size, Size], Size]) -> Callable[..., Size | None]:
    """An undecided minimum or maximum becomes an atom, which must not hide the number of rows."""

    def chosen(*sizes: Size) -> Size | None:
        result = functools.reduce(choose, sizes)
        return result if result in sizes or not any(map(has_rows, sizes)) else None

    return chosen


_COMPARISONS: dict[str, Callable[..., Size | None]] = {
    "Equal": lambda a, b: _decided(a == b, at_most(a + 1, b) or at_most(b + 1, a)),
    "Less": _less,
    "Greater": lambda a, b: _less(b, a),
    "LessOrEqual": lambda a, b: _less(a, b + 1),
    "GreaterOrEqual": lambda a, b: _less(b, a + 1),
}
_ELEMENTWISE: dict[str, Callable[..., Size | None]] = _COMPARISONS | {
    "Add": operator.add,
    "Sub": operator.sub,
    "Mul": operator.mul,
    "Neg": operator.neg,
    "Abs": lambda a: a if at_most(0, a) else None,
    "Div": _divided,
    "Mod": lambda a, b: None if quotient(a, b) is None else 0,
    "Min": _either(smaller),
    "Max": _either(larger),
    "Not": lambda a: 1 - a,
    "And": min,
    "Or": max,
    "Where": lambda condition, a, b: a if condition else b,
}


def _elementwise(node: Node) -> Fact | None:
    vectors = [node.sizes(position) for position in range(len(node.inputs))]
    length = next((len(vector) for vector in vectors if len(vector) != 1), 1)
    columns = zip(*(vector * length if len(vector) == 1 else vector for vector in vectors), strict=True)
    results = [_ELEMENTWISE[node.operator](*column) for column in columns]
    known = [size for size in results if size is not None and is_tame(size)]
    if len(known) < length:
        return None
    dtype = BOOL if node.operator in _COMPARISONS else node.given[-1].dtype
    return Fact.of_elements(dtype, known, max(fact.rank for fact in node.given))


def _rearranged(node: Node) -> Fact | None:
    first = node[0]
    elements = node.sizes(0)
    match node.operator, *(None if fact is None else fact.elements for fact in node.inputs[1:]):
        case ("Cast",) if node.attribute("to") in (INT64, first.dtype):
            return Fact.of_elements(node.attribute("to"), elements, first.rank)
        case ("Identity",):
            return first
        case "Concat", *_ if sum(len(fact.elements or ()) for fact in node.given) <= LONGEST:
            return Fact.of_elements(first.dtype, [size for fact in node.given for size in fact.elements or ()], 1)
        case "Unsqueeze", *_ if first.rank == 0 and node.axes(1, 2) in ([0], [1]):
            return Fact.of_elements(first.dtype, elements, 1)
        case ("Squeeze", *_) | ("Reshape", ()) if len(elements) == 1:
            return Fact.of_elements(first.dtype, elements, 0)
        case "Reshape", (length,) if length in (-1, len(elements)):
            return Fact.of_elements(first.dtype, elements, 1)
        case "Gather", tuple(indices) if all(isinstance(index, int) for index in indices):
            return Fact.of_elements(first.dtype, [elements[int(index)] for index in indices], node[1].rank)
        case "Gather", (index,) if len(elements) == 1 and not has_rows(index):
            return Fact.of_elements(first.dtype, elements, node[1].rank)
        case "Slice", (int(start),), (int(end),), *rest if rest[1:] in ([], [None], [(1,)]):
            return Fact.of_elements(first.dtype, elements[start:end], 1)
        case ("ReduceProd" | "ReduceSum",) if not node.attribute("noop_with_empty_axes"):
            total = sum(elements) if node.operator == "ReduceSum" else product(elements)
            return Fact.of_elements(first.dtype, [total], first.rank * node.attribute("keepdims", 1))
    return None
