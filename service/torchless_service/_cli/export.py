"""`torchless export`. The work is in `exporting`, the one package that imports torch."""

import logging
import os
import shlex
import signal
import sys
import tempfile
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path

import click

import torchless
from torchless_service._cli.options import json_option
from torchless_service._cli.text import echo, print_json, working

_TASKS = click.Choice(("embed", "rerank", "classify-text", "classify-image", "generate"))
_LIBRARIES = ("torch", "transformers", "sentence_transformers")


@click.command()
@click.argument("name")
@click.argument("folder", metavar="DIR", type=click.Path(file_okay=False, path_type=Path))
@click.option("--task", type=_TASKS, help="By default, what the model's files say.")
@click.option(
    "--max-length",
    type=click.IntRange(16),
    help="The most tokens in a text. By default the model's own limit, and for generation at most 2048.",
)
@json_option
def export(name: str, folder: Path, task: str | None, max_length: int | None, as_json: bool) -> None:
    """Export a Hugging Face model to a folder that `serve` takes.

    NAME is a name on the hub, or a folder. DIR must be new or empty. This is the only command that needs PyTorch.
    """
    _require_empty(folder)
    _require_libraries()
    _quieten_libraries()
    with _staged(folder) as staging, working("Importing PyTorch") as show:
        from torchless_service._cli.exporting import export_model

        report = export_model(name, staging, task, max_length, lambda step: show(step, 0))
    for warning in report["warnings"]:
        echo(f"Note: {warning}", err=True)
    if as_json:
        print_json({"folder": str(folder)} | report)
        return
    echo(f"Exported {name} to {folder}, for the task {report['task']}.", fg="green", bold=True)
    echo(f"Its answers are within {report['largest_error']:.1e} of transformers' on {report['num_checks']} calls.")
    echo(f"Serve it with: torchless serve --model-repository {shlex.quote(str(_repository_of(folder)))}")


def _repository_of(folder: Path) -> Path:
    model = Path(os.path.abspath(folder))  # noqa: PTH100  (`resolve` would follow links)
    if model.name.isdecimal():
        model = model.parent
    is_nearby = model.parent.is_relative_to(Path.cwd())
    return model.parent.relative_to(Path.cwd()) if is_nearby else model.parent


def _require_empty(folder: Path) -> None:
    if folder.is_dir() and any(not path.name.startswith(".") for path in folder.iterdir()):
        message = f"{folder} is not empty, and an export overwrites nothing; remove it, or name a new folder"
        raise click.UsageError(message, click.get_current_context())


def _require_libraries() -> None:
    missing = [name.replace("_", "-") for name in _LIBRARIES if find_spec(name) is None]
    if missing:
        advice = "install the extra with: pip install 'torchless[export]'"
        raise torchless.Error(f"exporting needs {', '.join(missing)}; {advice}", "NotSupported")


def _quieten_libraries() -> None:
    """Their warnings are about their own internals. What matters to the export is checked, and reported by us."""
    warnings.simplefilter("ignore")
    logging.disable(logging.WARNING)
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")


@contextmanager
def _staged(folder: Path) -> Iterator[Path]:
    """Yields a hidden folder on the same disk, whose files go to `folder` only if the block succeeds."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # so that it cleans up, as Ctrl-C does
    folder = folder.resolve()
    nearest = next(path for path in (folder, *folder.parents) if path.exists())
    with tempfile.TemporaryDirectory(prefix=".exporting-", dir=nearest) as scratch:
        staging = Path(scratch, "model")  # the scratch folder itself can be read only by its owner
        staging.mkdir()
        yield staging
        _require_empty(folder)
        if not folder.exists():
            folder.parent.mkdir(parents=True, exist_ok=True)
            staging.rename(folder)
            return
        # It may be a mount point or a shell's directory, so it stays. The program comes last, for whoever watches.
        for path in sorted(staging.iterdir(), key=lambda path: path.suffix == ".pt2"):
            path.rename(folder / path.name)
