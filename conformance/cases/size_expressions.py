"""Sizes that an export writes as expressions, in its tensors' shapes, its ranges and its guards."""

import math

import torch
from torch.export import Dim

from conformance.case import Case, floats

SIZES = {
    "choice": lambda n: torch.sym_ite(n > 4, n, n * 2),
    "choice-by-and": lambda n: torch.sym_ite((n > 4) & (n != 9), n - 1, n + 2),
    "choice-by-or": lambda n: torch.sym_ite((n % 2 == 0) | (n < 4), n + 1, n + 2),
    "choice-by-not": lambda n: torch.sym_ite(torch.sym_not(n > 4), n, n + 1),
    "nested-choice": lambda n: torch.sym_ite(n > 4, torch.sym_ite(n > 8, n, n + 3), n * 2),
    "shifts": lambda n: (n << 1) + (n >> 1),
    "bits": lambda n: (n & 3) + (n | 1) + 2,
    "float-power": lambda n: torch.sym_int(torch.sym_float(n) ** 1.5) + 2,
    "square-root": lambda n: torch.sym_int(torch.sym_sqrt(n)) + 2,
    "scaled": lambda n: math.trunc(n * 1.5),
}


def filled(size_of):
    def function(x):
        made = x.new_ones(size_of(x.shape[0])) * x.sum()
        return made, made[1:].cumsum(0)

    return function


def guarded(x):
    """The branch leaves a guard that has the choice in it."""
    n = x.shape[0]
    return x + 1 if torch.sym_ite(n > 4, n, n * 3) >= 6 else x - 1


VARYING = [{0: Dim.AUTO}]
CASES = [
    *(
        Case(name, filled(size_of), floats(6, 2), dynamic=VARYING, also=[(floats(n, 2),) for n in (3, 9, 12)])
        for name, size_of in SIZES.items()
    ),
    Case("choice-in-a-guard", guarded, floats(6, 2), dynamic=VARYING, also=[(floats(3, 2),), (floats(7, 2),)]),
]
