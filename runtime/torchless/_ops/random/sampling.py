"""Random integers and choices."""

from collections.abc import Sequence

from torchless._core.dtypes import FLOAT64, FLOATS, INT64, DType, epsilon, limits
from torchless._core.errors import UnsupportedError
from torchless._ops.indexing.searching import searchsorted
from torchless._ops.random.distributions import with_generator
from torchless._ops.support.random_bits import random_bits, unit_exponential, unit_uniform
from torchless._ops.support.registry import lowers
from torchless._trace import Operand, Size, Tensor, as_tensor, check, larger, op, size_vector, smaller


@lowers("aten.randint.low")
@with_generator("aten.randint.low_generator")
def randint(low: Size, high: Size, size: Sequence[Size], dtype: DType | None = INT64, *_placement: object) -> Tensor:
    check(low < high, "the lower bound must be below the upper one")
    span = larger(high - low, 1)
    if isinstance(span, int) and span >= 2**63:
        return _wide_range(low, span, size).to(dtype or INT64)
    return (op.Mod(random_bits(size, 63), span) + low).to(dtype or INT64)


def _wide_range(low: Size, span: int, size: Sequence[Size]) -> Tensor:
    if span not in (2**63, 2**64):
        raise UnsupportedError(f"a range of {span} integers is not supported")
    return random_bits(size, span.bit_length() - 1) + low


@lowers("aten.randint")
@with_generator("aten.randint.generator")
def randint_from_zero(high: Size, size: Sequence[Size], dtype: DType | None = INT64, *_placement: object) -> Tensor:
    return randint(0, high, size, dtype)


@lowers("aten.randint_like.low_dtype")
@with_generator("aten.randint_like.low_generator_dtype")
def randint_like(self: Tensor, low: Size, high: Size, dtype: DType | None = None, *_placement: object) -> Tensor:
    return randint(low, high, self.shape, dtype or self.dtype)


@lowers("aten.randint_like", "aten.randint_like.Tensor")
@with_generator("aten.randint_like.generator", "aten.randint_like.Tensor_generator")
def randint_like_from_zero(
    self: Tensor, high: Size | Tensor, dtype: DType | None = None, *_placement: object
) -> Tensor:
    return randint_like(self, 0, high.item() if isinstance(high, Tensor) else high, dtype)


@lowers("aten.random.from")
def random(self: Tensor, from_: Size, to: Size | None, *_placement: object) -> Tensor:
    """Without `to`, the range ends where the dtype stops holding every integer."""
    highest = 2 / epsilon(self.dtype) if self.dtype in FLOATS else limits(self.dtype)[1]
    return randint_like(self, from_, int(highest) + 1 if to is None else to)


@lowers("aten.random.to")
def random_to(self: Tensor, to: Size, *_placement: object) -> Tensor:
    return random(self, 0, to)


@lowers("aten.random")
def random_any(self: Tensor, *_placement: object) -> Tensor:
    return random(self, 0, None)


@lowers("aten.randperm")
@with_generator("aten.randperm.generator")
def randperm(n: Size, dtype: DType | None = INT64, *_placement: object) -> Tensor:
    return _top_indices(unit_uniform([n]), n).to(dtype or INT64)


@lowers("aten.bernoulli.p", "aten.bernoulli.Tensor")
def bernoulli(self: Tensor, p: Operand = 0.5, *_placement: object) -> Tensor:
    probability = as_tensor(p, FLOAT64)
    check((probability >= 0) & (probability <= 1), "a probability must be between 0 and 1")
    return (unit_uniform(self.shape) < probability).to(self.dtype)


@lowers("aten.bernoulli")
def bernoulli_each(self: Tensor, *_placement: object) -> Tensor:
    return bernoulli(self, self)


@lowers("aten.geometric")
def geometric(self: Tensor, p: Operand, *_placement: object) -> Tensor:
    return op.Ceil(unit_exponential(self.shape) / -op.Log(1 - as_tensor(p, FLOAT64))).to(self.dtype)


@lowers("aten.multinomial")
def multinomial(self: Tensor, num_samples: Size, replacement: bool = False, *_placement: object) -> Tensor:
    weights = self.to(FLOAT64)
    categories = self.shape[-1]
    cumulative = op.CumSum(weights, as_tensor(-1, INT64))
    total = cumulative.narrow(-1, categories - 1, 1)
    check((weights >= 0) & ~op.IsInf(weights), "a probability is negative, infinite or NaN")
    check(total > 0, "the probabilities are all 0")
    if replacement or num_samples == 1:
        return searchsorted(cumulative, unit_uniform([*self.shape[:-1], num_samples]) * total, right=True)
    check(num_samples <= categories, "without replacement, there cannot be more samples than categories")
    # Each category arrives after an exponential wait at its own rate, and the earliest are drawn.
    return _top_indices(weights / unit_exponential(self.shape), smaller(num_samples, categories))


def _top_indices(scores: Tensor, count: Size) -> Tensor:
    return op.several("TopK", scores, size_vector([count]), shapes=[[*scores.shape[:-1], count]] * 2)[1]
