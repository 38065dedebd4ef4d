"""Products, moments and distances of complex numbers along dimensions."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

from torchless._core.dtypes import FLOAT64, DType, real_dtype
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._ops.complex import elementary
from torchless._ops.complex.arithmetic import isnan
from torchless._ops.complex.rules import Arguments, add_rule, as_complex, formula, is_complex
from torchless._ops.nn.losses import MEAN, reduced
from torchless._ops.reduction import reductions
from torchless._ops.reduction.vector_norms import renorm_factors, vector_norm
from torchless._ops.support.arguments import axes_of, axis_of
from torchless._ops.support.lanes import Dims, as_rows, reduce, reduced_shape, scan
from torchless._ops.support.numbers import choose, in_precision, joined, like, magnitude, masked, parts
from torchless._trace import Complex, Scalar, Size, Tensor, arange, full, loop, op, where
from torchless._trace.control import Round


def _in_dtype(self: Any, dtype: DType | None) -> Complex:
    if dtype is not None and not is_complex(dtype):
        raise UnsupportedError(f"it cannot give {dtype} from complex numbers")
    return as_complex(self, real_dtype(dtype or self.dtype))


def _running(combine: Callable[[Complex, Complex], Complex], values: Complex, dim: int) -> Complex:
    lanes = in_precision(values if values.ndim else values.unsqueeze(0), FLOAT64)

    def combine_parts(earlier: Sequence[Tensor], later: Sequence[Tensor]) -> list[Tensor]:
        return parts(combine(Complex(*earlier), Complex(*later)))

    result = Complex(*scan(combine_parts, parts(lanes), axis_of(dim, values.ndim)))
    return in_precision(result.reshape(values.shape), values.dtype)


@formula("cumprod")
def cumprod(self: Any, dim: int, dtype: DType | None = None) -> Complex:
    return _running(Complex.__mul__, _in_dtype(self, dtype), dim)


@formula("prod")
def prod(self: Any, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Complex:
    factors = _in_dtype(self, dtype)
    axes = axes_of(dim, factors.ndim)
    rows = factors.map(lambda part: as_rows(part, axes))
    ones = like(full([*rows.shape[:-1], 1], 1, FLOAT64), rows)  # the product of an empty lane
    products = cumprod(joined([ones, rows], -1), -1)
    return products.take(-1, rows.shape[-1]).reshape(reduced_shape(factors.real, axes, keepdim))


@formula("linalg_vander")
def vander(x: Complex, N: Size | None = None) -> Complex:
    ones = like(full([], 1, FLOAT64), x)
    return cumprod(choose(arange(x.shape[-1] if N is None else N).eq(0), ones, x.unsqueeze(-1)), -1)


@formula("nansum")
def nansum(self: Any, dim: Dims = None, keepdim: bool = False, dtype: DType | None = None) -> Complex:
    terms = _in_dtype(self, dtype)
    return masked(terms, ~isnan(terms)).map(lambda part: reductions.sum(part, dim, keepdim))


@formula("logsumexp special_logsumexp")
def logsumexp(self: Complex, dim: Dims, keepdim: bool = False) -> Complex:
    peak = reduce("ReduceMax", self.real, axes_of(dim, self.ndim), True)
    shift = where(op.IsInf(peak), 0, peak)
    total = elementary.exp(self - shift).map(lambda part: reductions.sum(part, dim, keepdim))
    return elementary.log(total) + shift.reshape(total.shape)


@formula("logcumsumexp _logcumsumexp")
def logcumsumexp(self: Complex, dim: int) -> Complex:
    """Which multiple of 2π the imaginary part has depends on the order of the sums, so this one is PyTorch's."""
    lanes = (self if self.ndim else self.unsqueeze(0)).movedim(dim, 0)

    def add_next(index: Tensor, carried: list[Tensor]) -> Round:
        total = parts(elementary.logaddexp(lanes.take(0, index), Complex(*carried)))
        return True, total, total

    nothing = Complex.of(full(lanes.shape[1:], -math.inf, self.real.dtype))
    _, totals = loop(lanes.shape[0], parts(nothing), add_next)
    return Complex(*totals).reshape(lanes.shape).movedim(0, dim).reshape(self.shape)


def _moments(name: str, lower: Callable[..., Any], arguments: Arguments) -> Any:
    """The variance is the sum of the parts' variances, so the deviation is the hypotenuse of their deviations."""
    real, imag = (lower(**{**arguments, "self": part}) for part in parts(arguments["self"]))
    spreads = Complex(real[0], imag[0]) if name.endswith("mean") else Complex(real, imag)
    spread = magnitude(spreads) if name.startswith("std") else spreads.real + spreads.imag
    return (spread, Complex(real[1], imag[1])) if name.endswith("mean") else spread


for _name in ("var", "std", "var_mean", "std_mean"):
    add_rule(_name, functools.partial(_moments, _name))


@formula("renorm")
def renorm(self: Complex, p: float, dim: int, maxnorm: Scalar) -> Complex:
    return self * renorm_factors(magnitude(self), p, dim, maxnorm)


@formula("dist", promote="self other")
def dist(self: Complex, other: Complex, p: float = 2) -> Tensor:
    return vector_norm(magnitude(self - other), p)


@formula("pairwise_distance", promote="x1 x2")
def pairwise_distance(x1: Complex, x2: Complex, p: float = 2.0, eps: float = 1e-6, keepdim: bool = False) -> Tensor:
    return vector_norm(magnitude(x1 - x2 + eps), p, [-1], keepdim)


@formula("l1_loss", promote="self target")
def l1_loss(self: Complex, target: Complex, reduction: int = MEAN) -> Tensor:
    return reduced(magnitude(self - target), reduction)


@formula("triplet_margin_loss")
def triplet_margin_loss(
    anchor: Complex,
    positive: Complex,
    negative: Complex,
    margin: float = 1.0,
    p: float = 2.0,
    eps: float = 1e-6,
    swap: bool = False,
    reduction: int = MEAN,
) -> Tensor:
    far = pairwise_distance(anchor, negative, p, eps)
    if swap:
        far = op.Min(far, pairwise_distance(positive, negative, p, eps))
    return reduced(op.Max(pairwise_distance(anchor, positive, p, eps) + margin - far, 0), reduction)


def _softmax(lower: Callable[..., Any], arguments: Arguments) -> Any:
    """PyTorch takes complex numbers only with a real `dtype`, to which it casts them first."""
    if arguments.get("dtype") is None or is_complex(arguments["dtype"]):
        raise InvalidProgramError("it cannot take complex numbers")
    return lower(**{**arguments, "self": arguments["self"].real})


add_rule("softmax log_softmax special_softmax special_log_softmax", _softmax)
