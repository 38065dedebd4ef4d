"""`torchless inspect`."""

from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import torchless
from torchless_service._cli.options import plugins_option, program_options, source_of
from torchless_service._cli.text import echo, print_json, print_table, working


@click.command()
@program_options
@plugins_option
def inspect(program: Path, data: Sequence[Path], model_name: str | None, as_json: bool, plugins: Sequence[str]) -> None:
    """Show a program's methods, and whether it will run.

    The exit status is 1 if it will not.
    """
    source = source_of(program, data, model_name)
    with working(f"Reading {program.name}"):
        report = torchless.inspect(source.path, source.data, source.options.model_name, plugins=plugins)
    if as_json:
        print_json(report)
    else:
        if report["runnable"]:
            echo(f"{program.name}: {report['format']}, will run", fg="green", bold=True)
        else:
            echo(f"{program.name}: {report['format']}, will NOT run", fg="red", bold=True)
        for item in report["missing"]:
            echo(f"  missing {item['kind']} {item['name']}" + (f": {item['reason']}" if item["reason"] else ""))
        for name, meta in report["methods"].items():
            echo()
            stateful = ", stateful" if meta["stateful"] else ""
            echo(f"{name}: {meta['num_instructions']} instructions{stateful}", bold=True)
            print_table(("kind", "name", "type"), _values(meta))
            echo()
            print_table((), _details(meta, report["bundled_inputs"].get(name, ())))
    if not report["runnable"]:
        raise SystemExit(1)


def _values(meta: Mapping[str, Any]) -> Iterator[tuple[str, str, str]]:
    for kind in ("input", "output"):
        yield from ((kind, spec["name"], _type(spec)) for spec in meta[f"{kind}s"] or ())


def _details(meta: Mapping[str, Any], bundles: Sequence[Mapping[str, Sequence[str]]]) -> Iterator[tuple[str, str]]:
    if "uncallable" in meta:
        yield "warning", f"it cannot be called: {meta['uncallable']}"
    yield from (("warning", warning) for warning in meta.get("warnings", ()))
    yield from (("bundled", " -> ".join(map(", ".join, bundle.values()))) for bundle in bundles)
    for title, counts in (("backends", Counter(meta["backends"])), ("operators", Counter(meta["operators"]))):
        if counts:
            yield title, ", ".join(f"{name} x{count}" for name, count in counts.most_common())


def _type(spec: Mapping[str, Any]) -> str:
    if spec["tag"] != "Tensor":
        return str(spec["tag"] or "number") + (f" = {spec['value']!r}" if "value" in spec else "")
    if spec["shape"] is None:
        return str(spec["dtype"] or "Tensor")
    sizes = zip(spec["shape"], spec["max_shape"], strict=True)
    words = [_size(size, bound) for size, bound in sizes]
    return f"{spec['dtype']}[{', '.join(words)}]"


def _size(size: int, bound: int | None) -> str:
    if size >= 0:
        return str(size)
    return "any" if bound is None else f"<={bound}"
