"""Operators that take sizes as inputs, and so may be told the number of rows."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import onnx

from torchless._compiler.traits.facts import BOOL, INT64, Fact, Interval, Node, Role, UnprovenError, require
from torchless._compiler.traits.folding import LONGEST
from torchless._compiler.traits.sizes import at_most, broadcast, has_rows, product, quotient, unknown
from torchless._trace import Size, larger, smaller


def _moved(source: Fact, shape: Sequence[Size], outer: Size) -> Fact:
    """The fact for the source's elements in another shape, with each element still in its row."""
    require(source.role in (Role.OWN, Role.OFFSET), f"spreads {source.role.value}")
    return Fact(source.dtype, tuple(shape), outer, source.role, stride=source.stride, interval=source.interval)


def reshaped(source: Fact, target: Sequence[Size], allow_zero: bool, name: str) -> Fact:
    shape = [_target_size(source, axis, size, allow_zero, name) for axis, size in enumerate(target)]
    if -1 in shape:
        total = product(source.shape)
        others = product(size for size in shape if size != -1)
        rest = quotient(total, others)
        if rest is None:
            require(has_rows(total) == has_rows(others), "may cut across rows")
            rest = unknown((name, -1), int(at_most(1, total)))
        shape[shape.index(-1)] = rest
    result = _moved(source, shape, 1)
    if source.axis is None or result.axis is None:
        require(source.axis == result.axis, "needs a particular number of rows")
        return result
    # In memory the source is `[before, ROWS, after]`, and one of the two must be seen to stay as it is.
    before = product([*source.shape[: source.axis], source.outer])
    outer = quotient(before, product(shape[: result.axis]))
    source_inner = quotient(source.width, source.outer) if outer is None else None
    if source_inner is not None:
        after = product([source_inner, *source.shape[source.axis + 1 :]])
        inner = quotient(after, product(shape[result.axis + 1 :]))
        outer = None if inner is None else quotient(result.width, inner)
    if outer is None or quotient(result.width, outer) is None:
        raise UnprovenError("may move elements between rows")
    return replace(result, outer=outer)


def _target_size(source: Fact, axis: int, size: Size, allow_zero: bool, name: str) -> Size:
    """What a size in Reshape's target stands for.

    Without `allow_zero`, 0 copies the source's size. A size that varies may turn out to be 0 or -1 at run time.
    """
    copies = not allow_zero and axis < source.rank and source.shape[axis] != size
    if isinstance(size, int):
        return source.shape[axis] if copies and size == 0 else size
    if at_most(int(copies), size):
        return size
    require(not copies or not (has_rows(size) or axis == source.axis), "has a size that may be 0")
    return size if has_rows(size) else unknown((name, axis))


def _reshape(node: Node) -> Fact:
    return reshaped(node[0], node.sizes(1), node.attribute("allowzero"), node.proto.output[0])


def _flatten(node: Node) -> Fact:
    shape = node[0].shape
    axis = node.attribute("axis", 1)
    return reshaped(node[0], [product(shape[:axis]), product(shape[axis:])], True, node.proto.output[0])


def _squeeze(node: Node) -> Fact:
    source = node[0]
    axes = node.axes(1, node[0].rank)
    if not axes:
        require(all(isinstance(size, int) for size in source.shape), "drops whichever dimensions have size 1")
        axes = [axis for axis, size in enumerate(source.shape) if size == 1]
    require(source.axis not in axes, "needs a single row")
    return _moved(source, [size for axis, size in enumerate(source.shape) if axis not in axes], source.outer)


def _unsqueeze(node: Node) -> Fact:
    shape = list(node[0].shape)
    added = len(node.attribute("axes") or node.sizes(1))
    for axis in sorted(node.axes(1, len(shape) + added) or ()):
        shape.insert(axis, 1)
    return _moved(node[0], shape, node[0].outer)


def _transpose(node: Node) -> Fact:
    order = node.attribute("perm") or reversed(range(node[0].rank))
    return _moved(node[0], [node[0].shape[axis] for axis in order], node[0].outer)


