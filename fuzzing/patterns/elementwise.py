"""Activations, arithmetic, casts and reductions, with the no-ops and repeats that optimisers remove."""

import math

from fuzzing.builder import FLOATS, INTEGERS, Builder, Value

_ACTIVATIONS = [
    "{}.relu()",
    "{}.relu()",
    "{}.sigmoid()",
    "{}.tanh()",
    "F.relu6({})",
    "F.leaky_relu({}, 0.2)",
    "F.leaky_relu({}, -1.5)",
    "F.hardsigmoid({})",
    "F.hardswish({})",
    "F.hardtanh({}, -0.5, 2.0)",
    "{}.clamp(min=0.25)",
    "{}.clamp(max=-0.25)",
    "F.elu({}, 0.7)",
    "F.selu({})",
    "F.softplus({})",
    "F.softsign({})",
    "F.silu({})",
    "F.gelu({})",
    "F.gelu({}, approximate='tanh')",
]
_UNARY = [
    "-{}",
    "{}.abs()",
    "{}.sign()",
    "{}.floor()",
    "{}.round()",
    "{}.sin()",
    "{}.exp()",
    "{}.square()",
    "{}.abs().sqrt()",
]
_BINARY = ["{} + {}", "{} - {}", "{} * {}", "torch.maximum({}, {})", "torch.minimum({}, {})", "{} > {}", "{} == {}"]
_DIVISIONS = ["{} / {}", "{} // {}", "{} % {}", "torch.div({}, {}, rounding_mode='trunc')", "torch.fmod({}, {})"]


def activate(b: Builder, x: Value) -> Value:
    return b.let(b.pick(*_ACTIVATIONS).format(x))


def scaled(b: Builder, x: Value) -> Value:
    factor = b.number(b.pick(0.5, 0.125, 3.0, -2.0, 1.0, 0.3), x)
    return b.let(
        b.usually(b.pick(f"{x} * {factor}", f"{factor} * {x}", f"{x} / {factor}"), f"{factor} / ({x}.abs() + 1)")
    )


def unary(b: Builder) -> None:
    x = b.tensor(dtype=b.any_dtype())
    b.let(b.pick(*_UNARY, *_ACTIVATIONS).format(x))


def binary(b: Builder) -> None:
    x = b.tensor(dtype=b.any_dtype())
    other = b.operand(b.broadcastable(x.shape), b.usually(x.dtype, b.any_dtype()))
    operands = b.pick((x, other), (other, x), (x, b.pick(2, -3, 0.5)))
    b.let(b.pick(*_BINARY).format(*operands))


def division(b: Builder) -> None:
    x = b.tensor(dtype=b.pick(b.float_dtype, "int64", "int32"))
    low, high = b.pick((1, 6), (-6, -1))
    divisor = b.operand(b.broadcastable(x.shape), x.dtype, low=low, high=high)
    if b.chance(0.3):
        b.either_way(b.let(f"{b.number(b.usually(1, 2), x)} / {divisor}"), "*", x)
    else:
        b.let(b.pick(*_DIVISIONS).format(x, b.pick(divisor, 3, -2)))


def gelu(b: Builder) -> None:
    x = b.tensor()
    if b.chance(0.4):
        x = b.either_way(x, "+", b.constant(b.usually(x.shape[-1:], (1,), (), x.shape[-2:], (*x.shape[-1:], 1))))
    if b.chance(0.2):
        b.let(f"F.gelu({x}, approximate={b.pick('none', 'tanh')!r})")
        return
    curve = _erf_curve(b, x) if b.chance(0.5) else _tanh_curve(b, x)
    shifted = b.either_way(curve, "+", b.number(b.usually(1.0, 2.0, 1.001), x))
    factors = [b.usually(x, b.input(x.shape)), b.number(b.usually(0.5, 0.501, -0.5), x), shifted]
    b.random.shuffle(factors)
    b.either_way(b.let(f"{factors[0]} * {factors[1]}"), "*", factors[2])


