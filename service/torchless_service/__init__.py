"""The torchless server, its client and the `torchless` command."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI

    from torchless_service._client import Client, RemoteModule

__all__ = ["Client", "RemoteModule", "create_app"]


def __getattr__(name: str) -> object:
    """Imports the client on first use, so that the command and the server start without its HTTP library."""
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from torchless_service._client import Client, RemoteModule

    return {"Client": Client, "RemoteModule": RemoteModule}[name]


def create_app(arguments: Sequence[str] = ()) -> "FastAPI":
    """The server as an ASGI application, for another host to run, such as Ray Serve.

    `arguments` are those of `torchless serve`, and the TORCHLESS_* variables count too. Its lifespan starts once every
    program has loaded, and fails if one that is named cannot. `--host` only says whether it is on loopback.
    """
    from torchless_service._cli.serve import parse_settings
    from torchless_service._http import app

    return app.create_app(parse_settings(arguments))
