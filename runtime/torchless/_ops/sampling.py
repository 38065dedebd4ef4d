"""Random integers and choices."""

from collections.abc import Sequence

from torchless._dtypes import FLOAT64, FLOATS, INT64, DType, epsilon, limits
from torchless._errors import UnsupportedError
from torchless._ops.random import unit_exponential, unit_uniform
from torchless._ops.registry import lowers
from torchless._ops.searching import searchsorted
from torchless._trace import Operand, Size, Tensor, as_tensor, check, larger, op, size_vector, smaller


@lowers("aten.randint.low")
def randint(low: Size, high: Size, size: Sequence[Size], dtype: DType | None = INT64, *_placement: object) -> Tensor:
    check(low < high, "the lower bound must be below the upper one")
    span = larger(high - low, 1)
    if isinstance(span, int) and span > 2**63:
        raise UnsupportedError("a range of more than 2**63 integers is not supported")

    def below(bound: int) -> Tensor:
        return (unit_uniform(size) * bound).to(INT64)

    if isinstance(span, int) and span <= 2**32:
        return (below(span) + low).to(dtype or INT64)
    bits = below(2**31) * 2**32 + below(2**32)  # one float64 has too few
    return ((bits if span == 2**63 else op.Mod(bits, span)) + low).to(dtype or INT64)


@lowers("aten.randint")
def randint_from_zero(high: Size, size: Sequence[Size], dtype: DType | None = INT64, *_placement: object) -> Tensor:
    return randint(0, high, size, dtype)


@lowers("aten.randint_like.low_dtype")
def randint_like(self: Tensor, low: Size, high: Size, dtype: DType | None = None, *_placement: object) -> Tensor:
    return randint(low, high, self.shape, dtype or self.dtype)


@lowers("aten.randint_like", "aten.randint_like.Tensor")
def randint_like_from_zero(
    self: Tensor, high: Size | Tensor, dtype: DType | None = None, *_placement: object
) -> Tensor:
    return randint_like(self, 0, high.item() if isinstance(high, Tensor) else high, dtype)


@lowers("aten.random.from")
def random(self: Tensor, from_: Size, to: Size | None, *_placement: object) -> Tensor:
    """Without `to`, up to where the dtype stops holding every integer."""
    highest = 2 / epsilon(self.dtype) if self.dtype in FLOATS else limits(self.dtype)[1]
    return randint_like(self, from_, int(highest) + 1 if to is None else to)


@lowers("aten.random.to")
def random_to(self: Tensor, to: Size, *_placement: object) -> Tensor:
    return random(self, 0, to)


@lowers("aten.random")
def random_any(self: Tensor, *_placement: object) -> Tensor:
    return random(self, 0, None)


@lowers("aten.randperm")
def randperm(n: Size, dtype: DType | None = INT64, *_placement: object) -> Tensor:
    return _highest(unit_uniform([n]), n).to(dtype or INT64)


@lowers("aten.bernoulli.p", "aten.bernoulli.Tensor")
def bernoulli(self: Tensor, p: Operand, *_placement: object) -> Tensor:
    chance = as_tensor(p, FLOAT64)
    check((chance >= 0) & (chance <= 1), "a probability must be between 0 and 1")
    return (unit_uniform(self.shape) < chance).to(self.dtype)


@lowers("aten.bernoulli.float")
def bernoulli_float(self: Tensor, p: Operand = 0.5, *_placement: object) -> Tensor:
    return bernoulli(self, p)


@lowers("aten.bernoulli")
def bernoulli_each(self: Tensor, *_placement: object) -> Tensor:
    return bernoulli(self, self)


@lowers("aten.geometric")
def geometric(self: Tensor, p: Operand, *_placement: object) -> Tensor:
    return op.Ceil(unit_exponential(self.shape) / -op.Log(1 - as_tensor(p, FLOAT64))).to(self.dtype)


@lowers("aten.multinomial")
def multinomial(self: Tensor, num_samples: Size, replacement: bool = False, *_placement: object) -> Tensor:
    weights, categories = self.to(FLOAT64), self.shape[-1]
    cumulative = op.CumSum(weights, as_tensor(-1, INT64))
    whole = cumulative.narrow(-1, categories - 1, 1)
    check((weights >= 0) & ~op.IsInf(weights), "a probability is negative, infinite or NaN")
    check(whole > 0, "the probabilities are all 0")
    if replacement or num_samples == 1:
        return searchsorted(cumulative, unit_uniform([*self.shape[:-1], num_samples]) * whole, right=True)
    check(num_samples <= categories, "without replacement, there cannot be more samples than categories")
    # Each category arrives after an exponential wait at its own rate, and the earliest are drawn.
    return _highest(weights / unit_exponential(self.shape), smaller(num_samples, categories))


def _highest(scores: Tensor, count: Size) -> Tensor:
    return op.several("TopK", scores, size_vector([count]), shapes=[[*scores.shape[:-1], count]] * 2)[1]
