"""A call's inputs, from the command line."""

import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import click

import torchless
from torchless_service._wire.json_text import parse_json
from torchless_service._wire.requests import DecodedRequest, decode_inputs, decode_request, read_npy
from torchless_service._wire.tensors import BinaryData

TAKES_NEGATIVE_NUMBERS = {"ignore_unknown_options": True}


def read_request(arguments: Sequence[str], meta: torchless.MethodMeta) -> DecodedRequest:
    if len(arguments) == 1 and (arguments[0] == "-" or _is_file(arguments[0])):
        with click.open_file(arguments[0], "rb") as file:
            return decode_request(file.read(), meta)
    given = [_read_value(argument) for argument in arguments]
    inputs = decode_inputs(given, meta, BinaryData(memoryview(b"")))
    return DecodedRequest(inputs, range(meta.num_outputs() or 0))


@contextmanager
def advising_on_inputs() -> Iterator[None]:
    try:
        yield
    except torchless.InvalidArgumentError as error:
        error.add_note("Give a .npy file or a JSON value for each input; `torchless inspect` lists them.")
        raise


def _read_value(argument: str) -> object:
    if _is_file(argument):
        return read_npy(Path(argument).read_bytes())
    try:
        return parse_json(argument)
    except torchless.InvalidArgumentError as error:
        message = f"{argument[:60]!r} is not an option or a file, and is {error}"
        raise click.UsageError(message, click.get_current_context()) from error


def _is_file(argument: str) -> bool:
    return os.path.isfile(argument)  # noqa: PTH113  (pathlib raises on a name that is too long, as JSON may be)