def _erf_curve(b: Builder, x: Value) -> Value:
    root = b.usually(math.sqrt(2), 1.41, 1.5, 2.0)
    return b.let(b.pick(f"torch.erf({x} / {b.number(root, x)})", f"torch.erf({x} * {b.number(1 / root, x)})"))


def _tanh_curve(b: Builder, x: Value) -> Value:
    cubic = b.number(b.usually(0.044715, 0.045, 0.1), x)
    root = b.number(b.usually(math.sqrt(2 / math.pi), 0.8, 1.0), x)
    if b.chance(0.5):
        cube = b.let(b.usually(b.pick(f"{x}.pow(3)", f"{x} * {x} * {x}"), f"{x}.pow(2)", f"{x}.pow(5)"))
        inner = b.either_way(b.either_way(x, "+", b.either_way(cube, "*", cubic)), "*", root)
    else:
        polynomial = b.let(f"{b.number(b.usually(1.0, 2.0), x)} + {cubic} * {x} * {x}")
        inner = b.either_way(b.either_way(x, "*", root), "*", polynomial)
    return b.let(f"{inner}.tanh()")


def quick_gelu(b: Builder) -> None:
    x = b.tensor()
    factor = b.usually(b.number(b.pick(1.702, 1.0, -2.0, 0.0), x), b.constant(x.shape[-1:]))
    argument = b.pick(x, b.either_way(x, "*", factor))
    gate = b.let(b.usually(f"{argument}.sigmoid()", f"F.hardsigmoid({argument})", f"{argument}.tanh()"))
    b.either_way(b.usually(x, argument, b.input(x.shape)), "*", gate)


def clips(b: Builder) -> None:
    x = b.tensor(dtype=b.any_dtype())
    bounds = (-2, -1, 0, 1, 3) if x.dtype in INTEGERS else (-1.0, -0.5, 0.0, 0.5, 6.0)
    for _ in range(b.pick(2, 2, 3)):
        low = b.number(b.pick(*bounds), x)
        high = b.number(b.pick(*bounds), x)
        x = b.let(b.pick(f"{x}.relu()", f"{x}.clamp({low}, {high})", f"{x}.clamp(min={low})", f"{x}.clamp(max={high})"))


def casts(b: Builder) -> None:
    x = b.tensor(dtype=b.any_dtype())
    first = x.dtype
    if x.dtype in FLOATS:
        x = b.let(f"({x} * {b.pick(1, 30)}).clamp(-100, 100)")
    for dtype in [*(b.pick(*FLOATS, *INTEGERS, "bool") for _ in range(b.pick(1, 1, 2))), b.pick(first, "float32")]:
        if x.dtype in FLOATS and dtype in INTEGERS:
            # A float that an integer type cannot hold has no defined conversion.
            x = b.let(f"{x}.clamp({0 if dtype == 'uint8' else -100}, 100)")
        x = b.let(f"{x}.to(torch.{dtype})")
        if b.chance(0.2):
            x = b.let(b.pick(f"{x} + {x}", f"{x}.unsqueeze(0)", f"{x}.transpose(0, -1)"))


def not_where(b: Builder) -> None:
    x = b.tensor(dtype=b.any_dtype())
    mask = b.pick(b.operand(b.broadcastable(x.shape), "bool"), f"({x} > 0)")
    inverse = b.let(b.usually(f"~{mask}", f"~~{mask}", f"{mask}.logical_not()", f"{mask} ^ True"))
    for _ in range(b.pick(1, 1, 2)):
        other = b.operand(b.broadcastable(x.shape), x.dtype)
        forms = [f"torch.where({inverse}, {x}, {other})", f"{x}.masked_fill({inverse}, 1)", f"{inverse} & ({x} < 1)"]
        b.let(b.pick(*forms))


