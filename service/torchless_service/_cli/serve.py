"""`torchless serve`."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import click

from torchless_service._cli.options import (
    FILE,
    engine_options,
    listing_of,
    model_repository_option,
    option,
    precision_options,
    programs_argument,
    providers_of,
)
from torchless_service._host.settings import Settings, Source

DEMO = Path(__file__).parents[1] / "demo"

_COUNT = click.IntRange(0)
_AMOUNT = click.FloatRange(0, 10**9, min_open=True)


def _setting(flag: str, name: str, kind: click.ParamType[Any], text: str) -> Callable[[Any], Any]:
    return option(flag, name, type=kind, default=getattr(Settings, name), help=text)


def _key(_: click.Context, __: click.Parameter, given: str | None) -> str | None:
    """A key from a file or a Secret often ends in a newline. An empty key is refused, as it is likely a mistake."""
    if given is None:
        return None
    key = given.strip()
    if not (key and key.isprintable()):
        raise click.BadParameter("a key is printable text, and not empty")
    return key


@click.command()
@programs_argument
@model_repository_option
@option("--watch", is_flag=True, help="Follow changes to the model repositories.")
@option("--demo", is_flag=True, help="Serve a digit classifier, as `digits` (.pt2) and `digits-pte` (.bpte).")
@_setting("--host", "host", click.STRING, "The address to listen on.")
@_setting("--port", "port", click.IntRange(0, 65535), "The port to listen on.")
@option("--grpc-port", type=click.IntRange(1, 65535), help="Serve the Open Inference Protocol over gRPC too.")
@option(
    "--model-root",
    "model_roots",
    multiple=True,
    type=click.Path(exists=True, file_okay=False, path_type=Path),
    help="A folder that requests may load from.",
)
@option("--state-dir", type=click.Path(file_okay=False, path_type=Path), help="Keep handles here across restarts.")
@_setting("--workers", "workers", click.IntRange(1, 1024), "Processes. With several, programs must be stateless.")
@option("--verify", is_flag=True, help="Refuse any program that fails on its bundled inputs.")
@engine_options
@precision_options
@_setting("--max-batch", "max_batch", click.IntRange(1, 2**16), "Join waiting calls, up to this many rows.")
@option("--api-key", callback=_key, help="A Bearer token that every request but the probes must have.")
@option("--admin-key", callback=_key, help="A Bearer token for loading and unloading.")
@option("--allow-host", "allowed_hosts", multiple=True, help="A name that requests may use, besides loopback's.")
@option("--allow-origin", "allowed_origins", multiple=True, help="Another origin whose pages may use the server.")
@option("--ssl-certfile", type=FILE, help="Serve HTTPS with this certificate.")
@option("--ssl-keyfile", type=FILE, help="The certificate's key.")
@option("--ssl-keyfile-password", help="That key's password.")
@option("--ssl-ca-certs", type=FILE, help="Require a client certificate that one of these has signed.")
@_setting("--max-body-mb", "max_body_mb", _AMOUNT, "A request's body, after decompression too.")
@_setting("--max-upload-mb", "max_upload_mb", _AMOUNT, "An upload's files together.")
@_setting("--max-memory-mb", "max_memory_mb", _AMOUNT, "What one program may inflate to, or declare.")
@_setting("--memory-budget-mb", "memory_budget_mb", _AMOUNT, "For all modules and calls; by default 80% of memory.")
@_setting("--max-modules", "max_modules", _COUNT, "Modules loaded at once.")
@_setting("--max-clones", "max_clones", _COUNT, "Clones alive at once.")
@_setting("--max-runs", "max_runs", _COUNT, "Stepped runs open at once.")
@_setting("--max-queue", "max_queue", _COUNT, "Calls waiting at once.")
@_setting("--call-timeout", "call_timeout_s", _AMOUNT, "Seconds for a call to wait and run.")
@_setting("--load-timeout", "load_timeout_s", _AMOUNT, "Seconds for a program to compile.")
@_setting("--stall-timeout", "stall_timeout_s", _AMOUNT, "Seconds for headers, or a pause in a body or answer.")
@_setting("--idle-timeout", "idle_timeout_s", click.FloatRange(0), "Seconds until an unused clone or run expires.")
@_setting("--drain-delay", "drain_delay_s", _COUNT, "Seconds to go on serving, unready, after SIGTERM.")
@_setting("--drain-timeout", "drain_timeout_s", _COUNT, "Seconds that SIGTERM waits for requests in progress.")
@option("--log-format", type=click.Choice(["json", "text"]), help="By default, text on a terminal and else json.")
@option("--access-log", is_flag=True, help="Log every request.")
@_setting("--slow-call", "slow_call_s", _AMOUNT, "Log a call that takes more seconds than this, with its stages.")
def serve(**parameters: Any) -> None:
    """Serve programs over HTTP. Each of PROGRAMS is a file or a folder of them, and a file's stem is its handle."""
    settings = _settings(**parameters)

    from torchless_service._process import run_server  # here, so that other commands need not wait for the web stack

    run_server(settings)


def parse_settings(arguments: Sequence[str]) -> Settings:
    return _settings(**serve.make_context("torchless serve", list(arguments)).params)


def _settings(
    programs: Sequence[Path],
    demo: bool,
    model_roots: Sequence[Path],
    provider: str | None,
    provider_options: Sequence[str],
    **rest: Any,
) -> Settings:
    if not rest["ssl_certfile"] and (rest["ssl_keyfile"] or rest["ssl_ca_certs"]):
        raise click.UsageError("HTTPS needs --ssl-certfile")
    if rest["watch"] and not rest["model_repositories"]:
        raise click.UsageError("--watch follows a --model-repository, and none is given")
    if rest["grpc_port"] == rest["port"]:
        raise click.UsageError("--grpc-port must differ from --port")
    listing = listing_of(programs, rest["model_repositories"])
    sources = listing.programs
    if demo:
        sources = {
            "digits": {1: Source(DEMO / "digits.pt2")},
            "digits-pte": {1: Source(DEMO / "digits.bpte")},
        } | sources
    roots = [root.absolute() for root in model_roots] + ([DEMO] if demo else [])
    providers = providers_of(provider, provider_options)
    return Settings(
        sources,
        unselected=listing.unselected,
        passed_over=listing.passed_over,
        model_roots=roots,
        providers=providers,
        **rest,
    )
