"""Random operators cannot match PyTorch value for value, so their distributions are compared with its."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

import torchless
from conformance.exporting import assert_same, eager, export, save_pt2, save_pte, to_values

COUNT = 20_000
# Two samples of one distribution are this far apart, by the Kolmogorov-Smirnov statistic, less than once in 10**10.
LARGEST_GAP = 0.035
WEIGHTS = torch.tensor([1.0, 0.0, 5.0, 2.0, 0.5])

SAMPLERS = {
    "rand": lambda x: torch.rand(x.shape),
    "rand-bfloat16": lambda x: torch.rand_like(x, dtype=torch.bfloat16),
    "randn": lambda x: torch.randn(x.shape, dtype=torch.float64),
    "randn-like": lambda x: torch.randn_like(x.half()),
    "randint": lambda x: torch.randint(7, x.shape),
    "randint-low": lambda x: torch.randint(-3, 2, x.shape, dtype=torch.int8),
    "randint-wide": lambda x: torch.randint(-(2**61), 2**61, x.shape),
    "randint-low-bits": lambda x: torch.randint(2**62, x.shape) & 7,
    "randint-like": lambda x: torch.randint_like(x, 5) + torch.randint_like(x, 10, 13),
    "generator-none": lambda x: torch.randn(COUNT, generator=None) + torch.randint(2, 9, [COUNT], generator=None),
    "random": lambda x: x.to(torch.uint8).random_(),
    "random-int64": lambda x: x.long().random_(),
    "random-float": lambda x: x.clone().random_(),
    "random-below": lambda x: x.clone().random_(5),
    "uniform": lambda x: x.clone().uniform_(-2, 5),
    "normal": lambda x: torch.normal(2.0, 3.0, x.shape),
    "normal-tensors": lambda x: torch.normal(x * 4, x + 1),
    "normal-mixed": lambda x: torch.normal(x, 0.5) + torch.normal(1.0, x),
    "normal-in-place": lambda x: x.clone().normal_(-1, 0.5),
    "log-normal": lambda x: x.clone().log_normal_(0.5, 0.7),
    "exponential": lambda x: x.clone().exponential_(2.5),
    "cauchy": lambda x: x.clone().cauchy_(1, 2),
    "geometric": lambda x: x.clone().geometric_(0.3),
    "bernoulli": lambda x: torch.bernoulli(x * x),
    "bernoulli-p": lambda x: torch.bernoulli(x, 0.2),
    "bernoulli-in-place": lambda x: x.clone().bernoulli_() + x.clone().bernoulli_(x * x),
    "multinomial-one": lambda x: torch.multinomial(WEIGHTS.expand(x.shape[0], 5), 1),
    "multinomial-replacing": lambda x: torch.multinomial(WEIGHTS, x.shape[0], True),
    "multinomial-second": lambda x: torch.multinomial(WEIGHTS.expand(x.shape[0], 5), 3)[:, 1],
    "gumbel-softmax": lambda x: F.gumbel_softmax(WEIGHTS.expand(x.shape[0], 5))[:, 3],
    "dropout": lambda x: F.dropout(x, 0.3),
    "native-dropout": lambda x: torch.stack(torch.native_dropout(x, 0.3, True)).sum(0),
    "channel-dropout": lambda x: F.dropout1d(x.reshape(1, -1, 1).expand(1, -1, 4), 0.3).amin(2),
    "alpha-dropout": lambda x: F.alpha_dropout(x, 0.3, True),
    "channel-alpha-dropout": lambda x: F.feature_alpha_dropout(x.reshape(1, -1, 1).expand(1, -1, 4), 0.3, True).amin(2),
    "two-draws": lambda x: torch.rand(x.shape) - torch.rand(x.shape),
    "three-draws": lambda x: torch.randn_like(x) - 2 * torch.randn_like(x) + torch.randn_like(x),
}


@pytest.fixture
def load(tmp_path):
    def load(function, *inputs, dynamic=None, save=save_pt2):
        return torchless.load(save(export(function, inputs, dynamic), tmp_path / "model.pt2"), threads=1)

    return load


def assert_same_distribution(got, want):
    assert (got.dtype, got.shape) == (want.dtype, want.shape)
    # Rounding lines up discrete values that differ in their last bit.
    first, second = (np.sort(sample.astype(float).round(4), axis=None) for sample in (got, want))
    points = np.concatenate([first, second])
    assert np.abs(first.searchsorted(points) - second.searchsorted(points)).max() / got.size < LARGEST_GAP


@pytest.mark.parametrize("name", SAMPLERS)
def test_each_call_draws_afresh_from_the_distribution(name, load):
    x = torch.linspace(0, 1, COUNT)
    module = load(SAMPLERS[name], x[:50].clone(), dynamic=[{0: Dim.DYNAMIC}])
    (first,), (second,) = module.forward(x.numpy()), module.forward(x.numpy())
    assert not np.array_equal(first, second)
    assert_same_distribution(first, *eager(SAMPLERS[name], [x]))


def test_one_value_is_independent_from_call_to_call_and_from_node_to_node(load):
    module = load(lambda x: torch.stack([torch.rand(()) for _ in range(3)]), x := torch.ones(1))
    draws = np.array([module.forward(x.numpy())[0] for _ in range(COUNT + 1)])
    assert_same_distribution(draws[1:, 0], torch.rand(COUNT).numpy())
    assert np.abs(np.corrcoef(np.hstack([draws[1:], draws[:-1]]).T) - np.eye(6)).max() < 0.05


def test_executorch_programs_draw_too(load):
    def draw(x):
        return torch.rand(COUNT), torch.randn(COUNT, dtype=torch.float64), F.dropout(x, 0.3)

    x = torch.ones(COUNT)
    for got, want in zip(load(draw, x, save=save_pte).forward(x.numpy()), eager(draw, [x]), strict=True):
        assert_same_distribution(got, want)


def test_uniform_values_stay_below_the_upper_bound(load):
    module = load(lambda x: (torch.rand_like(x), x.clone().uniform_()), x := torch.ones(COUNT, dtype=torch.bfloat16))
    assert all(values.max() < 1 for values in module.forward(*to_values(x)))


def test_draws_without_replacement_do_not_repeat(load):
    module = load(lambda x: (torch.randperm(x.shape[0]), torch.multinomial(x, 100)), x := torch.ones(100))
    for values in module.forward(x.numpy()):
        assert sorted(values) == list(range(100)) != list(values)


def test_outcomes_that_are_certain(load):
    def certain(x):
        idle = [function(x, 0.5, False) for function in (F.dropout, F.dropout2d, F.alpha_dropout)]
        extreme = [function(x, p, True) for function in (F.dropout, F.alpha_dropout) for p in (0.0, 1.0)]
        return idle, extreme, torch.native_dropout(x, 0.5, False), torch.bernoulli(x), torch.rand(()) < 1

    x = torch.eye(3).expand(2, 2, 3, 3)
    assert_same(load(certain, x).forward(*to_values(x)), eager(certain, [x]))


@pytest.mark.parametrize(
    ("function", "values"),
    [
        (torch.bernoulli, [0.5, 1.5]),
        (lambda x: torch.normal(0.0, x), [1, -1]),
        (lambda x: torch.multinomial(x, 1), [0, 0]),
        (lambda x: torch.multinomial(x, 1), [1, np.nan]),
        (lambda x: torch.multinomial(x, 2), [2, -1]),
    ],
)
def test_impossible_parameters_fail_the_call(function, values, load):
    with pytest.raises(torchless.InvalidArgumentError):
        load(function, torch.ones(2)).forward(np.array(values, np.float32))
