"""`torchless run`."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import click

import torchless
from torchless_service._cli.inputs import TAKES_NEGATIVE_NUMBERS, advising_on_inputs, read_request
from torchless_service._cli.options import engine_options, load, precision_options, program_options, source_of
from torchless_service._cli.text import echo, notes_on, print_json, print_table, value_cells, value_text, working
from torchless_service._wire import values
from torchless_service._wire.requests import NPY, SAFETENSORS, DecodedRequest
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
    meta = module.method_meta(method)
    stepped = module.method(method)
    for note in notes_on(meta):
        echo(f"Note: {note}", err=True)
    with advising_on_inputs():
        everything = range(meta.num_outputs() or 0)
        request = read_request(inputs, meta) if inputs else DecodedRequest(module.example_inputs(method), everything)
        stepped.set_inputs(request.inputs)
    media_type = negotiate(_MEDIA_TYPES[output.suffix] if output else JSON, request.output_specs(meta))
    report: values.Json = {}
    if trace:
        report = _trace(stepped, quiet=as_json)
    else:
        with working(f"Running {method}"):
            stepped.execute()
    outputs = request.select(stepped.get_outputs(), meta)
    if output:
        output.write_bytes(encode_outputs(outputs, media_type).content)
    if as_json:
        print_json({"outputs": [values.encode(value) for value in outputs.values()]} | report)
    else:
        rows = ((name, *value_cells(values.summarize(value))) for name, value in outputs.items())
        print_table(("output", "type", "values", ""), rows)


def _trace(method: torchless.Method, quiet: bool) -> values.Json:
    """Steps to the end, printing as it goes unless it is `quiet`."""
    steps = []
    culprit = None
    while method.step() and method.last_step:
        step = describe_step(method.last_step, in_full=False)
        steps.append(step)
        if culprit is None and any(map(_is_not_finite, step["outputs"])):
            culprit = step
        if not quiet:
            _print_step(step, is_culprit=step is culprit)
    if culprit and not quiet:
        echo(f"The first NaN or infinity is in the output of instruction {culprit['index']}, {culprit['operator']}.")
    if not quiet:
        echo("These times are of cold operators, each run alone. `torchless profile` times a real call.", dim=True)
    return {"steps": steps, "first_non_finite": culprit["index"] if culprit else None}


def _print_step(step: values.Json, is_culprit: bool) -> None:
    pointer = "  <-- first NaN or infinity" if is_culprit else ""
    echo(f"{step['index']:5}  {step['operator']}  {step['seconds'] * 1e3:.3f} ms{pointer}")
    for summary in step["inputs"]:
        echo(f"       in  {value_text(summary)}")
    for summary in step["outputs"]:
        echo(f"       out {value_text(summary)}")


def _is_not_finite(summary: values.Json) -> bool:
    if summary["tag"] == "Double":
        return isinstance(summary["value"], str)  # JSON spells these as strings
    return bool(summary.get("nan") or summary.get("infinite"))
