"""Rotary position embeddings, which turn pairs of channels by an angle that depends on the token's position."""

import itertools

import numpy as np

from torchless._compiler.fusions.patterns import attribute, cut_from, either_way, unreshaped, unscaled
from torchless._trace import Tensor, made_by, op


def rotary_by_halves(result: Tensor) -> Tensor | None:
    """`x * cos + cat(-second half, first half) * sin`, as Hugging Face's models have it."""
    for straight, crossed in either_way(result, "Add"):
        for (x, cos), (swapped, sin) in itertools.product(either_way(straight, "Mul"), either_way(crossed, "Mul")):
            parts = _joined_last(swapped)
            negated = made_by(parts[0], "Neg") if len(parts) == 2 else []
            if not negated:
                continue
            whole = _whole_of_halves(parts[1], negated[0])
            if whole is not None and whole.value is x.value and all(_repeats(t, x.shape[-1]) for t in (cos, sin)):
                half = x.shape[-1] // 2
                return _rotated(x, cos.narrow(-1, 0, half), sin.narrow(-1, 0, half), interleaved=False)
    return None


def rotary_by_parts(result: Tensor) -> Tensor | None:
    """`a * cos - b * sin` joined with `a * sin + b * cos`.

    `a` and `b` are the two halves of a tensor or, as in Llama, its even and odd channels.
    """
    parts = _joined_last(result)
    if len(parts) != 2:
        return None
    real, imaginary = map(unreshaped, parts)
    terms = made_by(real, "Sub")
    others = made_by(imaginary, "Add")
    if not terms or not others or real.ndim != 4:
        return None
    products = {frozenset(factor.value for factor in made_by(term, "Mul")) for term in others}
    for (a, cos), (b, sin) in itertools.product(*(either_way(term, "Mul") for term in terms)):
        if products != {frozenset((a.value, sin.value)), frozenset((b.value, cos.value))}:
            continue
        stacked = all(part.shape == (*real.shape, 1) for part in parts)
        x = _whole_of_pairs(a, b) if stacked else None
        if x is not None:
            rotated = _rotated(x, cos, sin, interleaved=True)
            return None if rotated is None else rotated.reshape([*a.shape, 2])
        concatenated = all(part.shape == real.shape for part in parts)
        x = _whole_of_halves(a, b) if concatenated else None
        if x is not None:
            return _rotated(x, cos, sin, interleaved=False)
    return None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor | None:
    """`x` has heads and tokens in either order, and the angles must be the same for all heads."""
    if x.ndim != 4 or max(cos.ndim, sin.ndim) > 4 or not isinstance(x.shape[3], int):
        return None
    width = x.shape[3]
    shapes = [(*[1] * (4 - table.ndim), *table.shape) for table in (cos, sin)]
    order = (1, 2) if x.shape[2] == 1 else (2, 1)  # the angles of a single token are the same along both
    head_axis = next((dim for dim in order if all(shape[dim] == 1 for shape in shapes)), None)
    if head_axis is None:
        return None
    heads = x.shape[head_axis]
    if not isinstance(heads, int):
        return None
    token_axis = 3 - head_axis
    batch = x.shape[0]
    tokens = x.shape[token_axis]
    for shape in shapes:
        broadcasts_x = (batch == 1 and shape[0] != 1) or (tokens == 1 and shape[token_axis] != 1)
        if shape[3] != width // 2 or broadcasts_x:
            return None
    cos, sin = (
        table.reshape([shape[0], shape[token_axis], shape[3]]).expand([batch, tokens, shape[3]])
        for table, shape in zip((cos, sin), shapes, strict=True)
    )
    if head_axis == 1 and not made_by(x, "Transpose"):
        return op.RotaryEmbedding(x, cos, sin, interleaved=interleaved, shape=x.shape)
    merged = x.transpose(head_axis, 2).reshape([batch, tokens, heads * width])
    rotated = op.RotaryEmbedding(merged, cos, sin, interleaved=interleaved, num_heads=heads, shape=merged.shape)
    return rotated.reshape([batch, tokens, heads, width]).transpose(head_axis, 2)


def _joined_last(tensor: Tensor) -> list[Tensor]:
    parts = made_by(tensor, "Concat")
    return parts if parts and attribute(tensor, "axis") == tensor.ndim - 1 else []


def _whole_of_halves(first: Tensor, second: Tensor) -> Tensor | None:
    """The tensor that has these as the two halves of its last dimension."""
    cuts = _cut_from_one(first, second)
    if cuts is None:
        return None
    source, front, back = cuts
    half = len(front)
    are_halves = front == range(half) and back == range(half, 2 * half) and source.shape[-1] == 2 * half
    return source if are_halves and first.ndim == source.ndim else None


def _whole_of_pairs(even: Tensor, odd: Tensor) -> Tensor | None:
    """The tensor that has these as its even and its odd channels."""
    cuts = _cut_from_one(unreshaped(even), unreshaped(odd))
    if cuts is None or even.shape != odd.shape:
        return None
    source, evens, odds = cuts
    width = source.shape[-1]
    whole = [*even.shape[:-1], 2 * even.shape[-1]]
    if not isinstance(width, int) or width % 2 != 0:
        return None
    alternate = evens == range(0, width, 2) and odds == range(1, width, 2)
    return source.reshape(whole) if alternate and source.numel == 2 * even.numel else None


def _cut_from_one(first: Tensor, second: Tensor) -> tuple[Tensor, range, range] | None:
    """The tensor that both are parts of along the last dimension, and the positions that each has in it."""
    first_cut = cut_from(first)
    second_cut = cut_from(second)
    if first_cut is None or second_cut is None:
        return None
    source, first_positions = first_cut
    other_source, second_positions = second_cut
    return (source, first_positions, second_positions) if source.value is other_source.value else None


def _repeats(table: Tensor, width: object) -> bool:
    """Whether the second half of each row is known to equal the first. The kernel takes only one half."""
    if table.shape[-1:] != (width,):
        return False
    if table.data is not None:
        first, second = np.split(table.data, 2, axis=-1)
        return np.array_equal(first, second)
    parts = _joined_last(table)
    if len(parts) == 2:
        return parts[0].value is parts[1].value
    source, _ = unscaled(table)
    if source is not table:
        return _repeats(source, width)
    node = table.value.producer()
    if node is None:
        return False
    inputs = made_by(table, node.op_type)
    match node.op_type:
        case "Cos" | "Sin" | "Cast" | "Reshape" | "Squeeze" | "Unsqueeze" | "Expand":
            return _repeats(inputs[0], width)
        case "Gather":
            return attribute(table, "axis") != inputs[0].ndim - 1 and _repeats(inputs[0], width)
        case "Slice":
            axes = inputs[3].data
            return axes is not None and table.ndim - 1 not in axes % table.ndim and _repeats(inputs[0], width)
    return False
