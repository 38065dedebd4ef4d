"""`torchless compile`."""

import os
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import torchless
from torchless_service._cli.options import (
    engine_options,
    json_option,
    listing_of,
    load,
    model_repository_option,
    precision_options,
    programs_argument,
)
from torchless_service._cli.text import echo, notes_on, print_json, print_table, with_progress
from torchless_service._host.settings import Source


@click.command("compile")
@programs_argument
@model_repository_option
@json_option
@engine_options
@precision_options
def compile_programs(
    programs: Sequence[Path], model_repositories: Sequence[Path], as_json: bool, **engine: Any
) -> None:
    """Fill the cache, so that `serve` starts at once.

    Each of PROGRAMS is a file or a folder of them. Give the provider and precision that `serve` will be given.
    """
    listing = listing_of(programs, model_repositories)
    for path, reason in listing.passed_over.items():
        echo(f"Passed over {path}: {reason}", err=True)
    sources = [source for versions in listing.programs.values() for source in versions.values()]
    if not sources:
        raise click.UsageError("name a program, or a folder that holds some", click.get_current_context())
    cache = os.environ.get("TORCHLESS_CACHE_DIR")
    if cache and Path(cache).is_dir() and not os.access(cache, os.W_OK):
        raise PermissionError(f"the cache {cache} is read-only; set TORCHLESS_CACHE_DIR to a folder that is not")
    with torchless.Compiler() as compiler:
        shown = with_progress(sources, lambda source: f"Compiling {source.path.name}")
        results = [_compile(source, compiler, engine) for source in shown]
    ok = not any("error" in result for result in results)
    if as_json:
        print_json({"ok": ok, "results": results})
    else:
        print_table(("status", "program", "seconds", "notes"), map(_row, results), numeric=["seconds"])
    if not ok:
        raise SystemExit(1)


def _compile(source: Source, compiler: torchless.Compiler, engine: dict[str, Any]) -> dict[str, Any]:
    start = time.perf_counter()
    outcome: dict[str, Any] = {}
    try:
        with load(source, compiler=compiler, **engine) as module:
            outcome["methods"] = {name: module.method_meta(name) for name in module.method_names}
    except torchless.Error as error:
        outcome = {"error": str(error), "code": error.code}
    return {"program": str(source.path), "seconds": time.perf_counter() - start} | outcome


def _row(result: dict[str, Any]) -> tuple[str, ...]:
    seconds = f"{result['seconds']:.1f}"
    if "error" in result:
        return "failed", result["program"], seconds, result["error"]
    notes = [f"{name}: {note}" for name, meta in result["methods"].items() for note in notes_on(meta)]
    return "compiled", result["program"], seconds, "; ".join(notes)
