"""Writes through views, to temporaries and to buffers that are state."""

from fuzzing.builder import Builder, Value
from fuzzing.patterns.layouts import sliced


def through_views(b: Builder) -> None:
    x = b.tensor(1, 2, 2, 3, 3, dtype=b.any_dtype())
    base = b.let(f"{x}.clone(memory_format=torch.contiguous_format)")
    b.keep(base)
    _write_and_read(b, base)


def state(b: Builder) -> None:
    buffer = b.constant([b.fixed_size() for _ in range(b.pick(0, 1, 2, 2, 3))], b.any_dtype(), state=True)
    if b.chance(0.5):
        b.let(f"{buffer} + {b.input(buffer.shape, buffer.dtype)}")
    _write_and_read(b, buffer)
    b.let(b.pick(f"{buffer}.clone()", f"{buffer} * {b.input(b.broadcastable(buffer.shape), buffer.dtype)}"))


def cache(b: Builder) -> None:
    """A KV cache that is written at positions which are given, or which a counter keeps."""
    heads = b.pick(1, 2)
    width = b.pick(2, 4)
    keys = b.constant((1, heads, 8, width), state=True)
    stored = b.constant((1, heads, 8, width), state=True)
    tokens = b.pick(1, 2)
    query = b.input((1, heads, tokens, width))
    if b.chance(0.5):
        positions = b.let(f"torch.arange({tokens}) + {b.input((1,), 'int64', low=0, high=6)}")
    else:
        counter = b.buffer("torch.zeros(1, dtype=torch.int64)", state=True)
        positions = b.let(f"torch.arange({tokens}) + {counter}")
        b.write(f"{counter}.add_({tokens})", counter)
    for buffer in (keys, stored):
        rows = b.input(query.shape)
        b.write(
            b.pick(f"{buffer}.index_copy_(2, {positions}, {rows})", f"{buffer}[:, :, {positions}] = {rows}"), buffer
        )
    mask = b.let(f"torch.arange(8) {b.usually('<=', '!=')} {positions}[:, None]")
    b.let(f"F.scaled_dot_product_attention({query}, {keys}, {stored}, {b.usually(mask, None)})")


def _write_and_read(b: Builder, base: Value) -> None:
    views = [base]
    for _ in range(b.pick(1, 2, 3)):
        for _ in range(b.pick(0, 1, 1, 2)):
            views.append(_view(b, b.pick(*views)))
        if b.chance(0.4):
            b.let(f"{b.pick(*views)} * 2")
        _write(b, b.pick(views[-1], b.pick(*views)), views)
    b.let(f"{b.pick(*views)} + 1")


def _view(b: Builder, x: Value) -> Value:
    if b.chance(0.4):
        return sliced(b, x)
    axis = b.axis(x)
    forms = [
        f"{x}.transpose({axis}, {b.axis(x)})",
        f"{x}.permute({b.permutation(x.rank)})",
        f"{x}.view(-1)",
        f"{x}.view(-1, {b.pick(1, 2)})",
        f"{x}.unsqueeze({axis})",
        f"{x}.diagonal({b.pick(0, 1, -1)})",
        f"{x}.narrow({axis}, 0, 1)",
        f"{x}.chunk(2, {axis})[{b.pick(0, -1)}]",
        f"{x}.unbind({axis})[0]",
        f"{x}.unfold({axis}, 2, 2)",
        f"{x}.detach()",
    ]
    return b.let(b.pick(*forms))


def _write(b: Builder, target: Value, views: list[Value]) -> None:
    operand = b.input(b.broadcastable(target.shape), target.dtype)
    mask = b.input(target.shape, "bool")
    forms = [
        f"{target}.{b.pick('add_', 'sub_', 'mul_', 'copy_')}({operand})",
        f"{target}.add_({operand}, alpha=2)",
        f"{target}[...] = {operand}",
        f"{target}.{b.pick('zero_()', 'fill_(3)', 'neg_()', 'relu_()', 'mul_(2)', 'clamp_(-1, 1)', 'tanh_()')}",
        f"{target}.masked_fill_({mask}, 2)",
        f"{target}[{mask}] = 1",
        f"{target}[{b.pick('0', '-1', '1:', '..., ::2', '[0]')}] {b.pick('=', '+=', '*=')} 3",
        f"{target}.add_({b.pick(*views)}.amax())",
        f"{target}.copy_({target}.flip({b.axis(target)}))",
        f"{target}[1:] = {target}[:-1].clone()",
    ]
    b.write(b.pick(*forms), target)


PATTERNS = {through_views: 5, state: 3, cache: 0.7}
