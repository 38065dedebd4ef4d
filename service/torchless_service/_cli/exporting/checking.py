"""Loads an export as the server will, and compares it with the model that it came from."""

from collections.abc import Sequence
from contextlib import closing
from pathlib import Path
from typing import Any

import torchless
from torchless_service._cli.exporting.recipe import Case, ExportError
from torchless_service._host.metrics import Metrics
from torchless_service._host.settings import Settings, Source
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.loader import Loader
from torchless_service._tasks.detection import attach_tasks
from torchless_service._tasks.samples import samples_of

_TOLERANCE = 1e-4
"""For outputs of up to 1. It grows with the largest output, since rounding errors do."""
_NO_LIMITS = Settings(max_memory_mb=10**9, memory_budget_mb=10**9, load_timeout_s=24 * 3600)


def check_program(program: Path, task: str, cases: Sequence[Case]) -> tuple[float, list[str]]:
    """Returns the largest error, and warnings. Raises ExportError if the program's answers are not the model's."""
    with closing(Loader(_NO_LIMITS, Metrics(), attach_tasks, samples_of)) as loader:
        loaded = loader.load(Source(program))
        with loaded.module as module:
            return _largest_error(module, cases), _warnings(loaded, task)


def _largest_error(module: torchless.Module, cases: Sequence[Case]) -> float:
    names = [spec["name"] for spec in module.method_meta()["inputs"]]
    inputs = [[case.inputs[name].numpy() for name in names] for case in cases]
    expected = [[value.numpy() for value in (case.outputs or {}).values()] for case in cases]
    bundles = [torchless.Bundle(*call) for call in zip(inputs, expected, strict=True)]
    largest = max(float(abs(value).max()) for outputs in expected for value in outputs)
    report = module.verify({"forward": bundles}, atol=_TOLERANCE * max(1, largest))

    results: list[dict[str, Any]] = [result for result in report["results"] if result["source"] == "supplied"]
    for result, call in zip(results, inputs, strict=True):
        if result["status"] != "passed":
            shape = list(call[0].shape)
            raise ExportError(f"the program differs from transformers on an input of shape {shape}: {result['error']}")
    return max(float(result["largest_error"]["error"]) for result in results)


def _warnings(loaded: LoadedModule, task: str) -> list[str]:
    """A sound program may still lack its task, as when its images need a step that the server does not have."""
    warnings = [*loaded.meta("forward").get("warnings", ()), *loaded.warnings]
    if task not in loaded.tasks and not loaded.warnings:
        warnings.append(f'the server will not find its task unaided; load it with the option "task": "{task}"')
    return warnings
