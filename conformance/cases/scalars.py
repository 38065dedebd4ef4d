"""Python's ints, floats and bools, as inputs, as outputs, and read out of tensors."""

import math

import torch
from torch.export import Dim

from conformance.case import Case, floats


def on_items(name, function, first, *others, invalid=()):
    def call(numbers):
        return tuple(torch.tensor(n, dtype=torch.float64 if isinstance(n, float) else None) for n in numbers)

    return Case(
        name,
        lambda *tensors: function(*(tensor.item() for tensor in tensors)),
        *call(first),
        also=[call(numbers) for numbers in others],
        invalid=[call(numbers) for numbers in invalid],
    )


def flags(*conditions):
    """torch.export.save cannot write a bool result that varies."""
    return [torch.full((), condition, dtype=torch.bool) for condition in conditions]


def of_size(x):
    n = x.shape[0]
    return n * n - 1, (3 - n) // 2, (1 - n) % 3, n / 4, flags(n > 3), x * (n**-0.5), torch.sym_max(n, 4)


CASES = [
    Case("sizes", of_size, floats(5), dynamic=[{0: Dim("n")}], also=[(floats(1),), (floats(8),)]),
    Case(
        "int-input",
        lambda x, n: (x * n, x.new_ones(n), n + 1, n),
        floats(2),
        3,
        dynamic=[None, Dim.DYNAMIC],
        also=[(floats(2), 7)],
    ),
    Case("literals", lambda x, n, scale, flag: (x * scale, n, 0.5, flag, None, "text"), floats(2), 3, 1.5, True),
    on_items("ints", lambda a, b: (a + b, a * b, -a, flags(a == b, a <= b), torch.sym_min(a, b)), (7, 2), (-7, -7)),
    on_items("int-division", lambda a, b: (a // b, a / b), (7, 2), (-7, 2), (7, -2), (7, -1), invalid=[(1, 0)]),
    on_items("int-modulo", lambda a, b: a % b, (7, 2), (-7, 2), (2**60 + 1, 7), invalid=[(1, 0)]),
    on_items("int-bits", lambda a, b: (a & b, a | b, a << 2, a >> 1, a**2), (7, 2), (-7, 12)),
    on_items("floats", lambda a, b: (a + b, a * b, a / b, -a, a**2), (0.1, 3.0), (-2.5, 1e-9)),
    on_items("rounding", lambda a: math.trunc(a), (2.5,), (-3.5,), (-0.2,)),
    on_items("bools", lambda a, b: flags(a, a & b, a | b), (True, False), (False, False)),
    on_items("choice", lambda a, b: torch.sym_ite(a > b, a, b + 1), (1, 2), (3, 2)),
    Case("item-as-operand", lambda x, y: (x.half() * y.item(), x.int() + y.item()), floats(3, scale=4), floats()),
    Case("tolist", lambda x: x.tolist(), floats(3)),
]
