"""Quantise-dequantise pairs around the operators that have integer kernels, and around those that they move through."""

from fuzzing.builder import Builder, Value
from fuzzing.patterns.convolutions import convolution_options, image, padded, pooled, resized
from fuzzing.patterns.elementwise import activate
from fuzzing.patterns.layouts import rearranged, reshaped, sliced


class _Quantizer:
    """Chooses scales as calibration would, and now and then odd ones."""

    def __init__(self, b: Builder) -> None:
        self._b = b
        self._dtype = b.pick("int8", "int8", "uint8")
        self._latest = ""
        self.scale = 1.0
        """The scale of the latest pair."""

    def pair(self, x: Value, same: bool = False) -> Value:
        """With `same`, it most often has the scale and the zero point of the pair before it."""
        b = self._b
        if same and b.usually(True, False):
            return b.let(f"rounded({x}, {self._latest})")
        dtype = b.usually(self._dtype, self._dtype, "int8", "uint8")
        largest = float(b.sample(x).abs().max()) or 1.0
        self.scale = float(f"{largest / 127 * b.usually(b.pick(1, 1, 2), 0.1, 10, 40):.2g}")
        zero = b.usually(b.pick(0, 0, 5, -20), -128, 127) + (128 if dtype == "uint8" else 0)
        lowest = b.usually("", "", ", -127") if dtype == "int8" and zero > -128 else ""
        self._latest = f"{self.scale}, {zero}, torch.{dtype}{lowest}"
        return b.let(f"rounded({x}, {self._latest})")

    def weight_and_bias(self, shape: tuple[int, ...], axis: int = 0) -> tuple[Value, Value | None]:
        """For the input that the latest pair gave. `axis` is that of the output's channels."""
        b = self._b
        channels = (shape[axis],)
        step = b.pick(0.004, 0.01, 0.004, 1e-5, 1e-8)
        if b.chance(0.5):
            dtype = b.usually("int8", "uint8")
            lowest = -127 if dtype == "int8" else 0
            levels = b.constant(shape, dtype, low=lowest, high=lowest + 255)
            weight = b.let(f"dequantized({levels}, {step}, {b.usually(0, 3) + (128 if dtype == 'uint8' else 0)})")
            bias_step = f"{self.scale * step * b.usually(1, 3)!r}, 0"
        else:
            axis = b.usually(axis, 0, 1)
            scales = b.constant((shape[axis],), "float32", low=step / 2, high=step)
            zeros = b.constant(scales.shape, "int64", low=0, high=b.usually(1, 5))
            levels = b.constant(shape, "int8", low=-127, high=128)
            weight = b.let(f"dequantized({levels}, {scales}, {zeros}, {axis})")
            bias_step = f"{scales} * {self.scale}, {zeros} * 0"
        match b.pick("none", "float", "float", "int32"):
            case "float":
                return weight, b.constant(channels, "float32", scale=b.pick(1, 1, 100, 1e6))
            case "int32":
                return weight, b.let(f"dequantized({b.constant(channels, 'int32', low=-9999, high=9999)}, {bias_step})")
        return weight, None


def network(b: Builder) -> None:
    quantizer = _Quantizer(b)
    x = quantizer.pair(image(b, "float32") if b.chance(0.65) else b.tensor(1, 2, 2, 3, dtype="float32"))
    for _ in range(b.pick(1, 1, 2, 3)):
        spatial = [_convolution, _convolution, _pool, _pool, _resize] if 3 <= x.rank <= 5 else []
        x = b.pick(_linear, _product, _arithmetic, _movement, _activation, _pair_in_a_row, *spatial)(b, quantizer, x)


def _finished(b: Builder, quantizer: _Quantizer, x: Value) -> Value:
    if b.chance(0.3):
        x = b.let(b.pick(f"{x}.relu()", f"F.relu6({x})", f"{x}.clamp(-0.5, 1.0)"))
    return quantizer.pair(x) if b.chance(0.85) else x


