"""Times the kernels of a graph as onnxruntime runs it, after its own fusions, and names the layer of each."""

import dataclasses
import json
import tempfile
import time
from pathlib import Path
from typing import Any

from torchless._compiler.profiling.layers import Layers
from torchless._core.errors import InvalidArgumentError
from torchless._engine.jobs import Profile, TimedKernel
from torchless._engine.runner import Runner, start_state

_WARM_UPS = 2
_MIN_RUNS = 3
_MAX_RUNS = 25
_SECONDS = 2.0
_KERNEL_SUFFIX = "_kernel_time"


def profile(job: Profile) -> list[list[TimedKernel]]:
    """The kernels of each warm run, in order. It opens a session of its own, so it slows no call's."""
    with tempfile.TemporaryDirectory(prefix="torchless-profile-") as scratch:
        folder = Path(scratch)
        runner = Runner(job.graph, job.folder, dataclasses.replace(job.target, profile_folder=folder))
        runner = runner.for_inputs(job.inputs)
        if runner.session is None:
            raise InvalidArgumentError("the method computes nothing, so it has no profile", "NotSupported")
        _repeat(runner, job)
        events = json.loads(runner.session.end_profiling().read_text(errors="replace"))
        layers = Layers(job.folder / str(runner.graph.file), folder / "optimized.onnx")
    runs = [event for event in events if event["name"] == "model_run"][_WARM_UPS:]
    kernels = [event for event in events if event["cat"] == "Node" and event["name"].endswith(_KERNEL_SUFFIX)]
    kernels.sort(key=lambda event: event["ts"])
    return [_kernels_of(run, kernels, layers) for run in runs]


def _repeat(runner: Runner, job: Profile) -> None:
    """Each run starts on fresh state, since a method may refuse the same inputs a second time."""
    deadline = time.monotonic() + _SECONDS
    for count in range(_WARM_UPS + _MAX_RUNS):
        if count >= _WARM_UPS + _MIN_RUNS and time.monotonic() > deadline:
            return
        runner.run(job.inputs, start_state(job.state, job.folder, [job.graph]))


def _kernels_of(run: dict[str, Any], events: list[dict[str, Any]], layers: Layers) -> list[TimedKernel]:
    """A branch or a loop has an event of its own around those of its body, which would count them twice."""
    kernels = []
    for event in events:
        operator = event["args"]["op_name"]
        start_us = event["ts"] - run["ts"]
        if 0 <= start_us < run["dur"] and operator not in ("If", "Loop", "Scan"):
            layer = layers.of(event["name"].removesuffix(_KERNEL_SUFFIX))
            kernels.append(TimedKernel(layer, operator, start_us, event["dur"]))
    return kernels
