"""What is certain about random results: their dtype, shape and range. `test_random.py` compares distributions."""

import torch

from conformance.case import Case, floats, uniform

aten = torch.ops.aten
NONE = {"generator": None}


def within(low, high, *draws):
    """For each draw, a tensor of its dtype and shape that is 1 where it is in range, and whether it varies."""
    return [(((x >= low) & (x < high)).to(x.dtype), x.min() < x.max()) for x in draws]


def uniforms(x):
    return within(0, 1, aten.rand(x.shape), aten.rand.generator(x.shape, **NONE), aten.rand_like(x), aten.uniform(x))


def normals(x):
    standard = aten.randn(x.shape), aten.randn.generator(x.shape, **NONE), aten.randn_like(x)
    shifted = (
        aten.normal.float_float(100, 2, x.shape),
        aten.normal.Tensor_float(x + 100, 2),
        aten.normal.float_Tensor(100, x),
        aten.normal.Tensor_Tensor(x + 100, x),
        aten.normal_functional(x, 100, 2),
    )
    return within(-9, 9, *standard), within(80, 120, *shifted)


def integers(x):
    from_zero = (
        aten.randint(5, x.shape),
        aten.randint.generator(5, x.shape, **NONE),
        aten.randint_like(x, 5),
        aten.random.to(x, 5),
    )
    negative = (
        aten.randint.low(-7, -2, x.shape),
        aten.randint.low_generator(-7, -2, x.shape, **NONE),
        aten.randint_like.low_dtype(x, -7, -2),
    )
    return within(0, 5, *from_zero), within(-7, -2, *negative), within(0, 128, aten.random(x.to(torch.int8)).int())


def with_generators(x):
    return (
        within(0, 1, aten.rand_like.generator(x, **NONE)),
        within(-9, 9, aten.randn_like.generator(x, **NONE)),
        within(0, 5, aten.randint_like.generator(x, 5, **NONE)),
        within(2, 5, aten.randint_like.low_generator_dtype(x, 2, 5, **NONE)),
    )


def tails(x):
    return (
        within(0, torch.inf, aten.log_normal(x), aten.exponential(x, 2)),
        within(1, torch.inf, aten.geometric(x, 0.3)),
        within(-torch.inf, torch.inf, aten.cauchy(x)),
    )


def choices(x):
    certain = x.round()
    return (
        aten.randperm(9).sort().values,
        aten.randperm.generator(9, **NONE).sort().values,
        aten.bernoulli(certain),
        aten.bernoulli.Tensor(x, certain),
        aten.multinomial(x + 0.1, x.shape[1]).sort().values,
    )


def dropouts(x):
    functions = aten.feature_dropout, aten.alpha_dropout, aten.feature_alpha_dropout, aten.native_dropout
    return [function(x, p, train) for function in functions for p, train in ((0.5, False), (1.0, True))]


CASES = [
    *(Case(draw.__name__, draw, uniform(8, 9)) for draw in (uniforms, normals, integers, with_generators, tails)),
    Case("choices", choices, uniform(3, 5)),
    Case("dropouts", dropouts, floats(2, 3, 4)),
]
