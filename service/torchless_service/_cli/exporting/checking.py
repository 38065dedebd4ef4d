"""Runs an exported program in torchless, and compares it with the model that it came from."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torchless
from torchless_service._cli.exporting.recipe import Case, ExportError

_TOLERANCE = 1e-4
"""For outputs of up to 1. It grows with the largest output, since rounding errors do."""


def check_program(program: Path, cases: Sequence[Case], notes: Sequence[str]) -> dict[str, Any]:
    expected = [[value.numpy() for value in (case.outputs or {}).values()] for case in cases]
    largest = max(float(abs(value).max()) for outputs in expected for value in outputs)
    with torchless.load(program) as module:
        meta = module.method_meta()
        inputs = [[case.inputs[spec["name"]].numpy() for spec in meta["inputs"]] for case in cases]
        bundles = [torchless.Bundle(*call) for call in zip(inputs, expected, strict=True)]
        report = module.verify({"forward": bundles}, atol=_TOLERANCE * max(1, largest))
    results = [result for result in report["results"] if result["source"] == "supplied"]
    for result, call in zip(results, inputs, strict=True):
        if result["status"] != "passed":
            shape = list(call[0].shape)
            raise ExportError(f"the program differs from transformers on an input of shape {shape}: {result['error']}")
    return {
        "num_checks": len(results),
        "largest_error": max(result["largest_error"]["error"] for result in results),
        "warnings": [*notes, *meta.get("warnings", ())],
    }
