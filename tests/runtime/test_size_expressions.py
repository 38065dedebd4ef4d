"""The expressions in a `.pt2`'s sizes and guards, as sympy and Python write them."""

import pytest

from torchless._core.expressions import Size, evaluate
from torchless._formats.pt2.constraints import Constraints

SIZES = range(2, 11)


def constraints():
    return Constraints({Size(0, 0): "s0"}, {"s0": {"min_val": SIZES[0], "max_val": SIZES[-1]}})


@pytest.mark.parametrize(
    ("text", "meaning"),
    [
        ("2*s0 + 1", lambda n: 2 * n + 1),
        ("12 - s0", lambda n: 12 - n),
        ("Mod(s0, 5)", lambda n: n % 5),
        ("FloorDiv(Integer(40), s0)", lambda n: 40 // n),
        ("TruncToInt(Mul(Float('1.5', precision=53), ToFloat(s0)))", lambda n: int(1.5 * n)),
        ("Piecewise((s0, s0 > 4), (30, True))", lambda n: n if n > 4 else 30),
        ("Piecewise(ExprCondPair(3, LessThan(s0, 4)), ExprCondPair(s0, true))", lambda n: 3 if n <= 4 else n),
    ],
)
def test_the_upper_bound_is_the_largest_value(text, meaning):
    assert constraints().upper_bound(text) == max(map(meaning, SIZES))


def test_a_guard_evaluates_only_the_choice_that_it_takes():
    found = constraints()
    size = "L['x'].size()[0]"
    found.add_guards([f"(12 // ({size} - 3) if {size} != 3 else 0) >> 1 < 3"], {("x",): 0}, set())
    assert [n for n in SIZES if evaluate(found.guards[-1], lambda _, n=n: n)] == [2, 3, 6, 7, 8, 9, 10]
