"""Printing."""

from collections.abc import Mapping
from typing import Any

import click

from torchless_service._wire.responses import dump_json


def echo(line: str) -> None:
    """Names come from files, so control characters are shown, and never sent to the terminal."""
    click.echo("".join(letter if letter.isprintable() else repr(letter)[1:-1] for letter in line))


def print_json(content: object) -> None:
    click.echo(dump_json(content))


def value_text(summary: Mapping[str, Any]) -> str:
    """One line for what `values.summarize` gives."""
    if summary["tag"] != "Tensor":
        return str(summary["tag"]) + (f" {summary['value']!r}" if "value" in summary else "")
    first = ", ".join(f"{item:.5g}" if isinstance(item, float) else str(item) for item in summary["first"])
    text = f"{summary['dtype']}{summary['shape']} [{first}"
    if len(summary["first"]) < 8 or summary["shape"] == [8]:
        return f"{text}]"
    notes = [] if summary["min"] is None else [f"from {summary['min']:.5g} to {summary['max']:.5g}"]
    notes += [f"{summary[key]} {word}" for key, word in (("nan", "NaN"), ("infinite", "infinite")) if summary[key]]
    return f"{text}, ...] {', '.join(notes)}"
