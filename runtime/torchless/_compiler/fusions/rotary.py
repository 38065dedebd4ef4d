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
            if len(parts) != 2 or not (negated := made_by(parts[0], "Neg")):
                continue
            whole = _whole_of_halves(parts[1], negated[0])
            if whole is not None and whole.value is x.value and all(_repeats(t, x.shape[-1]) for t in (cos, sin)):
                half = x.shape[-1] // 2
                return _rotated(x, cos.narrow(-1, 0, half), sin.narrow(-1, 0, half), interleaved=False)
    return None


def rotary_by_parts(result: Tensor) -> Tensor | None:
    """`a * cos - b * sin` beside `a * sin + b * cos`. They are the halves of `x`, or as in Llama, alternate in it."""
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
        if stacked and (x := _whole_of_pairs(a, b)) is not None:
            rotated = _rotated(x, cos, sin, interleaved=True)
            return None if rotated is None else rotated.reshape([*a.shape, 2])
        if all(part.shape == real.shape for part in parts) and (x := _whole_of_halves(a, b)) is not None:
            return _rotated(x, cos, sin, interleaved=False)
    return None


def _rotated(x: Tensor, cos: Tensor, sin: Tensor, interleaved: bool) -> Tensor | None:
    """`x` has heads and tokens in either order, and the angles must be the same for all heads."""
    if x.ndim != 4 or max(cos.ndim, sin.ndim) > 4 or not isinstance(width := x.shape[3], int):
        return None
    shapes = [(*[1] * (4 - table.ndim), *table.shape) for table in (cos, sin)]
    heads = next((dim for dim in (2, 1) if all(shape[dim] == 1 for shape in shapes)), None)
    if heads is None or not isinstance(count := x.shape[heads], int):
        return None
    batch = x.shape[0]
    tokens = x.shape[3 - heads]
    if any(s[3] != width // 2 or (batch == 1 != s[0]) or (tokens == 1 != s[3 - heads]) for s in shapes):
        return None
    cos, sin = (
        table.reshape([shape[0], shape[3 - heads], shape[3]]).expand([batch, tokens, shape[3]])
        for table, shape in zip((cos, sin), shapes, strict=True)
    )
    if heads == 1 and not made_by(x, "Transpose"):
        return op.RotaryEmbedding(x, cos, sin, interleaved=interleaved, shape=x.shape)
    merged = x.transpose(heads, 2).reshape([batch, tokens, count * width])
    rotated = op.RotaryEmbedding(merged, cos, sin, interleaved=interleaved, num_heads=count, shape=merged.shape)
    return rotated.reshape([batch, tokens, count, width]).transpose(heads, 2)


def _joined_last(tensor: Tensor) -> list[Tensor]:
    parts = made_by(tensor, "Concat")
    return parts if parts and attribute(tensor, "axis") == tensor.ndim - 1 else []


def _whole_of_halves(first: Tensor, second: Tensor) -> Tensor | None:
    if not (a := cut_from(first)) or not (b := cut_from(second)) or a[0].value is not b[0].value:
        return None
    half = len(a[1])
    fits = (a[1], b[1], a[0].shape[-1]) == (range(half), range(half, 2 * half), 2 * half) and first.ndim == a[0].ndim
    return a[0] if fits else None


def _whole_of_pairs(even: Tensor, odd: Tensor) -> Tensor | None:
    a, b = (cut_from(unreshaped(part)) for part in (even, odd))
    if not a or not b or a[0].value is not b[0].value or even.shape != odd.shape:
        return None
    width = a[0].shape[-1]
    whole = [*even.shape[:-1], 2 * even.shape[-1]]
    alternate = isinstance(width, int) and (a[1], b[1]) == (range(0, width, 2), range(1, width, 2)) and width % 2 == 0
    return a[0].reshape(whole) if alternate and a[0].numel == 2 * even.numel else None


def _repeats(table: Tensor, width: object) -> bool:
    """Whether the second half of each row is known to equal the first. The kernel takes only one."""
    if table.shape[-1:] != (width,):
        return False
    if table.data is not None:
        first, second = np.split(table.data, 2, axis=-1)
        return np.array_equal(first, second)
    if len(parts := _joined_last(table)) == 2:
        return parts[0].value is parts[1].value
    if (source := unscaled(table)[0]) is not table:
        return _repeats(source, width)
    node = table.value.producer()
    inputs = [] if node is None else made_by(table, node.op_type)
    match node and node.op_type:
        case "Cos" | "Sin" | "Cast" | "Reshape" | "Squeeze" | "Unsqueeze" | "Expand":
            return _repeats(inputs[0], width)
        case "Gather":
            return attribute(table, "axis") != inputs[0].ndim - 1 and _repeats(inputs[0], width)
        case "Slice":
            axes = inputs[3].data
            return axes is not None and table.ndim - 1 not in axes % table.ndim and _repeats(inputs[0], width)
    return False
