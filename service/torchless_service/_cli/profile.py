"""`torchless profile`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

from torchless_service._cli.inputs import TAKES_NEGATIVE_NUMBERS, advising_on_inputs, read_request
from torchless_service._cli.options import engine_options, load, precision_options, program_options, source_of
from torchless_service._cli.text import echo, notes_on, print_json, print_table, working
from torchless_service._wire.responses import dump_json

_OPERATORS_SHOWN = 8


@click.command(context_settings=TAKES_NEGATIVE_NUMBERS)
@program_options
@click.argument("inputs", nargs=-1)
@click.option("--method", default="forward", show_default=True, help="The method to time.")
@click.option("--depth", type=click.IntRange(1), help="Add layers up by this many parts of their names.")
@click.option("--top", default=20, show_default=True, type=click.IntRange(1), help="How many layers the table has.")
@click.option(
    "--trace", "--output", type=click.Path(dir_okay=False, path_type=Path), help="Save a Chrome trace to this file."
)
@engine_options
@precision_options
def profile(
    program: Path,
    inputs: Sequence[str],
    data: Sequence[Path],
    model_name: str | None,
    as_json: bool,
    method: str,
    depth: int | None,
    top: int,
    trace: Path | None,
    **engine: Any,
) -> None:
    """Show where a warm call's time goes, by the model's own layer names.

    INPUTS are as for `run`. With none, the program's bundled inputs are used, or else tensors of ones.
    """
    with working(f"Loading {program.name}"):
        module = load(source_of(program, data, model_name), methods=[method], **engine)
    meta = module.method_meta(method)
    for note in notes_on(meta):
        echo(f"Note: {note}", err=True)
    with working(f"Timing {method}"), advising_on_inputs():
        report = module.profile(method, read_request(inputs, meta).inputs if inputs else None)
    if trace:
        trace.write_bytes(dump_json(report))
    if as_json:
        print_json(report)
        return
    echo(f"{method}: {report['seconds'] * 1e3:.3f} ms in kernels, the median of {report['runs']} warm runs")
    echo(f"on {', '.join(report['inputs']) or 'no inputs'}", dim=True)
    echo()
    _print_rows("layer", _to_depth(report["layers"], depth), top)
    echo()
    _print_rows("operator", report["operators"], _OPERATORS_SHOWN)


def _to_depth(layers: Sequence[dict[str, Any]], depth: int | None) -> list[dict[str, Any]]:
    if depth is None:
        return list(layers)
    sums: dict[str, Counter[str]] = {}
    for layer in layers:
        name = ".".join(layer["name"].split(".")[:depth])
        sums.setdefault(name, Counter()).update(seconds=layer["seconds"], share=layer["share"])
    return sorted(({"name": name, **totals} for name, totals in sums.items()), key=lambda row: -row["seconds"])


def _print_rows(kind: str, rows: Sequence[dict[str, Any]], limit: int) -> None:
    shown = list(rows[:limit])
    if rest := rows[limit:]:
        totals = {key: sum(row[key] for row in rest) for key in ("seconds", "share")}
        shown.append({"name": f"and {len(rest)} more", **totals})
    cells = [
        (row["name"], f"{row['seconds'] * 1e3:.3f}", f"{row['share']:.1%}", " ".join(row.get("operators", ())[:3]))
        for row in shown
    ]
    print_table((kind, "ms", "share", ""), cells, numeric=("ms", "share"))
