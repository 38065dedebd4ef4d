"""Follows positions of rows and bounds of integers, to see that `x[arange(len(x)), i]` stays within each row."""

from collections.abc import Callable
from dataclasses import replace

from torchless._compiler.traits.facts import INT64, Fact, Interval, Node, Role
from torchless._compiler.traits.sizes import ROWS, at_most, has_rows, is_tame
from torchless._trace import Size

_TRUE = Interval(1, 1)
_FALSE = Interval(0, 0)


def within_rows(node: Node) -> Node:
    """If each row of a lookup reads only from itself, returns the node as a lookup in a table that all rows share."""
    if node.operator not in ("Gather", "GatherND") or node[0].axis is None or node[0].outer != 1:
        return node
    data = node[0]
    index = node[1]
    if node.operator == "Gather":
        stays = index.role is Role.OFFSET and node.attribute("axis", 0) % data.rank == data.axis
        stays &= (
            index.stride == data.width
            and at_most(0, index.interval.low)
            and at_most(index.interval.high, data.width - 1)
        )
    else:
        stays = index.role is Role.COORDINATES and data.shape[0] == ROWS and not node.attribute("batch_dims")
    if not stays:
        return node
    row = replace(data, shape=tuple(data.width if has_rows(size) else size for size in data.shape))
    return replace(node, inputs=[row, Fact(index.dtype, index.shape, index.outer)])


def _sum(*sizes: Size | None) -> Size | None:
    known = [size for size in sizes if size is not None]
    if len(known) != len(sizes):
        return None
    total = sum(known)
    return total if is_tame(total) else None


def _extent(fact: Fact) -> Interval:
    """The bounds of the elements over all rows."""
    return Interval(fact.interval.low, _sum(fact.interval.high, fact.stride * (ROWS - 1)))


def _mixed_unless_own(node: Node, result: Fact) -> Fact:
    return result if all(fact.role is Role.OWN for fact in node.given) else replace(result, role=Role.MIXED)


def _offset(node: Node, result: Fact, stride: Size, interval: Interval) -> Fact:
    are_linear = all(fact.role in (Role.OWN, Role.OFFSET) for fact in node.given)
    if result.dtype != INT64 or not is_tame(stride) or not are_linear:
        return _mixed_unless_own(node, result)
    return replace(result, role=Role.OWN if stride == 0 else Role.OFFSET, stride=stride, interval=interval)


def _add(node: Node, result: Fact) -> Fact:
    a = node[0].interval
    b = node[1].interval
    low = _sum(a.low, b.low)
    high = _sum(a.high, b.high)
    # A sum with an open end may wrap around.
    interval = Interval() if low is None or high is None else Interval(low, high)
    return _offset(node, result, node[0].stride + node[1].stride, interval)


def _mul(node: Node, result: Fact) -> Fact:
    for fact, other in (node.given, node.given[::-1]):
        factor = other.interval.low
        if other.stride == 0 and factor is not None and factor == other.interval.high:
            ends = [end * factor for end in (fact.interval.low, fact.interval.high) if end is not None]
            interval = Interval(*ends) if len(ends) == 2 and all(map(is_tame, ends)) else Interval()
            if at_most(0, factor):
                return _offset(node, result, fact.stride * factor, interval)
    return _mixed_unless_own(node, result)


def _ordered(small: int, gap: int) -> Callable[[Node, Fact], Fact]:
    """The rule for the comparison `a + gap <= b`, where `a` is the input at `small`."""

    def rule(node: Node, result: Fact) -> Fact:
        a = _extent(node[small])
        b = _extent(node[1 - small])
        if at_most(_sum(a.high, gap), b.low):
            return replace(result, interval=_TRUE)
        if at_most(_sum(b.high, 1 - gap), a.low):
            return replace(result, interval=_FALSE)
        upper = Interval(high=_sum(b.high, -gap))
        lower = Interval(low=_sum(a.low, gap))
        implies = (node[small], upper), (node[1 - small], lower), (node[1 - small], Interval(low=_sum(a.low, gap)))
        return _mixed_unless_own(node, replace(result, implies=implies))

    return rule


def _and(node: Node, result: Fact) -> Fact:
    interval = _TRUE if node[0].interval == node[1].interval == _TRUE else Interval()
    return _mixed_unless_own(node, replace(result, interval=interval, implies=(node[0].implies + node[1].implies)[:8]))


def _where(node: Node, result: Fact) -> Fact:
    condition, chosen, other = node.given
    if condition.interval in (_TRUE, _FALSE):
        kept = chosen if condition.interval == _TRUE else other
        return _offset(replace(node, inputs=[kept]), result, kept.stride, kept.interval)
    intervals = [chosen.interval, *(interval for fact, interval in condition.implies if fact is chosen)]
    low = next((interval.low for interval in intervals[::-1] if at_most(interval.low, other.interval.low)), None)
    high = next((interval.high for interval in intervals[::-1] if at_most(other.interval.high, interval.high)), None)
    result = _mixed_unless_own(node, result)
    return (
        replace(result, interval=Interval(low, high)) if result.role is Role.OWN and result.dtype == INT64 else result
    )


def _concat(node: Node, result: Fact) -> Fact:
    first, *rest = node.given
    is_position = (first.role, first.stride, first.interval, first.shape[-1]) == (Role.OFFSET, 1, Interval(0, 0), 1)
    if not is_position or node.attribute("axis") % first.rank != first.rank - 1:
        return _mixed_unless_own(node, result)
    if all(fact.role is Role.OWN for fact in rest):
        return replace(result, role=Role.COORDINATES)
    return _mixed_unless_own(node, result)


def _position_of_extreme(node: Node, result: Fact) -> Fact:
    length = node[0].shape[node.attribute("axis", 0)]
    return _mixed_unless_own(node, replace(result, interval=Interval(0, length - 1)))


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
