"""Gathers that may become slices or splits, and scatters."""

from itertools import pairwise

from fuzzing.builder import Builder, Size, Value


def by_range(b: Builder) -> None:
    x = b.tensor(1, 2, 3, dtype=b.any_dtype())
    axis = b.random.randrange(x.rank)
    size = f"{x}.shape[{axis}]"
    bounds = b.pick(
        size, f"1, {size}", f"0, {size}, 2", f"{size} - 1, -1, -1", f"-{size}, 0", f"-1, {size} - 1", "-2, 1"
    )
    positions = b.let(f"torch.arange({bounds}, dtype=torch.{b.usually('int64', 'int32')})")
    b.let(
        b.pick(
            f"{x}[{':, ' * axis}{positions}]",
            f"{x}[{':, ' * axis}{positions}]",
            f"{x}.index_select({axis}, {positions})",
        )
    )


def into_parts(b: Builder) -> None:
    """Several reads along one axis, which cover it exactly or nearly."""
    x = b.tensor(1, 2, 3, 4)
    axis = b.random.randrange(x.rank)
    size = b.fixed(x.shape[axis])
    cuts = sorted({0, size, *(b.random.randint(0, size) for _ in range(3))})
    spans = list(pairwise(cuts))
    b.random.shuffle(spans)
    parts = []
    for start, stop in b.usually(spans, spans[1:], [*spans, spans[0]]):
        index = b.usually(f"{start}:{stop}", f"{start}:{stop}:2", f"{start - size}:{stop}", f"{start}:{stop + 1}")
        if stop == start + 1:
            index = b.pick(index, f"{start}", f"{start}", f"{start - size}", f"[{start}]")
        parts.append(b.let(f"{x}[{':, ' * b.usually(axis, 0)}{index}]"))
    if b.chance(0.3):
        b.let(f"torch.cat([{', '.join(map(str, parts))}], {axis})")
    else:
        for part in parts:
            b.let(f"{part} * 2")


def gather(b: Builder) -> None:
    x = b.tensor(1, 2, 3, dtype=b.any_dtype())
    axis = b.random.randrange(x.rank)
    limit = _smallest(x.shape[axis])
    anywhere = b.operand(b.shape(b.pick(0, 1, 1, 2)), "int64", low=-limit, high=limit)
    along = b.operand(_with_size(x, axis, b.size()), "int64", low=0, high=limit)
    b.let(b.pick(f"{x}[{':, ' * axis}{anywhere}]", f"{x}.gather({axis}, {along})", f"{x}[{anywhere}, ..., {anywhere}]"))


def scatter(b: Builder) -> None:
    """Only the forms that combine their updates, since the result of the others is undefined if an index repeats."""
    x = b.tensor(1, 2, 3, dtype=b.pick(b.float_dtype, b.float_dtype, "int64"))
    axis = b.random.randrange(x.rank)
    count = b.size()
    limit = _smallest(x.shape[axis])
    updates = b.input(_with_size(x, axis, count), x.dtype)
    rows = b.operand((count,), "int64", low=0, high=limit)
    along = b.operand(updates.shape, "int64", low=0, high=limit)
    forms = [
        f"{x}.index_add({axis}, {rows}, {updates})",
        f"{x}.index_put(({rows},), {updates}, accumulate=True)",
        f"{x}.scatter_add({axis}, {along}, {updates})",
        f"{x}.scatter_reduce({axis}, {along}, {updates}, {b.pick('sum', 'amax', 'amin', 'prod')!r})",
    ]
    b.let(b.pick(*forms))


def crowded_scatter(b: Builder) -> None:
    """Enough updates of a few rows for a kernel to share them among its threads."""
    count = b.pick(20_000, 150_000)
    width = b.pick(1, 16, 16)
    dtype = b.pick("float32", "int64")
    x = b.input((4, width), dtype)
    rows = b.input((count,), "int64", low=0, high=4)
    updates = f"torch.ones_like({x}[:1]).expand({rows}.shape[0], -1)"
    forms = [
        f"{x}.index_put(({rows},), {updates}, accumulate=True)",
        f"{x}.index_put(({rows},), {updates}, accumulate=True)",
        f"{x}.index_add(0, {rows}, {updates})",
        f"{x}.scatter_add(0, {rows}[:, None].expand(-1, {width}), {updates})",
    ]
    # Whole numbers add up exactly in any order.
    b.let(b.pick(*forms).replace(f"{x}.", f"({x} * 0).", 1))


def _smallest(size: Size) -> int:
    return size if isinstance(size, int) else min(size)


def _with_size(x: Value, axis: int, size: Size) -> list[Size]:
    return [size if dim == axis else own for dim, own in enumerate(x.shape)]


PATTERNS = {by_range: 3, into_parts: 3, gather: 2, scatter: 2, crowded_scatter: 0.4}
