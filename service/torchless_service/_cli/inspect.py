"""`torchless inspect`."""

from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import click

import torchless
from torchless_service._cli.options import program_options, source_of
from torchless_service._cli.text import echo, print_json
from torchless_service._wire.values import spelled


@click.command()
@program_options
def inspect(program: Path, data: Sequence[Path], model_name: str | None, as_json: bool) -> None:
    """Show a program's methods, and whether it will run. The exit status is 1 if it will not."""
    source = source_of(program, data, model_name)
    report = torchless.inspect(source.path, source.data, source.model_name)
    if as_json:
        print_json(spelled(report))
    else:
        for line in _lines(program, report):
            echo(line)
    if not report["runnable"]:
        raise SystemExit(1)


def _lines(program: Path, report: Mapping[str, Any]) -> Iterator[str]:
    yield f"{program.name}: {report['format']}, {'will run' if report['runnable'] else 'will NOT run'}"
    for item in report["missing"]:
        yield f"  missing {item['kind']} {item['name']}" + (f": {item['reason']}" if item["reason"] else "")
    for name, meta in report["methods"].items():
        yield ""
        yield f"{name}: {meta['num_instructions']} instructions" + (", stateful" if meta["stateful"] else "")
        if "uncallable" in meta:
            yield f"  cannot be called: {meta['uncallable']}"
        yield from (f"  warning: {warning}" for warning in meta.get("warnings", ()))
        width = max((len(spec["name"]) for spec in meta["inputs"] + (meta["outputs"] or [])), default=0)
        for kind in ("input", "output"):
            for spec in meta[f"{kind}s"] or ():
                yield f"  {kind:9}  {spec['name']:{width}}  {_type(spec)}"
        for index, bundle in enumerate(report["bundled_inputs"].get(name, ())):
            expected = f" -> {', '.join(bundle['expected'])}" if "expected" in bundle else ""
            yield f"  {'' if index else 'bundled':9}  {', '.join(bundle['inputs'])}{expected}"
        if meta["backends"]:
            yield "  backends   " + ", ".join(
                f"{name} x{meta['backends'].count(name)}" for name in sorted({*meta["backends"]})
            )
        for index, (operator, count) in enumerate(
            sorted(meta["operators"].items(), key=lambda item: (-item[1], item[0]))
        ):
            yield f"  {'' if index else 'operators':9}  {operator} x{count}"


def _type(spec: Mapping[str, Any]) -> str:
    if spec["tag"] != "Tensor":
        return str(spec["tag"] or "number") + (f" = {spec['value']!r}" if "value" in spec else "")
    if spec["shape"] is None:
        return str(spec["dtype"] or "Tensor")
    sizes = zip(spec["shape"], spec["max_shape"], strict=True)
    words = [str(size) if size >= 0 else "any" if most is None else f"<={most}" for size, most in sizes]
    return f"{spec['dtype']}[{', '.join(words)}]"