def _expand(node: Node) -> Fact:
    rank = max(node[0].rank, len(node.sizes(1)))
    padded = [(1,) * (rank - len(shape)) + shape for shape in (node[0].shape, node.sizes(1))]
    return _moved(node[0], [broadcast(sizes) for sizes in zip(*padded, strict=True)], node[0].outer)


def _tile(node: Node) -> Fact:
    source = node[0]
    repeats = node.sizes(1)
    shape = [product(pair) for pair in zip(source.shape, repeats, strict=True)]
    return _moved(source, shape, 1 if source.axis is None else source.outer * repeats[source.axis])


def _constant_of_shape(node: Node) -> Fact:
    value = node.attribute("value")
    shape = node.sizes(0)
    if value is None:
        return Fact(onnx.TensorProto.FLOAT, shape)
    if value.data_type in (INT64, BOOL) and len(shape) == 1 and isinstance(shape[0], int) and shape[0] <= LONGEST:
        return Fact.of_elements(value.data_type, [int(onnx.numpy_helper.to_array(value).item())] * shape[0], 1)
    return Fact(value.data_type, shape)


def _slice(node: Node) -> Fact:
    source = node[0]
    shape = list(node[0].shape)
    starts = node.sizes(1)
    steps = (1,) * len(starts) if node.optional(4) is None else node.sizes(4)
    axes = node.axes(3, source.rank) or range(len(starts))
    for axis, start, end, step in zip(axes, starts, node.sizes(2), steps, strict=True):
        if start == 0 and step == 1 and (end == 2**63 - 1 or at_most(shape[axis], end)):
            continue
        require(not any(map(has_rows, (shape[axis], start, end, step))), "takes some of the rows, or counts them")
        length = _slice_length(shape[axis], start, end, step)
        shape[axis] = unknown(("slice", shape[axis], start, end, step)) if length is None else length
    return _moved(source, shape, source.outer)


def _slice_length(size: Size, start: Size, end: Size, step: Size) -> Size | None:
    def position(index: Size) -> Size | None:
        if index == 2**63 - 1:
            return size
        if at_most(0, index):
            return smaller(index, size)
        if at_most(index, -1):
            return larger(index + size, 0)
        return None

    first = position(start)
    stop = position(end)
    if first is None or stop is None or not isinstance(step, int) or step < 1:
        reverses_all = start == step == -1 and at_most(end, -size - 1)
        return size if reverses_all else None
    return (larger(stop - first, 0) + step - 1) // step


def _range(node: Node) -> Fact:
    if node[0].dtype != INT64:
        require(all(fact.role is Role.OWN and fact.axis is None for fact in node.given), "counts the rows")
        return Fact(node[0].dtype, (unknown(node.proto.output[0]),))
    (start,) = node.sizes(0)
    (limit,) = node.sizes(1)
    (step,) = node.sizes(2)
    count = quotient(limit - start, step) if at_most(1, step) else None
    if count is None or not at_most(0, count) or has_rows(start) or has_rows(step):
        require(not any(map(has_rows, (start, limit, step))), "counts the rows")
        return Fact(INT64, (unknown(("range", start, limit, step)),))
    if not has_rows(count):
        return Fact(INT64, (count,), interval=Interval(start, limit - step))
    stride = Fact(INT64, (count,)).width * step
    return Fact(INT64, (count,), role=Role.OFFSET, stride=stride, interval=Interval(start, start + stride - step))


SHAPING: dict[str, Callable[[Node], Fact]] = {
    "ConstantOfShape": _constant_of_shape,
    "Expand": _expand,
    "Flatten": _flatten,
    "Identity": lambda node: node[0],
    "Range": _range,
    "Reshape": _reshape,
    "Slice": _slice,
    "Squeeze": _squeeze,
    "Tile": _tile,
    "Transpose": _transpose,
    "Unsqueeze": _unsqueeze,
}
