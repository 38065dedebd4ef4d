"""The options that commands share. Each is also a TORCHLESS_* variable."""

import functools
from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import click

import torchless
from torchless_service._host.settings import LoadOptions, Source
from torchless_service._models.repository import Listing, data_beside, list_repositories, programs_in

_Value = TypeVar("_Value")
_Command = TypeVar("_Command", bound=Callable[..., Any])

FILE = click.Path(exists=True, dir_okay=False, path_type=Path)
THREADS = click.IntRange(1, 1024)
PRECISIONS = ("float32", "int8", "int4", "bf16")
WANTS_JSON = "torchless.json"
"""The key in click's `Context.meta`, by which errors know to be JSON too."""


def option(flag: str, *names: str, **settings: Any) -> Callable[[_Command], _Command]:
    variable = "TORCHLESS_" + flag.removeprefix("--").replace("-", "_").upper()
    return click.option(flag, *names, envvar=variable, show_envvar=True, show_default=True, **settings)


def _note_json(context: click.Context, _: click.Parameter, wanted: bool) -> bool:
    context.meta[WANTS_JSON] = wanted
    return wanted


json_option = click.option("--json", "as_json", is_flag=True, callback=_note_json, help="Print JSON.")
programs_argument = click.argument(
    "programs", nargs=-1, type=click.Path(exists=True, path_type=Path), envvar="TORCHLESS_PROGRAMS"
)
model_repository_option = option(
    "--model-repository",
    "model_repositories",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder with a folder for each model, whose name is its handle.",
)
provider_options_option = option(
    "--provider-option", "provider_options", multiple=True, metavar="KEY=VALUE", help="For the provider."
)
plugins_option = option(
    "--plugin", "plugins", multiple=True, metavar="MODULE", help="A module or .py file with handlers or operators."
)


def _none_unless_given(context: click.Context, parameter: click.Parameter, value: _Value) -> _Value | None:
    """Leaves the default to the library, where it depends on the precision."""
    is_default = context.get_parameter_source(str(parameter.name)) is click.ParameterSource.DEFAULT
    return None if is_default else value


min_similarity_option = option(
    "--min-similarity",
    default=0.99,
    callback=_none_unless_given,
    type=click.FloatRange(0, 1),
    help="The least cosine similarity to float32 that another precision must reach. For int4 the default is 0.9.",
)


def program_options(command: _Command) -> _Command:
    for add in (
        json_option,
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
        option("--threads", type=THREADS, help="For each call. By default a lone call has every CPU that is allowed."),
        plugins_option,
        provider_options_option,
        option(
            "--provider",
            default="cpu",
            callback=_none_unless_given,
            help="Such as cuda or openvino, or a plug-in provider's library.",
        ),
    ):
        command = add(command)
    return command


def precision_options(command: _Command) -> _Command:
    precision = option(
        "--precision", default="float32", type=click.Choice([*PRECISIONS, "auto"]), help="Trade accuracy for speed."
    )
    return precision(min_similarity_option(command))


def load(
    source: Source, provider: str | None = None, provider_options: Sequence[str] = (), **options: Any
) -> torchless.Module:
    """`torchless.load`, with the values of `engine_options` and `precision_options`."""
    providers = providers_of(provider, provider_options)
    load = functools.partial(torchless.load, source.path, source.data, source.options.model_name, **options)
    if options.get("precision", "float32") == "float32":
        return load(providers=providers)

    from torchless_service._tasks.samples import samples_of  # here, since the tasks take a while to import

    return load(providers=providers, samples=samples_of(source, lambda: load(precision="float32")))


def providers_of(provider: str | None, options: Sequence[str]) -> list[tuple[str, dict[str, str]]]:
    """Empty if no provider is named, so that `auto` may try them all."""
    if malformed := [text for text in options if "=" not in text]:
        raise click.BadParameter(f"{malformed[0]!r} is not KEY=VALUE", param_hint="--provider-option")
    return [(provider or "cpu", dict(text.split("=", 1) for text in options))] if provider or options else []


def source_of(program: Path, data: Sequence[Path] = (), model_name: str | None = None) -> Source:
    """With no data given, an ExecuTorch program gets the data files that lie beside it."""
    return Source(program, data or data_beside(program), LoadOptions(model_name=model_name))


def listing_of(paths: Sequence[Path], repositories: Sequence[Path]) -> Listing:
    """The programs that are named, and then those that are found in model repositories."""
    named = _sources_of(paths)
    listing = list_repositories(repositories, taken=list(named))
    listing.programs = {handle: {1: source} for handle, source in named.items()} | listing.programs
    for path in paths:
        if path.is_dir() and not programs_in(path):
            advice = "if it has a folder for each model, or is in a folder that does, use --model-repository"
            listing.passed_over[path] = f"no program lies directly in it; {advice}"
    return listing


def _sources_of(paths: Sequence[Path]) -> dict[str, Source]:
    """The programs that files and folders stand for, by handle. Files that share a stem keep their suffixes."""
    files = dict.fromkeys(file for path in paths for file in (programs_in(path) if path.is_dir() else [path]))
    stems = Counter(file.stem for file in files)
    sources: dict[str, Source] = {}
    for file in files:
        handle = file.stem if stems[file.stem] == 1 else file.name
        if handle in sources:
            raise click.UsageError(
                f"{sources[handle].path} and {file} would both have the handle {handle!r}; rename one"
            )
        sources[handle] = source_of(file)
    return sources