def no_op(b: Builder) -> None:
    x = b.tensor(dtype=b.any_dtype())
    zero = b.number(b.usually(0, 1e-3), x)
    one = b.number(b.usually(1, 1.001, -1), x)
    zeros = b.buffer(f"torch.zeros({b.pick((1,), (1, 1, 1), (2,) + (1,) * x.rank)}, dtype=torch.{x.dtype})")
    arithmetic = [f"{x} + {zero}", f"{zero} + {x}", f"{x} - {zero}", f"{zero} - {x}", f"{x} * {one}", f"{x} / {one}"]
    others = [f"{x} + {zeros}", f"{x} * {zero}", f"{x} ** {one}", f"F.dropout({x}, 0.5, False)", f"{x}.clone()"]
    result = b.let(b.pick(*arithmetic, *others))
    if b.chance(0.6):
        b.let(f"{result} + {result}")


def near_repeats(b: Builder) -> None:
    """Two computations that are the same, or differ in one attribute or in the type or shape of a constant."""
    x = b.tensor()
    forms = [
        lambda: f"{x}.softmax({b.axis(x)})",
        lambda: f"{x}.sum({b.axis(x)}, keepdim={b.pick(True, False)})",
        lambda: f"F.leaky_relu({x}, {b.pick(0.1, 0.1001, -0.1)})",
        lambda: f"{x}.cumsum({b.axis(x)})",
        lambda: f"{x} * {b.number(b.pick(2.0, 2.001), x)}",
        lambda: f"{x} - {b.buffer(f'torch.arange(4.0).reshape({b.pick((4,), (4, 1), (2, 2), (1, 4))})')}",
        lambda: f"torch.full_like({x}, {b.pick(1, 2)}, dtype=torch.{b.pick('int32', 'int64', 'float32')}) + {x}",
    ]
    form = b.pick(*forms)
    for _ in range(b.pick(2, 3)):
        b.let(f"{b.let(form())} + 1")


def constant_folding(b: Builder) -> None:
    x = b.tensor(1, 2, 3)
    constant = b.constant(b.broadcastable(x.shape), b.any_dtype())
    size = f"{x}.shape[{b.axis(x)}]"
    forms = [
        *(form.format(constant) for form in b.random.sample(_UNARY, 3)),
        b.pick(*_DIVISIONS).format(constant, b.pick(3, -2)),
        f"{constant}.cumsum(-1)",
        f"{constant} * {size}",
        f"{constant} + ({size} - 5) // 2",
        f"{constant} + ({size} - 7) % 3",
        f"{constant} / {size} ** 0.5",
        f"torch.arange({x}.shape[-1]) - {size}",
        f"torch.ones({x}.shape[-1], {x}.shape[-1]).tril({b.pick(-1, 0, 1)}).sum(0)",
    ]
    b.either_way(x, b.pick("+", "*"), b.let(b.pick(*forms)))


def reduced(b: Builder, x: Value) -> Value:
    axis = b.axis(x)
    axes = b.pick(axis, axis, sorted(b.permutation(x.rank)[:2]) or 0)
    keepdim = f"keepdim={b.pick(True, False)}"
    forms = [
        f"{x}.{b.pick('sum', 'mean', 'logsumexp') if x.dtype in FLOATS else 'sum'}({axes}, {keepdim})",
        f"{x}.{b.pick('sum', 'mean', 'amax', 'amin')}({axes}, {keepdim})",
        f"{x}.{b.pick('argmax', 'argmin', 'prod', 'any', 'all')}({axis}, {keepdim})",
        f"{x}.{b.pick('sum', 'mean', 'max', 'min', 'argmax')}()",
        f"{x}.var({axes}, unbiased={b.pick(True, False)}, {keepdim})",
        f"{x}.norm({b.pick(1, 2)}, {axes}, {keepdim})",
        f"{x}.{b.pick('softmax', 'log_softmax', 'cumsum')}({axis})",
        f"{x}.sort({axis}, descending={b.pick(True, False)})[0]",
    ]
    return b.let(b.pick(*forms))


def reduction(b: Builder) -> None:
    reduced(b, b.tensor(dtype=b.any_dtype()))


PATTERNS = {
    unary: 2,
    binary: 3,
    division: 2,
    gelu: 4,
    quick_gelu: 2,
    clips: 2,
    casts: 3,
    not_where: 2,
    no_op: 2,
    near_repeats: 2,
    constant_folding: 2,
    reduction: 3,
}
