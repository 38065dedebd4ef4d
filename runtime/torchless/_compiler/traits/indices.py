"""Follows positions of rows and bounds of integers, to see that `x[arange(len(x)), i]` stays within each row."""

from collections.abc import Callable
from dataclasses import replace

from torchless._compiler.traits.facts import INT64, Fact, Node, Role, Span
from torchless._compiler.traits.sizes import ROWS, at_most, has_rows, is_tame
from torchless._trace import Size

_TRUE = Span(1, 1)
_FALSE = Span(0, 0)


def within_rows(node: Node) -> Node:
    """A lookup in which each row reads only itself is like one in a table that all share, and becomes that."""
    if node.operator not in ("Gather", "GatherND") or node[0].axis is None or node[0].outer != 1:
        return node
    data = node[0]
    index = node[1]
    if node.operator == "Gather":
        stays = index.role is Role.OFFSET and node.attribute("axis", 0) % data.rank == data.axis
        stays &= index.stride == data.width and at_most(0, index.span.low) and at_most(index.span.high, data.width - 1)
    else:
        stays = index.role is Role.COORDINATES and data.shape[0] == ROWS and not node.attribute("batch_dims")
    if not stays:
        return node
    row = replace(data, shape=tuple(data.width if has_rows(size) else size for size in data.shape))
    return replace(node, inputs=[row, Fact(index.dtype, index.shape, index.outer)])


def _sum(*sizes: Size | None) -> Size | None:
    known = [size for size in sizes if size is not None]
    return total if len(known) == len(sizes) and is_tame(total := sum(known)) else None


def _extent(fact: Fact) -> Span:
    return Span(fact.span.low, _sum(fact.span.high, fact.stride * (ROWS - 1)))


def _mixed_unless_own(node: Node, result: Fact) -> Fact:
    return result if all(fact.role is Role.OWN for fact in node.given) else replace(result, role=Role.MIXED)


def _offset(node: Node, result: Fact, stride: Size, span: Span) -> Fact:
    if result.dtype != INT64 or not is_tame(stride) or any(f.role not in (Role.OWN, Role.OFFSET) for f in node.given):
        return _mixed_unless_own(node, result)
    return replace(result, role=Role.OWN if stride == 0 else Role.OFFSET, stride=stride, span=span)


def _add(node: Node, result: Fact) -> Fact:
    a = node[0].span
    b = node[1].span
    low = _sum(a.low, b.low)
    high = _sum(a.high, b.high)
    span = Span() if low is None or high is None else Span(low, high)  # with an open end, it may wrap around
    return _offset(node, result, node[0].stride + node[1].stride, span)


def _mul(node: Node, result: Fact) -> Fact:
    for fact, other in (node.given, node.given[::-1]):
        if other.stride == 0 and (factor := other.span.low) is not None and factor == other.span.high:
            ends = [end * factor for end in (fact.span.low, fact.span.high) if end is not None]
            span = Span(*ends) if len(ends) == 2 and all(map(is_tame, ends)) else Span()
            if at_most(0, factor):
                return _offset(node, result, fact.stride * factor, span)
    return _mixed_unless_own(node, result)


def _ordered(small: int, gap: int) -> Callable[[Node, Fact], Fact]:
    """`a + gap <= b`, where `a` is the input at `small`."""

    def rule(node: Node, result: Fact) -> Fact:
        a = _extent(node[small])
        b = _extent(node[1 - small])
        if at_most(_sum(a.high, gap), b.low):
            return replace(result, span=_TRUE)
        if at_most(_sum(b.high, 1 - gap), a.low):
            return replace(result, span=_FALSE)
        implies = (node[small], Span(high=_sum(b.high, -gap))), (node[1 - small], Span(low=_sum(a.low, gap)))
        return _mixed_unless_own(node, replace(result, implies=implies))

    return rule


def _and(node: Node, result: Fact) -> Fact:
    span = _TRUE if node[0].span == node[1].span == _TRUE else Span()
    return _mixed_unless_own(node, replace(result, span=span, implies=(node[0].implies + node[1].implies)[:8]))


def _where(node: Node, result: Fact) -> Fact:
    condition, chosen, other = node.given
    if condition.span in (_TRUE, _FALSE):
        kept = chosen if condition.span == _TRUE else other
        return _offset(replace(node, inputs=[kept]), result, kept.stride, kept.span)
    spans = [chosen.span, *(span for fact, span in condition.implies if fact is chosen)]
    low = next((span.low for span in spans[::-1] if at_most(span.low, other.span.low)), None)
    high = next((span.high for span in spans[::-1] if at_most(other.span.high, span.high)), None)
    result = _mixed_unless_own(node, result)
    return replace(result, span=Span(low, high)) if result.role is Role.OWN and result.dtype == INT64 else result


def _concat(node: Node, result: Fact) -> Fact:
    first, *rest = node.given
    is_position = (first.role, first.stride, first.span, first.shape[-1]) == (Role.OFFSET, 1, Span(0, 0), 1)
    if is_position and node.attribute("axis") % first.rank == first.rank - 1 and all(f.role is Role.OWN for f in rest):
        return replace(result, role=Role.COORDINATES)
    return _mixed_unless_own(node, result)


def _position_of_extreme(node: Node, result: Fact) -> Fact:
    return _mixed_unless_own(node, replace(result, span=Span(0, node[0].shape[node.attribute("axis", 0)] - 1)))


def _cast(node: Node, result: Fact) -> Fact:
    return node[0] if result.dtype == node[0].dtype else _mixed_unless_own(node, result)


INDEXING: dict[str, Callable[[Node, Fact], Fact]] = {
    "Add": _add,
    "And": _and,
    "ArgMax": _position_of_extreme,
    "Cast": _cast,
    "Concat": _concat,
    "Greater": _ordered(1, 1),
    "GreaterOrEqual": _ordered(1, 0),
    "Less": _ordered(0, 1),
    "LessOrEqual": _ordered(0, 0),
    "Max": _mixed_unless_own,
    "Mul": _mul,
    "Where": _where,
}
"""What is known of a result's elements, given its shape. No value of an input makes these operators fail."""
