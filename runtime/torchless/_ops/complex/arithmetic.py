"""Sums, products and comparisons of complex numbers, elementwise and between matrices."""

from collections.abc import Callable
from typing import Any

from torchless._core.errors import InvalidProgramError
from torchless._ops.complex.linear import linear
from torchless._ops.complex.rules import Arguments, add_rule, formula, is_complex, promoted
from torchless._ops.pointwise import comparison
from torchless._ops.support.numbers import choose, magnitude, product, total
from torchless._trace import Complex, Scalar, Tensor, any_true, as_tensor, op


def _with_alpha(scaled: str, lower: Callable[..., Any], arguments: Arguments) -> Any:
    """For `add` and its kin, which multiply the argument called `scaled` by `alpha`."""
    if is_complex(arguments.get("alpha")):
        arguments = {**arguments, scaled: mul(arguments[scaled], arguments["alpha"]), "alpha": 1}
    return linear(["self", "other"], lower, arguments)


add_rule("add sub subtract", lambda lower, arguments: _with_alpha("other", lower, arguments))
add_rule("rsub", lambda lower, arguments: _with_alpha("self", lower, arguments))


@formula("mul multiply")
def mul(self: Any, other: Any) -> Complex:
    left, right = promoted(self, other)
    if not is_complex(self):
        return right * left.real
    return left * (right if is_complex(other) else right.real)


@formula("div divide true_divide")
def div(self: Any, other: Any, rounding_mode: str | None = None) -> Complex:
    if rounding_mode is not None:
        raise InvalidProgramError("complex numbers cannot be rounded")
    dividend, divisor = promoted(self, other)
    return dividend / (divisor if is_complex(other) else divisor.real)


@formula("reciprocal")
def reciprocal(self: Complex) -> Complex:
    return div(1, self)


@formula("addcmul", promote="self tensor1 tensor2")
def addcmul(self: Complex, tensor1: Complex, tensor2: Complex, value: Any = 1) -> Complex:
    return self + mul(tensor1, value) * tensor2


@formula("addcdiv", promote="self tensor1 tensor2")
def addcdiv(self: Complex, tensor1: Complex, tensor2: Complex, value: Any = 1) -> Complex:
    return self + mul(tensor1, value) / tensor2


@formula("lerp", promote="self end weight")
def lerp(self: Complex, end: Complex, weight: Complex) -> Complex:
    near = magnitude(weight) < 0.5
    return choose(near, self, end) + choose(near, weight, weight - 1) * (end - self)


@formula("eq", promote="self other")
def eq(self: Complex, other: Complex) -> Tensor:
    return self.real.eq(other.real) & self.imag.eq(other.imag)


@formula("ne not_equal")
def ne(self: Any, other: Any) -> Tensor:
    return ~eq(self, other)


@formula("equal", promote="self other")
def equal(self: Complex, other: Complex) -> Scalar:
    return comparison.equal(self.pairs(), other.pairs())


@formula("isnan")
def isnan(self: Complex) -> Tensor:
    return op.IsNaN(self.real) | op.IsNaN(self.imag)


@formula("isinf")
def isinf(self: Complex) -> Tensor:
    return op.IsInf(self.real) | op.IsInf(self.imag)


@formula("isfinite")
def isfinite(self: Complex) -> Tensor:
    return ~(isnan(self) | isinf(self))


@formula("isreal")
def isreal(self: Complex) -> Tensor:
    return self.imag.eq(0)


@formula("isclose", promote="self other")
def isclose(self: Complex, other: Complex, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    same = eq(self, other) | (isnan(self) & isnan(other)) if equal_nan else eq(self, other)
    error = magnitude(self - other)
    return same | (comparison.isfinite(error) & (error <= magnitude(other) * rtol + as_tensor(atol, error.dtype)))


@formula("allclose")
def allclose(self: Any, other: Any, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False) -> Tensor:
    return ~any_true(~isclose(self, other, rtol, atol, equal_nan))


@formula("vdot", promote="self other")
def vdot(self: Complex, other: Complex) -> Complex:
    return total(self.conj() * other, 0)


@formula("linalg_vecdot", promote="x y")
def vecdot(x: Complex, y: Complex, dim: int = -1) -> Complex:
    return total(x.conj() * y, dim)


@formula("addmm", promote="self mat1 mat2")
def addmm(self: Complex, mat1: Complex, mat2: Complex, beta: Any = 1, alpha: Any = 1) -> Complex:
    return _scaled_sum(self, product(mat1, mat2), beta, alpha)


@formula("baddbmm")
def baddbmm(self: Complex, batch1: Complex, batch2: Complex, beta: Any = 1, alpha: Any = 1) -> Complex:
    return addmm(self, batch1, batch2, beta, alpha)


@formula("addbmm", promote="self batch1 batch2")
def addbmm(self: Complex, batch1: Complex, batch2: Complex, beta: Any = 1, alpha: Any = 1) -> Complex:
    return _scaled_sum(self, total(product(batch1, batch2), 0), beta, alpha)


@formula("addmv", promote="self mat vec")
def addmv(self: Complex, mat: Complex, vec: Complex, beta: Any = 1, alpha: Any = 1) -> Complex:
    return _scaled_sum(self, product(mat, vec.unsqueeze(1)).squeeze(1), beta, alpha)


@formula("addr", promote="self vec1 vec2")
def addr(self: Complex, vec1: Complex, vec2: Complex, beta: Any = 1, alpha: Any = 1) -> Complex:
    return _scaled_sum(self, vec1.unsqueeze(1) * vec2, beta, alpha)


def _scaled_sum(self: Complex, result: Complex, beta: Any, alpha: Any) -> Complex:
    """With a `beta` of 0, even NaN in `self` is ignored."""
    return mul(result, alpha) if beta == 0 else mul(result, alpha) + mul(self, beta)
