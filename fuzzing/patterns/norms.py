"""Norms, both as operators and spelled out."""

from fuzzing.builder import Builder, Value


def spelled_out(b: Builder) -> None:
    """Layer norm if the input is centred, and RMS norm if it is not."""
    source = b.tensor(1, 1, 2, 2, 2, 3, 3, 4)
    x = _residual(b, source) if b.chance(0.2) else source
    if x.dtype != "float32" and b.chance(0.5):
        x = b.let(f"{x}.float()")
    axes = b.usually(b.pick(-1, x.rank - 1), 0, b.axis(x), [-2, -1], [0, -1])
    is_centred = b.chance(0.45)
    uncentred = x
    if is_centred:
        mean = b.let(f"{x}.mean({b.usually(axes, b.axis(x))}, keepdim={b.usually(True, False)})")
        x = b.let(b.usually(f"{x} - {mean}", f"{mean} - {x}", f"{x} + {mean}"))
    squares = b.let(
        b.usually(
            b.pick(f"{x}.pow(2)", f"{x}.pow(2)", f"{x} * {x}"), f"{x}.pow(4)", f"{x}.abs()", f"{uncentred}.pow(2)"
        )
    )
    keepdim = b.usually(True, False) if b.chance(0.85) else False
    variance = b.let(f"{squares}.{b.usually('mean', 'sum')}({axes}, keepdim={keepdim})")
    epsilon = b.usually(b.number(b.pick(1e-5, 1e-6, 0.1), x), b.operand(x.shape[-1:], x.dtype, low=0.1, high=1))
    radicand = b.either_way(variance, "+", epsilon)
    numerator = b.usually(x, uncentred)
    divided = f"{numerator} / {radicand}.sqrt()"
    multiplied = b.pick(f"{numerator} * {radicand}.rsqrt()", f"{radicand}.rsqrt() * {numerator}")
    y = b.let(b.usually(b.pick(divided, divided, multiplied), f"{numerator} / ({variance}.sqrt() + {epsilon})"))
    if y.dtype != source.dtype:
        y = b.let(f"{y}.to(torch.{source.dtype})")
    if b.chance(0.85):
        y = b.either_way(y, "*", _channel_vector(b, y))
    if b.chance(0.7 if is_centred else 0.15):
        b.either_way(y, "+", _channel_vector(b, y))


def _channel_vector(b: Builder, x: Value) -> Value:
    last = x.shape[-1:]
    return b.operand(b.usually(last, (), (1,), (1, *last), (*last, 1), x.shape, (1,) * x.rank + last), x.dtype)


def _residual(b: Builder, x: Value) -> Value:
    if b.chance(0.4):
        x = b.either_way(x, "+", _channel_vector(b, x))
    return b.either_way(x, "+", b.operand(b.usually(x.shape, b.broadcastable(x.shape), x.shape[1:], (1, *x.shape[1:]))))


def layer_normed(b: Builder, x: Value) -> Value:
    shape = tuple(map(b.fixed, x.shape[-b.usually(1, 2) :]))
    weight = b.usually(b.constant(shape), None, b.input(shape))
    bias = b.usually(b.constant(shape), None)
    epsilon = b.pick(1e-5, 1e-12, 0.1)
    if b.chance(0.2):
        return b.let(f"F.rms_norm({x}, {shape}, {weight}, {epsilon})")
    return b.let(f"F.layer_norm({x}, {shape}, {weight}, {bias}, {epsilon})")


def skip_norm(b: Builder) -> None:
    y = layer_normed(b, _residual(b, b.tensor(1, 2, 3, 3, 3, 4)))
    if b.chance(0.3):
        b.either_way(y, b.pick("+", "*"), _channel_vector(b, y))


def embedding_norm(b: Builder) -> None:
    """The first layer of BERT: the sum of embeddings of words, positions and segments, and its norm."""
    batch = b.size()
    tokens = b.size()
    width = b.pick(4, 8)
    dtype = b.pick("int64", "int32")
    ids = b.input((batch, tokens), dtype, low=0, high=7)
    words = b.let(f"F.embedding({ids}, {b.constant((7, width))})")
    start = b.usually(0, 1, 2)
    counted = f"torch.arange({start}, {ids}.shape[1] + {start})"
    stored = f"{b.buffer(b.usually('torch.arange(12)[None]', 'torch.arange(12).flip(0)[None]'))}[:, :{ids}.shape[1]]"
    given = b.operand(b.pick((batch, tokens), (1, tokens)), low=0, high=12, dtype="int64")
    positions = b.let(b.pick(counted, f"{counted}.unsqueeze(0).expand_as({ids})", stored, f"{given} + 0"))
    total = b.either_way(words, "+", b.let(f"F.embedding({positions}, {b.constant((12, width))})"))
    if b.chance(0.6):
        segments = b.input(b.usually((batch, tokens), (1, tokens), (batch, 1)), dtype, low=0, high=2)
        total = b.either_way(total, "+", b.let(f"F.embedding({segments}, {b.constant((2, width))})"))
    layer_normed(b, total)


def batch_normed(b: Builder, x: Value) -> Value:
    channels = (b.fixed(x.shape[1]),)
    mean = b.constant(channels, x.dtype)
    variance = b.constant(channels, x.dtype, low=0.1, high=2)
    weight = b.usually(b.constant(channels, x.dtype), None, b.input(channels, x.dtype))
    bias = b.usually(b.constant(channels, x.dtype), None)
    return b.let(f"F.batch_norm({x}, {mean}, {variance}, {weight}, {bias}, False, 0.1, {b.pick(1e-5, 0.1)})")


def channel_norm(b: Builder) -> None:
    x = b.tensor(3, 4)
    channels = b.fixed(x.shape[1])
    affine = f"weight={b.pick(None, b.constant((channels,)))}, bias={b.pick(None, b.constant((channels,)))}"
    groups = b.pick(1, 2, channels)
    b.let(
        b.pick(f"F.group_norm({x}, {groups}, {affine})", f"F.instance_norm({x}, {affine})", f"F.normalize({x}, dim=1)")
    )


def large_flat_image(b: Builder) -> None:
    """A sum of many nearly equal numbers, which drifts if it is kept in float32."""
    side = b.pick(256, 512)
    patch = b.input((1, 2, 8, 8), "float32")
    x = b.let(f"F.pad({patch}, (0, {side - 8}, 0, {side - 8}), value={b.pick(0.1, 0.7, 3.3)})")
    norms = [f"F.group_norm({x}, {b.pick(1, 2)})", f"F.instance_norm({x})", f"F.layer_norm({x}, ({side}, {side}))"]
    pools = [f"F.adaptive_avg_pool2d({x}, 1)", f"{x}.mean((2, 3))", f"{x}.sum()", f"{x}.var((2, 3))"]
    b.let(b.pick(*(f"{norm}[..., :12, :12]" for norm in norms), *pools))


PATTERNS = {spelled_out: 9, skip_norm: 3, embedding_norm: 2, channel_norm: 2, large_flat_image: 0.4}
