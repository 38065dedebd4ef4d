"""GELU, exact or by tanh. Models group its factors in many ways, so they are multiplied out and then compared."""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator
from typing import TypeAlias

from torchless._compiler.fusions.patterns import number
from torchless._trace import Tensor, made_by, op

_Polynomial: TypeAlias = dict[tuple[int, int], float]
"""The coefficient for each power of the input and of its Erf or Tanh."""

_ROOT = math.sqrt(2 / math.pi)
_FORMS: dict[str, tuple[str, _Polynomial]] = {
    "Erf": ("none", {(1, 0): math.sqrt(0.5)}),
    "Tanh": ("tanh", {(1, 0): _ROOT, (3, 0): 0.044715 * _ROOT}),
}


def gelu(result: Tensor) -> Tensor | None:
    if not made_by(result, "Mul") and not made_by(result, "Div"):
        return None
    nearby = list(_ancestors(result, 4))
    for curve, (name, (approximate, argument)) in itertools.product(nearby, _FORMS.items()):
        for x in nearby if (inputs := made_by(curve, name)) else ():
            if (
                x.shape == result.shape
                and _is(_expanded(result, x, curve), {(1, 0): 0.5, (1, 1): 0.5})
                and _is(_expanded(inputs[0], x, curve), argument)
            ):
                return op.Gelu(x, approximate=approximate)
    return None


def _ancestors(tensor: Tensor, depth: int) -> Iterator[Tensor]:
    for operand in (made_by(tensor, "Mul") or made_by(tensor, "Add") or made_by(tensor, "Div")) if depth else ():
        yield operand
        yield from _ancestors(operand, depth - 1)


def _expanded(tensor: Tensor, x: Tensor, curve: Tensor, depth: int = 6) -> _Polynomial | None:
    if tensor.value in (x.value, curve.value):
        return {(1, 0) if tensor.value is x.value else (0, 1): 1.0}
    if (constant := number(tensor)) is not None:
        return {(0, 0): constant}
    if (node := tensor.value.producer()) is None or node.op_type not in ("Add", "Mul", "Div", "Pow") or not depth:
        return None
    first, second = made_by(tensor, node.op_type)
    left, right = (_expanded(operand, x, curve, depth - 1) for operand in (first, second))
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
    for ((a, b), m), ((c, d), n) in itertools.product(left.items(), right.items()):
        product[a + c, b + d] += m * n
    return product


def _is(found: _Polynomial | None, wanted: _Polynomial) -> bool:
    if found is None or found.keys() != wanted.keys():
        return False
    return all(math.isclose(found[powers], wanted[powers], rel_tol=1e-6) for powers in wanted)
