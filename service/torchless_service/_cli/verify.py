"""`torchless verify`."""

from collections.abc import Sequence
from pathlib import Path

import click

import torchless
from torchless_service._cli.options import FILE, engine_options, program_options, providers_of, source_of
from torchless_service._cli.text import echo, print_json
from torchless_service._wire.bundles import decode_bundle
from torchless_service._wire.values import spelled


@click.command()
@program_options
@click.argument("cases", nargs=-1, type=FILE)
@click.option("--method", default="forward", show_default=True, help="The method that CASES are for.")
@click.option("--rtol", type=float, help="Relative tolerance.  [default: 0.001, or 0.03 in half precision]")
@click.option("--atol", type=float, help="Absolute tolerance.  [default: 0.0001, or 0.03 in half precision]")
@engine_options
def verify(
    program: Path,
    cases: Sequence[Path],
    data: Sequence[Path],
    model_name: str | None,
    as_json: bool,
    method: str,
    rtol: float | None,
    atol: float | None,
    provider: str,
    provider_options: Sequence[str],
    threads: int | None,
) -> None:
    """Run every method on its bundled inputs, or else on ones. The exit status is 1 if any fails.

    CASES are safetensors files of your own, keyed by the names of inputs and of expected outputs.
    """
    source, providers = source_of(program, data, model_name), providers_of(provider, provider_options)
    module = torchless.load(program, source.data, model_name, providers=providers, threads=threads)
    supplied = [decode_bundle(case.read_bytes(), module.method_meta(method)) for case in cases]
    report = module.verify({method: supplied} if supplied else {}, rtol=rtol, atol=atol)
    if as_json:
        print_json(spelled(report))
    else:
        for result in report["results"]:
            numbered = f" {result['index']}" if result["source"] in ("bundled", "supplied") else ""
            largest = f"largest error {result['largest_error']['error']:.3g}" if "largest_error" in result else ""
            detail = result.get("error") or largest or "nothing to compare"
            echo(f"{result['status']:8} {result['method']} ({result['source']}{numbered}): {detail}")
        if "advice" in report:
            echo(report["advice"])
    if not report["ok"]:
        raise SystemExit(1)
