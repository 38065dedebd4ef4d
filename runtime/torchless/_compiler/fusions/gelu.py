"""GELU, exact or by tanh. Models group its factors in many ways, so they are multiplied out and then compared."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from torchless._compiler.fusions.patterns import number
from torchless._trace import Tensor, made_by, op

_Polynomial: TypeAlias = dict[tuple[int, int], float]
"""Maps `(i, j)` to the coefficient of `x**i * curve**j`, where `curve` is the result of the Erf or Tanh."""

_ROOT = math.sqrt(2 / math.pi)
_FORMS: dict[str, tuple[str, _Polynomial]] = {
    "Erf": ("none", {(1, 0): math.sqrt(0.5)}),
    "Tanh": ("tanh", {(1, 0): _ROOT, (3, 0): 0.044715 * _ROOT}),
}
"""For each curve, Gelu's `approximate` attribute and the curve's argument."""


def gelu(result: Tensor) -> Tensor | None:
    if not made_by(result, "Mul") and not made_by(result, "Div"):
        return None
    nearby = list(_ancestors(result, 4))
    for curve, (name, (approximate, argument)) in itertools.product(nearby, _FORMS.items()):
        inputs = made_by(curve, name)
        if not inputs:
            continue
        for x in nearby:
            if (
                x.shape == result.shape
                and _is_close(_expanded(result, x, curve), {(1, 0): 0.5, (1, 1): 0.5})
                and _is_close(_expanded(inputs[0], x, curve), argument)
            ):
                return op.Gelu(x, approximate=approximate)
    return None


def _ancestors(tensor: Tensor, depth: int) -> Iterator[Tensor]:
    if not depth:
        return
    for operand in made_by(tensor, "Mul") or made_by(tensor, "Add") or made_by(tensor, "Div"):
        yield operand
        yield from _ancestors(operand, depth - 1)


def _expanded(tensor: Tensor, x: Tensor, curve: Tensor, depth: int = 6) -> _Polynomial | None:
    """`tensor` as a polynomial in `x` and `curve`, if it is one."""
    if tensor.value is x.value:
        return {(1, 0): 1.0}
    if tensor.value is curve.value:
        return {(0, 1): 1.0}
    constant = number(tensor)
    if constant is not None:
        return {(0, 0): constant}
    node = tensor.value.producer()
    if node is None or node.op_type not in ("Add", "Mul", "Div", "Pow") or not depth:
        return None
    first, second = made_by(tensor, node.op_type)
    left = _expanded(first, x, curve, depth - 1)
    right = _expanded(second, x, curve, depth - 1)
    if left is None or right is None:
        return None
    match node.op_type, number(second):
        case "Add", _:
            return {powers: left.get(powers, 0) + right.get(powers, 0) for powers in left | right}
        case "Mul", _:
            return _product(left, right)
        case "Div", float(divisor) if divisor:
            return _product(left, {(0, 0): 1 / divisor})
        case "Pow", 2 | 3 as exponent:
            return _product(left, left if exponent == 2 else _product(left, left))
    return None


def _product(left: _Polynomial, right: _Polynomial) -> _Polynomial:
    product: _Polynomial = defaultdict(float)
    for left_powers, right_powers in itertools.product(left, right):
        powers = (left_powers[0] + right_powers[0], left_powers[1] + right_powers[1])
        product[powers] += left[left_powers] * right[right_powers]
    return product


def _is_close(found: _Polynomial | None, wanted: _Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=1e-6) for powers in wanted)
