"""Layer and RMS norms over the last dimension. The bare norm is found first, and then takes in its weight and bias."""

from torchless._compiler.fusions.patterns import attribute, either_way, number
from torchless._ops.nn.normalization import parameter
from torchless._trace import Tensor, made_by, op


def bare_norm(result: Tensor) -> Tensor | None:
    """`x / sqrt(mean(x * x) + epsilon)`, where `x` may have been centred."""
    quotient = _quotient(result)
    radicand = made_by(quotient[1], "Sqrt") if quotient else []
    if not radicand:
        return None
    x = quotient[0]
    if x.shape != result.shape or not x.ndim or not isinstance(x.shape[-1], int):
        return None
    for mean, constant in either_way(radicand[0], "Add"):
        squares = _averaged(mean)
        epsilon = number(constant)
        if squares is None or epsilon is None or not _is_square_of(squares, x):
            continue
        ones = parameter(None, x.shape[-1:], 1)
        difference = made_by(x, "Sub")
        if difference:
            source, centre = difference
            averaged = _averaged(centre)
            if averaged is not None and averaged.value is source.value:
                return op.LayerNormalization(source, ones, axis=-1, epsilon=epsilon)
        return op.RMSNormalization(x, ones, axis=-1, epsilon=epsilon, shape=x.shape)
    return None


def weighted_norm(result: Tensor) -> Tensor | None:
    for norm, weight in either_way(result, "Mul"):
        for name in ("LayerNormalization", "RMSNormalization"):
            inputs = made_by(norm, name)
            if _can_take(norm, inputs, weight) and inputs[1].value is parameter(None, norm.shape[-1:], 1).value:
                return _with_inputs(name, norm, inputs[0], weight.flatten())
    return None


def shifted_norm(result: Tensor) -> Tensor | None:
    for norm, bias in either_way(result, "Add"):
        inputs = made_by(norm, "LayerNormalization")
        if _can_take(norm, inputs, bias):
            return _with_inputs("LayerNormalization", norm, *inputs, bias.flatten())
    return None


def _quotient(result: Tensor) -> list[Tensor]:
    """The dividend and divisor of `a / b` or `a * reciprocal(b)`. The list is empty if `result` is neither."""
    for dividend, factor in either_way(result, "Mul"):
        inverted = made_by(factor, "Reciprocal")
        if inverted:
            return [dividend, *inverted]
    return made_by(result, "Div")


def _can_take(norm: Tensor, inputs: list[Tensor], vector: Tensor) -> bool:
    """Whether `norm` has no bias yet, and `vector` has one element for each of its channels."""
    if len(inputs) != 2 or attribute(norm, "axis") != -1 or not isinstance(norm.shape[-1], int):
        return False
    return 0 < vector.ndim <= norm.ndim and vector.numel == vector.shape[-1] == norm.shape[-1]


def _with_inputs(name: str, norm: Tensor, *inputs: Tensor) -> Tensor:
    return op.several(name, *inputs, shapes=[norm.shape], axis=-1, epsilon=attribute(norm, "epsilon"))[0]


def _averaged(mean: Tensor) -> Tensor | None:
    """What `mean` is the mean of, along a last dimension that it keeps."""
    operands = made_by(mean, "ReduceMean")
    if len(operands) < 2:
        return None
    source, axes = operands[:2]
    if mean.ndim != source.ndim or not source.ndim:
        return None
    return source if number(axes) in (-1, source.ndim - 1) else None


def _is_square_of(squares: Tensor, x: Tensor) -> bool:
    power = made_by(squares, "Pow")
    if power:
        return power[0].value is x.value and number(power[1]) == 2 and squares.shape == x.shape
    return [factor.value for factor in made_by(squares, "Mul")] == [x.value, x.value]
