"""Changes of shape and order: chains that optimisers merge, and transposes that they push through other operators."""

from fuzzing.builder import Builder, Value
from fuzzing.patterns.convolutions import convolved, padded, pooled, resized
from fuzzing.patterns.elementwise import activate, reduced


def sliced(b: Builder, x: Value) -> Value:
    cuts = [":", ":", "1:", ":-1", "::2", "1::2", "-2:", ":1", "0:100", "-100:", "1:3", "0", "-1", "None"]
    index = ", ".join(b.pick(*cuts) for _ in range(b.random.randint(1, max(x.rank, 1))))
    return b.let(f"{x}[{b.pick('', '', '..., ')}{index}]")


def reshaped(b: Builder, x: Value) -> Value:
    sizes = [f"{x}.shape[{axis}]" for axis in range(x.rank)]
    shuffled = b.random.sample(sizes, x.rank)
    cut = b.random.randint(0, x.rank)
    targets = [
        [*sizes[:cut], "-1"],
        ["-1", *sizes[cut:]],
        [*shuffled[:cut], "-1"],
        shuffled,
        [*sizes[:cut], "1", *sizes[cut:]],
        [*sizes[:-1], "2", "-1"],
        [" * ".join(sizes[:cut]) or "1", *sizes[cut:]],
    ]
    forms = [
        *(f"{x}.reshape([{', '.join(target)}])" for target in targets),
        f"{x}.flatten({b.axis(x)})",
        f"{x}.unsqueeze({b.axis(x)})",
        f"{x}.unsqueeze({b.axis(x)})",
        *(f"{x}.squeeze({axis})" for axis, size in enumerate(x.shape) if size == 1),
    ]
    return b.let(b.pick(*forms))


def rearranged(b: Builder, x: Value) -> Value:
    axis = b.axis(x)
    grown = [b.pick(3, 1, -1) if size == 1 else -1 for size in x.shape]
    forms = [
        f"{x}.permute({b.permutation(x.rank)})",
        f"{x}.transpose({axis}, {b.axis(x)})",
        f"{x}.expand({b.pick([], [1], [2]) + grown})",
        f"{x}.repeat({[b.pick(1, 1, 2, 3) for _ in range(x.rank + b.pick(0, 0, 1))]})",
        f"{x}.flip({axis})",
        f"{x}.roll({b.pick(1, -1, 2)}, {axis})",
        f"{x}.repeat_interleave(2, {axis})",
        f"torch.{b.pick('cat', 'cat', 'stack')}([{x}, {b.pick(x, b.operand(x.shape, x.dtype))}], {axis})",
        f"torch.cat([{x}], {axis})",
        f"{x}.chunk(2, {axis})[{b.pick(0, -1)}]",
        f"{x}.{b.pick('tril', 'triu')}({b.pick(-1, 0, 1)})",
    ]
    return b.let(b.pick(*forms))


def chain(b: Builder) -> None:
    x = b.tensor(dtype=b.any_dtype())
    steps = b.pick([sliced], [reshaped], [sliced, reshaped, rearranged], [reshaped, rearranged])
    for _ in range(b.pick(1, 2, 3, 4)):
        x = b.pick(*steps)(b, x)


def between_transposes(b: Builder) -> None:
    x = b.tensor(2, 3, 3, 4, 4, 4, dtype=b.usually(b.float_dtype, b.any_dtype()))
    channels_first = [0, x.rank - 1, *range(1, x.rank - 1)]
    order = b.pick(channels_first, b.permutation(x.rank))
    y = b.let(f"{x}.permute({order})")
    for _ in range(b.pick(1, 1, 2, 3)):
        spatial = [resized, resized, resized, pooled, convolved] if 3 <= y.rank <= 5 else []
        y = b.pick(sliced, reshaped, rearranged, reduced, reduced, padded, activate, _combined, _combined, *spatial)(
            b, y
        )
    inverse = [order.index(axis) for axis in range(x.rank)]
    if b.chance(0.85):
        b.let(f"{y}.permute({b.usually(inverse, order) if y.rank == x.rank else b.permutation(y.rank)})")


def _combined(b: Builder, x: Value) -> Value:
    """With an operand that is transposed too, or that broadcasts."""
    if b.chance(0.5):
        other = b.operand(b.broadcastable(x.shape), x.dtype)
    else:
        order = b.permutation(x.rank)
        source = b.operand([x.shape[order.index(axis)] for axis in range(x.rank)], x.dtype)
        other = b.let(f"{source}.permute({order})")
    return b.let(b.pick(f"{x} + {other}", f"{other} - {x}", f"{x} * {other}", f"torch.where({x} > 0, {other}, {x})"))


def space_to_depth(b: Builder) -> None:
    x = b.input((b.size(), b.pick(1, 3, 4), b.pick(2, 4, 6), b.pick(2, 4, 6)))
    corners = [(0, 0), (0, 1), (1, 0), (1, 1)]
    chosen = b.usually(b.pick(corners, b.random.sample(corners, 4)), corners[:3], b.random.choices(corners, k=4))
    parts = ", ".join(f"{x}[..., {row}::2, {column}::2]" for row, column in chosen)
    y = b.let(b.pick(f"torch.cat([{parts}], {b.usually(1, 0, 2)})", f"F.pixel_unshuffle({x}, 2)"))
    if b.chance(0.3):
        b.let(f"F.pixel_shuffle({y}, 2)")


PATTERNS = {chain: 6, between_transposes: 10, space_to_depth: 1}
