"""The options that commands share. Each is also a TORCHLESS_* variable."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

from torchless_service._settings import Source

_Command = TypeVar("_Command", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)


def option(flag: str, *names: str, **settings: Any) -> Callable[[_Command], _Command]:
    variable = "TORCHLESS_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, show_default=True, **settings)


def program_options(command: _Command) -> _Command:
    for add in (
        click.option("--json", "as_json", is_flag=True, help="Print JSON."),
        click.option("--model-name", help="Which model of an archive that holds several."),
        click.option(
            "--data", type=FILE, multiple=True, help="A file of external weights; by default, those beside it."
        ),
        click.argument("program", type=FILE),
    ):
        command = add(command)
    return command


def engine_options(command: _Command) -> _Command:
    for add in (
        option("--threads", type=click.IntRange(1, 1024), help="For one call; by default, the CPUs that are allowed."),
        option("--provider-option", "provider_options", multiple=True, metavar="KEY=VALUE", help="For the provider."),
        option("--provider", default="cpu", help="onnxruntime's execution provider, such as cuda or openvino."),
    ):
        command = add(command)
    return command


def providers_of(provider: str, options: Sequence[str]) -> list[tuple[str, dict[str, str]]]:
    if malformed := [text for text in options if "=" not in text]:
        raise click.BadParameter(f"{malformed[0]!r} is not KEY=VALUE", param_hint="--provider-option")
    return [(provider, dict(text.split("=", 1) for text in options))]


def source_of(program: Path, data: Sequence[Path] = (), model_name: str | None = None) -> Source:
    """With no data given, a `.pte` gets the `.ptd` of its own name, or else those of its folder that have no twin."""
    if not data and _identifier(program) in (b"ET", b"BP"):
        twin = program.with_suffix(".ptd")
        others = [path for path in sorted(program.parent.glob("*.ptd")) if not path.with_suffix(".pte").exists()]
        data = [twin] if twin.is_file() else [path for path in others if path.is_file() and _identifier(path) == b"FT"]
    return Source(program, data, model_name)


def _identifier(path: Path) -> bytes:
    """The letters by which a flatbuffer says what it is."""
    with path.open("rb") as file:
        return file.read(6)[4:]
