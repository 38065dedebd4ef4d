"""`torchless verify`."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import click

import torchless
from torchless_service._cli.options import FILE, engine_options, load, precision_options, program_options, source_of
from torchless_service._cli.text import echo, notes_on, print_json, print_table, working
from torchless_service._wire.bundles import decode_bundle


@click.command()
@program_options
@click.argument("cases", nargs=-1, type=FILE)
@click.option("--method", default="forward", show_default=True, help="The method that CASES are for.")
@click.option("--rtol", type=float, help="Relative tolerance.  [default: 0.001, or 0.03 in half precision]")
@click.option("--atol", type=float, help="Absolute tolerance.  [default: 0.0001, or 0.03 in half precision]")
@engine_options
@precision_options
def verify(
    program: Path,
    cases: Sequence[Path],
    data: Sequence[Path],
    model_name: str | None,
    as_json: bool,
    method: str,
    rtol: float | None,
    atol: float | None,
    **engine: Any,
) -> None:
    """Check a program's answers.

    Runs every method on its bundled inputs, or else on ones. The exit status is 1 if any fails.

    CASES are safetensors files of your own, keyed by the names of inputs and of expected outputs. By default
    they are the samples beside the program.
    """
    with working(f"Verifying {program.name}"):
        module = load(source_of(program, data, model_name), **engine)
        supplied = [decode_bundle(case.read_bytes(), module.method_meta(method)) for case in cases]
        # At another precision, the load has already held the program to its samples, by their similarity.
        samples = _samples(program, module) if engine["precision"] == "float32" else {}
        report = module.verify({method: supplied} if supplied else samples, rtol=rtol, atol=atol)
    for name in module.method_names:
        for note in notes_on(module.method_meta(name)):
            echo(f"Note on {name}: {note}", err=True)
    if as_json:
        print_json(report)
    else:
        print_table(("status", "method", "inputs", "result"), map(_row, report["results"]))
        if "advice" in report:
            echo()
            echo(report["advice"])
    if not report["ok"]:
        raise SystemExit(1)


def _samples(program: Path, module: torchless.Module) -> dict[str, list[torchless.Bundle]]:
    """It leaves out those of a method whose warnings say that the load could not use one."""
    found: dict[str, list[torchless.Bundle]] = {}
    for path in torchless.companions(program):
        method = path.name.partition(".")[0]
        if path.suffix == ".safetensors" and method in module.method_names:
            meta = module.method_meta(method)
            if not any("sample was left out" in warning for warning in meta.get("warnings", ())):
                with suppress(torchless.InvalidArgumentError):  # a sample may have other tensors too
                    found.setdefault(method, []).append(decode_bundle(path.read_bytes(), meta))
    return found


def _row(result: Mapping[str, Any]) -> tuple[str, ...]:
    numbered = f" {result['index']}" if result["source"] in ("bundled", "supplied") else ""
    largest = f"largest error {result['largest_error']['error']:.3g}" if "largest_error" in result else ""
    detail = result.get("error") or largest or "nothing to compare"
    return result["status"], result["method"], result["source"] + numbered, detail
