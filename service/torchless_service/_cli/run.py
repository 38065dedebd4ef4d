"""`torchless run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import torchless
from torchless_service._cli.inputs import TAKES_NEGATIVE_NUMBERS, advising_on_inputs, read_call
from torchless_service._cli.options import engine_options, load, precision_options, program_options, source_of
from torchless_service._cli.text import echo, notes_on, print_json, print_table, value_cells, value_text, working
from torchless_service._wire import values
from torchless_service._wire.requests import NPY, SAFETENSORS, Call
from torchless_service._wire.responses import JSON, describe_step, encode_outputs, negotiate

_MEDIA_TYPES = {".npy": NPY, ".safetensors": SAFETENSORS, ".json": JSON}


@click.command(context_settings=TAKES_NEGATIVE_NUMBERS)
@program_options
@click.argument("inputs", nargs=-1)
@click.option("--method", default="forward", show_default=True, help="The method to run.")
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Save to .npy, .safetensors or .json.")
@click.option("--trace", is_flag=True, help="Show every instruction, and point at the first NaN or infinity.")
@engine_options
@precision_options
def run(
    program: Path,
    inputs: Sequence[str],
    data: Sequence[Path],
    model_name: str | None,
    as_json: bool,
    method: str,
    output: Path | None,
    trace: bool,
    **engine: Any,
) -> None:
    """Run a method once.

    INPUTS are one .npy file or JSON value for each input, or a single file with the body of an HTTP call (- reads
    standard input). With none, tensors of ones are used.
    """
    if output and output.suffix not in _MEDIA_TYPES:
        raise click.BadParameter(f"the name must end in one of {', '.join(_MEDIA_TYPES)}", param_hint="--output")
    with working(f"Loading {program.name}"):
        module = load(source_of(program, data, model_name), methods=[method], **engine)
    meta, stepped = module.method_meta(method), module.method(method)
    for note in notes_on(meta):
        echo(f"Note: {note}", err=True)
    with advising_on_inputs():
        everything = range(meta.num_outputs() or 0)
        call = read_call(inputs, meta) if inputs else Call(module.example_inputs(method), everything)
        stepped.set_inputs(call.inputs)
    media_type = negotiate(_MEDIA_TYPES[output.suffix] if output else JSON, call.specs(meta))
    report = _trace(stepped, as_json) if trace else {}
    if not trace:
        with working(f"Running {method}"):
            stepped.execute()
    outputs = call.select(stepped.get_outputs(), meta)
    if output:
        output.write_bytes(encode_outputs(outputs, media_type).content)
    if as_json:
        print_json({"outputs": [values.encode(value) for value in outputs.values()]} | report)
    else:
        rows = ((name, *value_cells(values.summarize(value))) for name, value in outputs.items())
        print_table(("output", "type", "values", ""), rows)


def _trace(method: torchless.Method, quiet: bool) -> values.Json:
    """Steps to the end, printing as it goes unless it is `quiet`."""
    steps, first = [], None
    while method.step() and method.last_step:
        steps.append(step := describe_step(method.last_step, in_full=False))
        is_first = first is None and any(map(_is_not_finite, step["outputs"]))
        first = step if is_first else first
        if not quiet:
            echo(
                f"{step['index']:5}  {step['operator']}  {step['seconds'] * 1e3:.3f} ms"
                + "  <-- first NaN or infinity" * is_first
            )
            for arrow, key in (("in ", "inputs"), ("out", "outputs")):
                for summary in step[key]:
                    echo(f"{'':7}{arrow} {value_text(summary)}")
    if first and not quiet:
        echo(f"The first NaN or infinity is in the output of instruction {first['index']}, {first['operator']}.")
    return {"steps": steps, "first_non_finite": first and first["index"]}


def _is_not_finite(summary: values.Json) -> bool:
    return bool(summary.get("nan") or summary.get("infinite")) or (
        summary["tag"] == "Double" and isinstance(summary["value"], str)
    )
