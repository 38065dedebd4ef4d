from functools import partial

import torch
import torch.nn.functional as F
from torch import special
from torch.export import Dim

from conformance.case import Case, bools, extremes, floats, ints, uniform

DOUBLE, HALF = torch.float64, torch.float16
ROWS = [{0: Dim.DYNAMIC}]
GAIN = floats(4)


def each(*functions):
    return lambda *inputs: [function(*inputs) for function in functions]


def pairs(values):
    """Operands that broadcast to every pair."""
    return values[:, None], values


def wide_range(dtype):
    return torch.cat([extremes(dtype), floats(20, dtype=dtype), floats(20, dtype=dtype, scale=10)])


def nonzero(values):
    return values[values != 0]


def in_place(x, y):
    x = x.clone().pow_(2).pow_(y).floor_divide_(y).clamp_(max=3).add_(1).polygamma_(2)
    return x, y.clone().lt_(x), y.clone().logical_and_(x)


def write_through_bits(x):
    x = x.clone()
    x.view(torch.int32).bitwise_and_(2**31 - 1)
    return x


def norm_by_hand(x, dim, power=2):
    centred = x - x.mean(dim, keepdim=True)
    return (
        centred / (centred.pow(power).mean(dim, keepdim=True) + 1e-5).sqrt() * GAIN + GAIN,
        x * (x.pow(power).mean(dim, keepdim=True) + 1e-5).rsqrt() * GAIN,
    )


quotients = each(partial(torch.div, rounding_mode="trunc"), torch.floor_divide, torch.remainder, torch.fmod)
comparisons = each(torch.eq, torch.ne, torch.lt, torch.le, torch.gt, torch.ge)
extrema = each(torch.maximum, torch.minimum, torch.fmax, torch.fmin, torch.max, torch.min)
classes = each(torch.isnan, torch.isinf, torch.isposinf, torch.isneginf, torch.isfinite, torch.isreal, torch.nan_to_num)
roundings = each(torch.floor, torch.ceil, torch.trunc, torch.round, torch.sign, torch.abs, torch.neg, torch.signbit)
shifts = each(torch.bitwise_left_shift, torch.bitwise_right_shift)
exponentials = each(torch.exp, torch.exp2, torch.expm1, torch.log, torch.log2, torch.log10, torch.log1p, torch.sigmoid)
circular = each(torch.sin, torch.cos, torch.tan, torch.asin, torch.acos, torch.atan, torch.sinc)
hyperbolic = each(torch.sinh, torch.cosh, torch.tanh, torch.asinh, torch.acosh, torch.atanh)
binary = each(torch.atan2, torch.hypot, torch.copysign, torch.logaddexp, torch.logaddexp2, torch.xlogy, special.xlog1py)
rectifiers = each(F.relu, F.relu6, F.hardtanh, F.leaky_relu, F.rrelu, F.hardsigmoid, F.hardshrink, F.softshrink)
smooth = each(F.elu, F.selu, F.celu, F.silu, F.mish, F.hardswish, F.softplus, F.logsigmoid)
errors = each(torch.erf, torch.erfc, special.erfcx, special.ndtr, special.log_ndtr, torch.erfinv, special.ndtri)
gammas = each(torch.lgamma, torch.digamma, partial(torch.mvlgamma, p=3))
bessels = each(torch.i0, special.i0e, special.i1, special.i1e)
incomplete_gammas = each(torch.igamma, torch.igammac)

