"""Convolutions, pools and resizes, with what is folded into them and the channel counts of blocked layouts."""

from fuzzing.builder import Builder, Value
from fuzzing.patterns.elementwise import activate
from fuzzing.patterns.norms import batch_normed

_CHANNELS = (1, 2, 3, 4, 4, 8, 12, 16, 16, 20, 32)


def image(b: Builder, dtype: str | None = None) -> Value:
    """A batch with a fixed number of channels, and most often two spatial axes."""
    dtype = dtype or b.float_dtype
    earlier = b.earlier(lambda value: value.rank == 4 and value.dtype == dtype and isinstance(value.shape[1], int))
    if earlier:
        return earlier
    sizes = [b.size() for _ in range(b.pick(1, 2, 2, 2, 2, 2, 2, 3))]
    margin = b.pick(0, 3)
    spatial = [size + margin if isinstance(size, int) else tuple(each + margin for each in size) for size in sizes]
    return b.input((b.pick(1, b.size()), b.pick(b.fixed_size(), *_CHANNELS), *spatial), dtype)


def convolution_options(b: Builder, x: Value) -> tuple[tuple[int, ...], str]:
    """The shape of a weight for `x`, and the arguments that follow the bias."""
    channels = b.fixed(x.shape[1])
    groups = b.pick(1, 1, 1, channels, 2 if channels % 2 == 0 else 1)
    filters = b.pick(channels, groups * b.pick(1, 2, 4), b.pick(*_CHANNELS) if groups == 1 else channels)
    side = b.pick(1, 1, 2, 3, 3)
    kernel = [b.usually(side, 1, 2) for _ in x.shape[2:]]
    stride = b.pick(1, 1, 2)
    padding = b.pick(0, side // 2, 1, "'same'" if stride == 1 else 2)
    return (filters, channels // groups, *kernel), f"{stride}, {padding}, {b.pick(1, 1, 1, 2)}, {groups}"


def convolved(b: Builder, x: Value) -> Value:
    shape, options = convolution_options(b, x)
    weight = b.usually(b.constant, b.input)(shape, scale=0.3)
    bias = b.pick(None, b.usually(b.constant, b.input)(shape[:1]))
    return b.let(f"F.conv{x.rank - 2}d({x}, {weight}, {bias}, {options})")


def padded(b: Builder, x: Value) -> Value:
    axes = b.usually(max(x.rank - 2, 1), 1, x.rank)
    amounts = [b.usually(b.pick(0, 1, 1, 2), -1) for _ in range(2 * axes)]
    options = b.usually("", ", value=1.5", ", mode='reflect'", ", mode='replicate'", ", mode='circular'")
    return b.let(f"F.pad({x}, {amounts}{options})")


def pooled(b: Builder, x: Value) -> Value:
    spatial = x.rank - 2
    kernel = b.pick(1, 2, 2, 3, 3)
    window = f"{kernel}, {b.pick(1, 2, 2, 3)}, {b.pick(0, kernel // 2)}"
    ceil_mode = f"ceil_mode={b.pick(True, False)}"
    average = f"F.avg_pool{spatial}d({x}, {window}, {ceil_mode}, count_include_pad={b.pick(True, True, False)})"
    maximum = f"F.max_pool{spatial}d({x}, {window}, {b.usually(1, 2)}, {ceil_mode})"
    adaptive = f"F.adaptive_{b.pick('avg', 'avg', 'max')}_pool{spatial}d({x}, {b.usually(1, 2)})"
    return b.let(b.pick(average, average, maximum, adaptive))


def resized(b: Builder, x: Value) -> Value:
    spatial = x.rank - 2
    linear = {1: "linear", 2: "bilinear"}.get(spatial, "trilinear")
    mode = b.pick("nearest", linear, linear, "bicubic" if spatial == 2 else "nearest")
    if b.chance(0.05):
        mode = "nearest-exact"  # seldom, since the TorchScript exporter has no ONNX for it
    factors = [b.pick(2.0, 2.0, 3.0, 1.0, 0.5, 1.5) for _ in range(spatial)]
    target = b.pick(f"scale_factor={factors}", "scale_factor=2.0", f"size={[b.pick(1, 4, 5, 8) for _ in factors]}")
    corners = "" if mode.startswith("nearest") else f", align_corners={b.pick(True, False)}"
    return b.let(f"F.interpolate({x}, {target}, mode={mode!r}{corners})")


def network(b: Builder) -> None:
    x = image(b)
    if b.chance(0.3):
        x = padded(b, x)
    earlier = [x]
    x = convolved(b, x)
    for _ in range(b.pick(1, 2, 2, 3, 5)):
        earlier.append(x)
        x = _next_layer(b, x, earlier)


def _next_layer(b: Builder, x: Value, earlier: list[Value]) -> Value:
    ones = (1,) * (x.rank - 2)
    same_shape = [value for value in earlier if value.shape == x.shape]
    match b.pick("affine", "affine", "norm", "activate", "activate", "residual", "convolve", "pool", "other"):
        case "affine":
            channels = b.pick((x.shape[1], *ones), (1, x.shape[1], *ones), ())
            shape = b.usually(
                channels, x.shape[-1:], (1,), (x.shape[1], 1), (x.shape[1], 1, *ones), (1, 1, x.shape[1], *ones)
            )
            return b.either_way(x, b.usually(b.pick("+", "*"), "-"), b.constant(shape))
        case "norm":
            return batch_normed(b, x)
        case "activate":
            return activate(b, x)
        case "residual":
            other = b.pick(*same_shape, b.input(b.usually(x.shape, b.broadcastable(x.shape))))
            return b.either_way(x, b.pick("+", "+", "*"), other)
        case "convolve":
            return convolved(b, x)
        case "pool":
            return pooled(b, x)
    if b.chance(0.3):
        return resized(b, x)
    forms = [
        f"torch.cat([{x}, {b.pick(*same_shape)}], {b.usually(1, 0, 2)})",
        f"{x} * F.adaptive_avg_pool{x.rank - 2}d({x}, 1).sigmoid()",
        f"{x}.movedim(1, -1)",
        f"{x}[:, {b.pick(':8', '1:', '::2')}]",
        f"F.prelu({x}, {b.constant(b.pick((1,), x.shape[1:2]))})",
    ]
    return b.let(b.pick(*forms))


def transposed_convolution(b: Builder) -> None:
    x = image(b)
    groups = b.usually(1, 2)
    filters = b.pick(b.fixed(x.shape[1]), 2, 3)
    weight = b.constant((x.shape[1], filters, *[b.pick(1, 2, 3)] * (x.rank - 2)), scale=0.3)
    bias = b.pick(None, b.constant((filters * groups,)))
    options = f"{b.pick(1, 2)}, {b.pick(0, 1)}, {b.usually(0, 1)}, {groups}, {b.usually(1, 2)}"
    y = b.let(f"F.conv_transpose{x.rank - 2}d({x}, {weight}, {bias}, {options})")
    _next_layer(b, y, [y])


def pad_and_pool(b: Builder) -> None:
    x = image(b)
    pooled(b, padded(b, x) if b.chance(0.7) else x)


def resize(b: Builder) -> None:
    resized(b, image(b))


PATTERNS = {network: 10, transposed_convolution: 1.5, pad_and_pool: 3, resize: 1}
