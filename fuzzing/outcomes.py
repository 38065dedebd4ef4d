"""The formats that a program is tried in, and what can come of each try."""

import random
from collections.abc import Collection
from dataclasses import dataclass
from enum import Enum

from fuzzing.program import Program

SHARES = {
    "pt2": 1.0,
    "onnx-torchscript": 1.0,
    "ptl": 0.5,
    "pt2-decomposed": 0.05,
    "onnx-dynamo": 0.05,
    "pte": 0.015,
    "pte-xnnpack": 0.025,
}
"""The share of the programs that goes to each format. The slow exporters get few."""


class Verdict(Enum):
    AGREES = "agrees"
    NARROWED = "sizes narrowed"
    """The calls agree until one has sizes that the exporter ruled out."""
    NOT_EXPORTED = "export failed"
    EXPORTER_WRONG = "exporter wrong"
    REFUSED = "refused"
    WRONG = "wrong tensor"
    FAILED = "failed"
    TURNED_OFF = "turned off"
    CRASHED = "crashed"

    @property
    def is_finding(self) -> bool:
        return self in (Verdict.WRONG, Verdict.FAILED, Verdict.TURNED_OFF, Verdict.CRASHED)


@dataclass(frozen=True)
class Outcome:
    verdict: Verdict
    detail: str = ""
    calls: int = 0
    """How many calls gave PyTorch's answer."""


def formats_for(program: Program, chosen: Collection[str] | None) -> list[str]:
    """The `chosen` formats, or else a seeded draw, without those that cannot express the program."""
    draws = random.Random(f"formats {program.seed}")
    names = chosen or [name for name, share in SHARES.items() if draws.random() < share]
    unfit = set()
    if program.is_stateful:
        unfit.add("onnx-dynamo")
    if any(statement.result is None for statement in program.statements):
        unfit.add("onnx-torchscript")  # this exporter loses writes through views
    return [name for name in names if name not in unfit]