def _convolution(b: Builder, quantizer: _Quantizer, x: Value) -> Value:
    shape, options = convolution_options(b, x)
    weight, bias = quantizer.weight_and_bias(shape)
    return _finished(b, quantizer, b.let(f"F.conv{x.rank - 2}d({x}, {weight}, {bias}, {options})"))


def _linear(b: Builder, quantizer: _Quantizer, x: Value) -> Value:
    features = b.fixed(x.shape[-1] if x.rank else 1)
    if b.chance(0.7):
        weight, bias = quantizer.weight_and_bias((b.fixed_size(), features))
        return _finished(b, quantizer, b.let(f"F.linear({x}, {weight}, {bias})"))
    weight, bias = quantizer.weight_and_bias((features, b.fixed_size()), axis=1)
    scaled = f"torch.addmm({bias}, {x}, {weight}, beta={b.pick(1, 0.5)}, alpha={b.pick(1, 2)})"
    return _finished(b, quantizer, b.let(b.pick(f"{x} @ {weight} + {bias}", scaled) if bias else f"{x} @ {weight}"))


def _product(b: Builder, quantizer: _Quantizer, x: Value) -> Value:
    other = quantizer.pair(b.operand((*x.shape[-1:], *b.shape(b.pick(0, 1, 1))), "float32"))
    return _finished(b, quantizer, b.let(f"{x} @ {other}"))


def _arithmetic(b: Builder, quantizer: _Quantizer, x: Value) -> Value:
    other = quantizer.pair(b.operand(b.pick(x.shape, b.broadcastable(x.shape)), "float32"), same=b.chance(0.3))
    forms = [
        f"{x} {b.pick('+', '+', '*', '-')} {other}",
        f"{other} {b.pick('+', '*')} {x}",
        f"torch.cat([{x}, {other}], {b.axis(x)})",
        f"torch.where({b.input(x.shape, 'bool')}, {x}, {b.pick(other, 0.5, -100.0)})",
    ]
    return _finished(b, quantizer, b.let(b.pick(*forms)))


def _pool(b: Builder, quantizer: _Quantizer, x: Value) -> Value:
    return quantizer.pair(pooled(b, x), same=b.chance(0.7))


def _resize(b: Builder, quantizer: _Quantizer, x: Value) -> Value:
    return quantizer.pair(resized(b, x), same=True)


def _movement(b: Builder, quantizer: _Quantizer, x: Value) -> Value:
    y = b.pick(sliced, reshaped, rearranged, rearranged, padded)(b, x)
    return quantizer.pair(y, same=True) if b.chance(0.7) else y


def _activation(b: Builder, quantizer: _Quantizer, x: Value) -> Value:
    y = activate(b, x) if b.chance(0.6) else b.let(f"{x}.{b.pick('softmax', 'softmax', 'amax', 'mean')}({b.axis(x)})")
    return quantizer.pair(y, same=b.chance(0.3))


def _pair_in_a_row(b: Builder, quantizer: _Quantizer, x: Value) -> Value:
    return quantizer.pair(x, same=b.chance(0.2))


def per_channel(b: Builder) -> None:
    x = b.tensor(1, 2, 3, 4, dtype="float32")
    if b.chance(0.5):
        x = rearranged(b, x)
    axis = b.random.randrange(max(x.rank, 1))
    channels = [b.fixed(size) for size in x.shape[axis : axis + 1]]
    scales = b.constant(channels, "float32", low=0.01, high=0.1)
    zeros = b.constant(channels, "int64", low=0, high=b.pick(1, 9))
    y = b.let(f"rounded_channels({x}, {scales}, {zeros}, {axis})")
    y = b.pick(sliced, reshaped, rearranged, rearranged, activate)(b, y)
    if list(y.shape[axis : axis + 1]) == channels and b.chance(0.6):
        b.let(f"rounded_channels({y}, {scales}, {zeros}, {axis})")


def late_pair(b: Builder) -> None:
    """A pair after float work, which an optimiser may move back through it."""
    x = b.tensor(dtype="float32")
    _Quantizer(b).pair(b.pick(sliced, reshaped, rearranged, activate)(b, x))


PATTERNS = {network: 16, per_channel: 1.5, late_pair: 2}
