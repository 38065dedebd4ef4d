"""Loads a recorded program, makes its calls, and says where torchless differs from PyTorch."""

import os
import tempfile
import traceback
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import numpy as np

import torchless
from tests.operators.comparing import assert_near, assert_same
from tests.operators.isolation import Died, isolated
from tests.operators.store import Array, Call, Recording, unpacked
from torchless._ops import LOWERINGS
from torchless._ops.support.registry import Lowering

_NAMES = {id(lowering): name for name, lowering in LOWERINGS.items()}


@dataclass
class Outcome:
    faults: list[str] = field(default_factory=list)
    reached: set[str] = field(default_factory=set)
    """The overloads whose lowerings ran, in a program that loaded."""
    loaded: bool = False
    refusals: list[str] = field(default_factory=list)
    """The calls that PyTorch answers, and that were refused as they may be."""


def replay(recordings: Sequence[Recording]) -> list[Outcome]:
    """An outcome for each. If a load or a call ends the process, that is a fault of its recording alone."""
    outcomes = [Outcome() for _ in recordings]
    steps = []
    owners = []
    for recording, outcome in zip(recordings, outcomes, strict=True):
        for call in (None, *recording.calls):
            steps.append((recording, call))
            owners.append(outcome)
    with tempfile.TemporaryDirectory() as folder:
        results = isolated(_Player(Path(folder)).take, steps)
    for (_, call), outcome, result in zip(steps, owners, results, strict=True):
        place = "the load" if call is None else _described(call)
        if isinstance(result, Died):
            result = Outcome([f"the process died ({result.cause})"])
        outcome.faults += [f"{place}: {fault}" for fault in result.faults]
        outcome.refusals += [f"{place}: {refusal}" for refusal in result.refusals]
        outcome.reached |= result.reached
        outcome.loaded |= result.loaded
    return outcomes


class _Player:
    """Lives in the child, and keeps the module of the latest recording."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._recording = None
        self._module = None

    def take(self, step: tuple[Recording, Call | None]) -> Outcome:
        """Loads the recording, or makes one of its calls. A child that follows a dead one has to load first."""
        recording, call = step
        try:
            if call is None:
                return self._load(recording)
            if recording is not self._recording:
                self._load(recording)
            return Outcome() if self._module is None else _make(call, self._module, recording.rounded)
        except Exception:
            return Outcome([traceback.format_exc()])

    def _load(self, recording: Recording) -> Outcome:
        self._recording = recording
        self._module = None
        folder = Path(tempfile.mkdtemp(dir=self._folder))
        os.environ["TORCHLESS_CACHE_DIR"] = str(folder / "cache")
        path = folder / f"model{Path(recording.name).suffix}"
        path.write_bytes(recording.program)
        try:
            with mock.patch.object(Lowering, "bind", autospec=True, side_effect=Lowering.bind) as bind:
                self._module = torchless.load(path, threads=1, precision=recording.precision)
        except torchless.LoadError as error:
            is_expected = recording.refused is not None and recording.refused in str(error)
            return Outcome([] if is_expected else [f"refused: {error}"])
        if recording.refused is not None:
            return Outcome([f"it should be refused with {recording.refused!r}"])
        return Outcome(reached={_NAMES[id(call.args[0])] for call in bind.call_args_list}, loaded=True)


def _make(call: Call, module: torchless.Module, rounded: bool) -> Outcome:
    try:
        got = module.forward(*unpacked(call.inputs))
    except torchless.InvalidArgumentError as error:
        if call.outputs is None:
            return Outcome()
        return Outcome(refusals=[f"refused: {error}"]) if call.lenient else Outcome([f"refused: {error}"])
    if call.outputs is None and call.lenient and not any(map(np.size, got)):
        return Outcome()
    if call.outputs is None:
        return Outcome(["answered, where PyTorch rejects the inputs"])
    try:
        (assert_near if rounded else assert_same)(got, unpacked(call.outputs))
    except AssertionError as error:
        return Outcome([f"wrong: {error}"])
    return Outcome()


def _described(call: Call) -> str:
    return ", ".join(
        f"{value.dtype}{value.shape}" if isinstance(value, Array) else repr(value) for value in call.inputs
    )
