"""Turns a Hugging Face model into a program, its assets and its samples. No other package imports torch."""

import gc
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch

import torchless
from torchless_service._cli.exporting import generation, images, text
from torchless_service._cli.exporting.checking import check_program
from torchless_service._cli.exporting.checkpoint import Checkpoint
from torchless_service._cli.exporting.recipe import ExportError, Recipe

_RECIPES: dict[str, Callable[[Checkpoint, Path], Recipe]] = {
    "embed": text.embedder,
    "rerank": text.reranker,
    "classify-text": text.classifier,
    "classify-image": images.classifier,
    "generate": generation.decoder,
}
_MAX_REASON = 600


def export_model(
    name: str, folder: Path, task: str | None, max_length: int | None, announce: Callable[[str], None]
) -> dict[str, Any]:
    """Fills an empty folder, and returns a report. Raises a `torchless.Error` unless the result matches the model."""
    announce(f"Loading {name}")
    with _explained(f"cannot load {name}"), torch.no_grad():
        checkpoint = Checkpoint.open(name, max_length)
        task = task or checkpoint.task()
        recipe = _RECIPES[task](checkpoint, folder)
    announce("Exporting")
    program = folder / "model.pt2"
    with _explained(f"torch.export cannot export {name}"), torch.no_grad():
        recipe.save(program)
    checks = recipe.checks
    notes = recipe.notes
    del recipe  # the model's weights would otherwise be in memory beside the program's
    gc.collect()

    announce("Checking against transformers")
    error, warnings = check_program(program, task, checks)
    return {"task": task, "num_checks": len(checks), "largest_error": error, "warnings": [*notes, *warnings]}


@contextmanager
def _explained(failure: str) -> Iterator[None]:
    """These libraries raise exceptions of every class, some with pages of text."""
    try:
        yield
    except torchless.Error:
        raise
    except Exception as error:
        reason = " ".join(str(error).split())[:_MAX_REASON] or type(error).__name__
        raise ExportError(f"{failure}: {reason}") from error
