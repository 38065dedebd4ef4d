"""Printing. rich is imported only when it is used, so that `--json` and `--help` do not wait for it."""

import math
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeVar

import click

from torchless_service._wire.responses import dump_json
from torchless_service._wire.values import json_safe

_Item = TypeVar("_Item")

_COLOURS = dict.fromkeys(("passed", "compiled", "best"), "green") | {"failed": "red", "skipped": "yellow"}
_PIPE_WIDTH = 1000  # a file or a pipe gets each row on one line


def printable(text: str) -> str:
    """Names come from files, so control characters are shown, and never sent to the terminal."""
    return "".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in text)


def echo(line: str = "", **style: Any) -> None:
    click.secho(printable(line), **style)


def print_json(content: object) -> None:
    click.echo(dump_json(json_safe(content)))


def print_table(headings: Sequence[str], rows: Iterable[Sequence[object]], numeric: Sequence[str] = ()) -> None:
    """The columns named in `numeric` are aligned on the right. A status in the first column gets its colour."""
    from rich.console import Console
    from rich.table import Column, Table
    from rich.text import Text

    columns = (Column(name, justify="right" if name in numeric else "left", overflow="fold") for name in headings)
    table = Table(*columns, show_header=bool(headings), box=None, pad_edge=False, header_style="dim")
    for row in rows:
        first, *rest = (printable(str(cell)) for cell in row)
        table.add_row(Text(first, _COLOURS.get(first, "")), *map(Text, rest))  # a plain string would be read as markup
    console = Console(width=None if sys.stdout.isatty() else _PIPE_WIDTH)
    with console.capture() as capture:
        console.print(table)
    click.echo("\n".join(line.rstrip() for line in capture.get().splitlines()))


@contextmanager
def working(label: str, total: int | None = None) -> Iterator[Callable[[str, int], None]]:
    """Shows progress on standard error, if that is a terminal. Yields a function that sets the label and count."""
    if not sys.stderr.isatty():
        yield lambda *_: None
        return
    from rich import progress
    from rich.console import Console

    bar = [progress.BarColumn(), progress.MofNCompleteColumn()] if total else []
    text = progress.TextColumn("{task.description}", markup=False)
    columns = progress.SpinnerColumn(), *bar, progress.TimeElapsedColumn(), text
    with progress.Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as shown:
        task = shown.add_task(printable(label), total=total)
        yield lambda label, done: shown.update(task, description=printable(label), completed=done)


def with_progress(items: Sequence[_Item], label_of: Callable[[_Item], str]) -> Iterator[_Item]:
    with working("", len(items)) as update:
        for done, item in enumerate(items):
            update(label_of(item), done)
            yield item


def notes_on(meta: Mapping[str, Any]) -> list[str]:
    """What a user should know of how a method was compiled."""
    notes = list(meta.get("warnings", ()))
    if "auto" in meta:
        notes.append(f"auto chose {_attempt(meta['auto'])}; it tried {', '.join(map(_attempt, meta['auto']['tried']))}")
    report = meta.get("precision")
    if report is None:
        return notes
    if report.get("why_uncalibrated"):
        notes.append(f"int8 leaves convolutions in float32 and fixes no scale, since {report['why_uncalibrated']}")
    if report["num_layers"] == 0:
        return [*notes, f"no layer suits {report['name']}, so it runs in float32"]
    words = {"cosine_similarity": "cosine similarity", "largest_error": "largest error", "share_equal": "share equal"}
    figures = ", ".join(f"{word} {report[key]:.5g}" for key, word in words.items() if report[key] is not None)
    kept = f"; {len(report['float_layers'])} of {report['num_layers']} layers in float" if report["num_layers"] else ""
    return [*notes, f"{report['name']} on {report['inputs']} inputs: {figures}{kept}"]


def _attempt(attempt: Mapping[str, Any]) -> str:
    setting = f"{attempt['precision']} on {attempt['provider']}"
    if "seconds" in attempt:
        return f"{setting} ({attempt['seconds'] * 1e3:.3g} ms)"
    return f"{setting} ({attempt['refused']})" if "refused" in attempt else setting


def value_text(summary: Mapping[str, Any]) -> str:
    """One line for what `values.summarize` gives."""
    return " ".join(filter(None, value_cells(summary)))


def value_cells(summary: Mapping[str, Any]) -> tuple[str, str, str]:
    """The type, the first values, and if there are more, their range."""
    if summary["tag"] != "Tensor":
        return str(summary["tag"]), repr(summary["value"]) if "value" in summary else "", ""
    first = ", ".join(f"{item:.5g}" if isinstance(item, float) else str(item) for item in summary["first"])
    kind = f"{summary['dtype']}{summary['shape']}"
    if math.prod(summary["shape"]) == len(summary["first"]):
        return kind, f"[{first}]", ""
    notes = [] if summary["min"] is None else [f"from {summary['min']:.5g} to {summary['max']:.5g}"]
    notes += [f"{summary[key]} {word}" for key, word in (("nan", "NaN"), ("infinite", "infinite")) if summary[key]]
    return kind, f"[{first}, ...]", ", ".join(notes)
