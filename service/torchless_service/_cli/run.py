"""`torchless run`."""

import os
from collections.abc import Sequence
from pathlib import Path

import click

import torchless
from torchless_service._cli.options import engine_options, program_options, providers_of, source_of
from torchless_service._cli.text import echo, print_json, value_text
from torchless_service._wire import values
from torchless_service._wire.requests import NPY, SAFETENSORS, Call, decode_call, decode_inputs, parse_json, read_npy
from torchless_service._wire.responses import JSON, describe_step, encode_outputs, negotiate

_MEDIA_TYPES = {".npy": NPY, ".safetensors": SAFETENSORS, ".json": JSON}


@click.command(context_settings={"ignore_unknown_options": True})  # so that -1 can be an input
@program_options
@click.argument("inputs", nargs=-1)
@click.option("--method", default="forward", show_default=True)
@click.option("--output", type=click.Path(dir_okay=False, path_type=Path), help="Save to .npy, .safetensors or .json.")
@click.option("--trace", is_flag=True, help="Show every instruction, and point at the first NaN or infinity.")
@engine_options
def run(
    program: Path,
    inputs: Sequence[str],
    data: Sequence[Path],
    model_name: str | None,
    as_json: bool,
    method: str,
    output: Path | None,
    trace: bool,
    provider: str,
    provider_options: Sequence[str],
    threads: int | None,
) -> None:
    """Run a method once.

    INPUTS are one .npy file or JSON value for each input, or a single file with the body of an HTTP call (- reads
    standard input). With none, tensors of ones are used.
    """
    if output and output.suffix not in _MEDIA_TYPES:
        raise click.BadParameter(f"the name must end in one of {', '.join(_MEDIA_TYPES)}", param_hint="--output")
    source, providers = source_of(program, data, model_name), providers_of(provider, provider_options)
    module = torchless.load(program, source.data, model_name, methods=[method], providers=providers, threads=threads)
    meta = module.method_meta(method)
    call = _read_call(inputs, meta) if inputs else Call(module.example_inputs(method), range(meta.num_outputs() or 0))
    media_type = negotiate(_MEDIA_TYPES[output.suffix] if output else JSON, call.specs(meta))
    stepped = module.method(method)
    stepped.set_inputs(call.inputs)
    report = _trace(stepped, as_json) if trace else {}
    if not trace:
        stepped.execute()
    outputs = call.select(stepped.get_outputs(), meta)
    if output:
        output.write_bytes(encode_outputs(outputs, media_type).content)
    if as_json:
        print_json({"outputs": [values.encode(value) for value in outputs.values()]} | report)
    else:
        for name, value in outputs.items():
            echo(f"{name}: {value_text(values.summarize(value))}")


def _read_call(arguments: Sequence[str], meta: torchless.MethodMeta) -> Call:
    if len(arguments) == 1 and (arguments[0] == "-" or _is_file(arguments[0])):
        with click.open_file(arguments[0], "rb") as file:
            return decode_call(file.read(), meta)
    return Call(decode_inputs([*map(_read_value, arguments)], meta, memoryview(b"")), range(meta.num_outputs() or 0))


def _read_value(argument: str) -> object:
    if _is_file(argument):
        return read_npy(Path(argument).read_bytes())
    try:
        return parse_json(argument)
    except torchless.InvalidArgumentError as error:
        raise click.UsageError(f"{argument[:60]!r} is not an option or a file, and is {error}") from error


def _is_file(argument: str) -> bool:
    return os.path.isfile(argument)  # noqa: PTH113  (pathlib raises on a name that is too long, as JSON may be)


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