CASES = [
    Case(
        "sums", lambda x, y: (x.add(y, alpha=2), x.subtract(y, alpha=3), 2 - x, x * y), floats(2, 3), ints(3), pte=True
    ),
    Case("sums-of-bools", each(torch.add, torch.mul, torch.maximum, torch.lt), *pairs(torch.tensor([True, False]))),
    Case("sums-wrap", each(torch.add, torch.sub, torch.mul, lambda x, _: -x), *pairs(extremes(torch.uint8))),
    Case("identities-promote", lambda x: (x + 0.0, x - 0, x * 1.0, x / 1, x**1.0), ints(3)),
    Case("near-identities", lambda x: ((x + 1e-60).log(), (x * (1 + 1e-8)).frac()), torch.tensor([0, 1.0]).double()),
    Case("addcmul", each(partial(torch.addcmul, value=2), torch.addcdiv), floats(2, 3), floats(3), floats(2, 1)),
    Case("lerp", lambda x, y, w: (x.lerp(y, w), x.lerp(y, 0.3), x.lerp(y * 1e-9, 1.0) * 1e9), *floats(3, 8)),
    Case(
        "sizes-as-scalars",
        lambda x: (
            x / x.shape[0],
            x // x.shape[0],
            x % x.shape[0],
            x ** x.shape[0],
            x.clamp(1, x.shape[0]),
            x << x.shape[0],
            x > x.shape[0],
        ),
        ints(3),
        dynamic=ROWS,
        also=[(ints(5),), (ints(1),)],
    ),
    Case("roundings", roundings, wide_range(torch.float32), pte=True),
    Case("roundings-int", roundings, extremes(torch.int16)),
    Case("round-decimals", lambda x: (x.round(decimals=2), x.round(decimals=-1), x.frac()), floats(9, scale=30)),
    Case("trunc-keeps-negative-zero", lambda x: 1 / x.trunc(), torch.tensor([-0.5, -0.0, 0.0, 0.5])),
    Case("steps", lambda x: (x.angle(), x.heaviside(x + 2), x.deg2rad(), x.rad2deg()), extremes()),
    Case("quotients", quotients, *pairs(extremes())),
    Case("quotients-half", quotients, floats(40, 1, dtype=HALF, scale=9), floats(40, dtype=HALF)),
    Case("quotients-agree-with-remainder", lambda x: quotients(x, 0.1), torch.arange(-3.0, 4).double()),
    Case("quotients-int", quotients, ints(9, 1), nonzero(ints(9)), pte=True),
    Case("quotients-are-exact", quotients, extremes(torch.int64)[1:, None], nonzero(extremes(torch.int64))),
    Case("quotients-uint8", quotients, extremes(torch.uint8)[:, None], nonzero(extremes(torch.uint8))),
    Case("quotients-of-one", lambda x: [q * x for q in quotients(torch.tensor(1), x)], nonzero(ints(9))),
    Case("lowest-by-minus-one", lambda x, y: (x // y, x // -1, x % y), extremes(torch.int32), torch.tensor(-1)),
    Case(
        "floor-divide-by-zero", torch.floor_divide, ints(2), torch.tensor([1, 2]), invalid=[(ints(2), torch.arange(2))]
    ),
    Case("remainder-by-zero", torch.remainder, ints(2), torch.tensor([1, 2]), invalid=[(ints(2), torch.arange(2))]),
    Case(
        "nothing-divided-by-zero",
        torch.floor_divide,
        ints(2),
        torch.tensor(2),
        dynamic=[*ROWS, None],
        also=[(ints(0), torch.tensor(0))],
    ),
    Case("gcd", each(torch.gcd, torch.lcm), *pairs(torch.tensor([0, 1, -1, 12, -18, 127, 89, 55], dtype=torch.int8))),
    Case("gcd-dynamic", lambda x: x.gcd(x + 6), ints(3), dynamic=ROWS, also=[(ints(7),), (ints(0),)]),
    Case("pow-constants", lambda x: [x**n for n in (0, 1, 2, 3, 0.5, -0.5, -1, -2, 1.7)], extremes(), pte=True),
    Case("pow-tensors", each(torch.pow, torch.float_power), *pairs(extremes())),
    Case("pow-int-is-exact", lambda x: (x**39, x**0, x.square(), 3**x, x**0.5), torch.tensor([3, -3, 0, 39, 70])),
    Case("pow-int-tensors", torch.pow, *pairs(extremes(torch.int32))),
    Case("square-bool", torch.square, bools(4)),
    Case("norm-by-hand", partial(norm_by_hand, dim=-1), floats(2, 4, 4)),
    Case("norm-by-hand-over-channels", partial(norm_by_hand, dim=1), floats(2, 4, 4)),
    Case("norm-by-hand-fourth-power", partial(norm_by_hand, dim=-1, power=4), floats(2, 4, 4)),
    Case("comparisons", comparisons, *pairs(extremes()), pte=True),
    Case("comparisons-round-the-scalar", lambda x: comparisons(x, 0.1), torch.tensor([0.1, 0.2], dtype=HALF)),
    Case("comparisons-int-and-float", lambda x: comparisons(x, 1.5), ints(9)),
    Case("extrema", extrema, *pairs(extremes())),
    Case("extrema-half", extrema, *pairs(extremes(HALF))),
    Case("extrema-int64", extrema, *pairs(extremes(torch.int64))),
    Case("classes", classes, extremes()),
    Case("classes-bfloat16", classes, extremes(torch.bfloat16)),
    Case("classes-int", classes, ints(3)),
    Case("nan-to-num", partial(torch.nan_to_num, nan=torch.inf, posinf=2, neginf=-3), extremes()),
    Case("isclose", each(torch.isclose, partial(torch.isclose, rtol=0.5, equal_nan=True)), *pairs(extremes())),
    Case("isclose-int", partial(torch.isclose, rtol=0.2, atol=1), *pairs(ints(9))),
    Case(
        "where",
        lambda c, x: (c.where(c, ~c), x.where(c, 0.5), torch.where(c, 2, x), torch.where(~c, 1, 2.5)),
        bools(2, 1),
        ints(3, dtype=torch.int16),
        pte=True,
    ),
    Case(
        "masked-fill", lambda x, m: (x.masked_fill(m, -torch.inf), x.masked_fill(~m, x[0, 0])), floats(2, 3), bools(3)
    ),
    Case("masked-fill-keeps-dtype", lambda x, m: x.masked_fill(m, 2.7), ints(4), bools(4)),
    Case(
        "clamp",
        lambda x: (x.clamp(-1, 2), x.clamp(2, -1), x.clamp(min=0), x.clamp_max(1), x.clip(torch.nan, 1)),
        extremes(),
    ),
    Case("clamp-tensors", torch.clamp, extremes()[:, None, None], *pairs(extremes())),
    Case("clamp-int", lambda x: (x.clamp(-2, 3), x.clamp(0.5), x.relu(), F.hardtanh(x, -2.5, 2.5)), ints(9)),
    Case("clamp-after-relu", lambda x: (x.relu().clamp(-3, -1), (-x).relu().clamp(0.5, 1)), floats(9)),
    Case("logic", each(torch.logical_and, torch.logical_or, torch.logical_xor), extremes(HALF)[:, None], ints(9)),
    Case("bits", lambda x, y: (x & y, x | 3, x ^ y, ~x, (x > 0) & True), ints(9, dtype=torch.int8), ints(9)),
    Case("shifts", shifts, extremes(torch.int64)[:, None], torch.tensor([-1, 0, 1, 31, 62, 63, 64])),
    Case("shifts-uint8", shifts, extremes(torch.uint8)[:, None], torch.arange(10, dtype=torch.uint8)),
    Case("shifts-by-constants", lambda x: (x << 3, x >> 3, x >> 7, x << 8, 1 << x), extremes(torch.int8)),
    *(
        Case(f"{name}-{str(dtype).removeprefix('torch.')}", function, wide_range(dtype))
        for name, function in {
            "exponentials": exponentials,
            "circular": circular,
            "hyperbolic": hyperbolic,
            "rectifiers": rectifiers,
            "smooth-activations": smooth,
            "error-functions": errors,
            "gammas": gammas,
            "bessels": bessels,
        }.items()
        for dtype in (torch.float32, DOUBLE)
    ),
    Case("binary-functions", binary, *pairs(extremes()[:-1])),
    Case("binary-functions-float64", binary, *pairs(extremes(DOUBLE)[:-1])),
    Case("hypot-does-not-overflow", torch.hypot, *pairs(torch.tensor([3e30, 4e30, torch.inf, torch.nan]))),
    Case("small-arguments", lambda x: (x.log1p() / x, x.expm1() / x, x.erfinv() / x), floats(9, scale=1e-9)),
    Case("logarithms-of-powers", lambda n: ((2.0**n).log2().floor(), (2.0**n).log2().ceil()), torch.arange(-120, 120)),
    Case("logarithms-of-powers-float64", lambda x: x.log10().floor(), 10 ** torch.arange(20, dtype=DOUBLE)),
    Case(
        "relative-position-buckets",
        lambda n: (torch.log(n.float() / 8) / 2.772588722239781 * 8).long(),
        torch.arange(8, 300),
    ),
    Case("logit", each(torch.logit, partial(torch.logit, eps=0.1), special.entr), wide_range(torch.float32)),
    Case("gelu", each(F.gelu, partial(F.gelu, approximate="tanh")), floats(30, scale=3), pte=True),
    Case("gelu-float64", each(F.gelu, partial(F.gelu, approximate="tanh")), floats(30, scale=3, dtype=DOUBLE)),
    Case("activations-half", each(rectifiers, smooth), floats(30, scale=3, dtype=HALF)),
    Case(
        "activation-settings",
        lambda x: (F.softplus(x, 2, 1), F.elu(x, 0.5), F.celu(x, -2), F.threshold(x, 0.5, 7), F.leaky_relu(x, 3)),
        wide_range(torch.float32),
    ),
    Case(
        "prelu",
        lambda x, w: (F.prelu(x, w), F.prelu(x[0, 0], w[:1]), F.prelu(x[..., 0], w)),
        floats(2, 3, 4),
        floats(3),
    ),
    Case("rrelu-training", lambda x: (F.rrelu(x, 0.25, 0.5, training=True) / x * 4).floor(), floats(30)),
    Case("glu", partial(F.glu, dim=0), floats(4, 3), dynamic=[{0: 2 * Dim("half")}], also=[(floats(8, 3),)]),
    Case("inverse-tails", special.ndtri, torch.tensor([1e-300, 1e-20, 0.49, 0.5, 1 - 1e-15], dtype=DOUBLE)),
    Case("polygamma", lambda x: [torch.polygamma(n, x) for n in range(4)], floats(30, scale=4)),
    Case("zeta", special.zeta, *pairs(torch.tensor([-12.5, -2, 0, 0.3, 1, 1.5, 2, 3, 40], dtype=DOUBLE))),
    Case("igamma", incomplete_gammas, *pairs(torch.tensor([-1, 0, 1e-3, 0.5, 1, 3, 30, 200, torch.inf]))),
    Case("igamma-float64", incomplete_gammas, *uniform(2, 30, high=15, dtype=DOUBLE)),
    Case("igamma-large", incomplete_gammas, *pairs(torch.tensor([9900, 1e4, 10100, 1e6, 1.001e6], dtype=DOUBLE))),
    Case("frexp", torch.frexp, torch.cat([extremes(DOUBLE), torch.tensor([5e-324, 1.7e308], dtype=DOUBLE)])),
    Case("ldexp", lambda x, n: (x.ldexp(n), x.ldexp(n / 100), n.ldexp(n // 9)), extremes()[:, None], ints(9) * 20),
    Case("nextafter", lambda x, y: x.nextafter(y).view(torch.int32), *pairs(nonzero(extremes()[:-1]))),
    Case("nextafter-from-zero", lambda x, y: x.nextafter(y) * 2**14, torch.zeros(1, dtype=HALF), extremes(HALF)),
    Case(
        "bits-of-floats",
        lambda x: [x.view(dtype) for dtype in (torch.int32, torch.uint8, torch.int64)],
        torch.cat([extremes()[:-1], torch.tensor([1e-44])]),
    ),
    Case("bits-of-float64", lambda x: x.view(torch.int64), extremes(DOUBLE)[:-1]),
    Case(
        "floats-from-bits",
        lambda x: [x.view(dtype) for dtype in (HALF, torch.bfloat16, torch.float32, DOUBLE, torch.int8)],
        ints(50, 8, low=0, high=256, dtype=torch.uint8),
        dynamic=ROWS,
        also=[(torch.full((1, 8), 255, dtype=torch.uint8),)],
    ),
    Case("write-through-bits", write_through_bits, floats(4), refused="view of another dtype"),
    Case("in-place", in_place, floats(5), uniform(5, low=1, high=2)),
]
