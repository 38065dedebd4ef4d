"""`torchless serve`."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import click

from torchless_service._cli.options import engine_options, option, providers_of, source_of
from torchless_service._settings import Settings, Source

DEMO = Path(__file__).parents[1] / "demo"
_SUFFIXES = (".pt2", ".pte", ".bpte", ".ptl", ".onnx")


@click.command()
@click.argument("programs", nargs=-1, type=click.Path(exists=True, path_type=Path), envvar="TORCHLESS_PROGRAMS")
@option("--demo", is_flag=True, help="Serve a digit classifier, as `digits` (.pt2) and `digits-pte`.")
@option("--host", default="127.0.0.1")
@option("--port", default=8000, type=click.IntRange(0, 65535))
@option(
    "--model-root",
    "model_roots",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder that requests may load from.",
)
@engine_options
@option(
    "--idle-timeout", "idle_timeout_s", default=600.0, type=click.FloatRange(0), help="Seconds, for clones and runs."
)
@option("--max-runs", default=16, type=click.IntRange(0), help="Stepped runs open at once.")
@option("--verify", is_flag=True, help="Refuse any program that fails on its bundled inputs.")
def serve(
    programs: Sequence[Path],
    demo: bool,
    host: str,
    port: int,
    model_roots: Sequence[Path],
    provider: str,
    provider_options: Sequence[str],
    threads: int | None,
    idle_timeout_s: float,
    max_runs: int,
    verify: bool,
) -> None:
    """Serve programs over HTTP. Each of PROGRAMS is a file or a folder of them, and a file's stem is its handle."""
    import uvicorn  # here, so that the other commands and --help need not wait for the web stack

    from torchless_service._app import create_app

    sources = _by_handle(programs)
    if demo:
        sources = {"digits": Source(DEMO / "digits.pt2"), "digits-pte": Source(DEMO / "digits.pte")} | sources
    roots = [root.absolute() for root in model_roots] + ([DEMO] if demo else [])
    settings = Settings(
        sources, roots, providers_of(provider, provider_options), threads, idle_timeout_s, max_runs, verify
    )
    failures: list[str] = []

    def stop(reason: str) -> None:
        failures.append(reason)
        server.should_exit = True

    server = uvicorn.Server(uvicorn.Config(create_app(settings, stop), host, port, access_log=False, ws="none"))
    try:
        server.run()
    except KeyboardInterrupt:  # uvicorn raises it again after shutting down
        return
    if failures:
        raise click.ClickException(failures[0])


def _by_handle(paths: Sequence[Path]) -> dict[str, Source]:
    """Files that share a stem keep their suffixes in their handles."""
    files: list[Path] = []
    for path in paths:
        inside = sorted(path.iterdir()) if path.is_dir() else []
        files += [item for item in inside if item.suffix.lower() in _SUFFIXES and item.name[0] != "."] or [
            path
        ] * path.is_file()
    stems, sources = Counter(file.stem for file in dict.fromkeys(files)), dict[str, Source]()
    for file in dict.fromkeys(files):
        handle = file.stem if stems[file.stem] == 1 else file.name
        if handle in sources:
            raise click.UsageError(
                f"{sources[handle].path} and {file} would both have the handle {handle!r}; rename one"
            )
        sources[handle] = source_of(file)
    return sources
