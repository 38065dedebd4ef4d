"""The torchless server, its client and the `torchless` command."""

import importlib
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from fastapi import FastAPI

    from torchless_service._client import Client, RemoteModule
    from torchless_service._tasks.handlers.plugins import handler
    from torchless_service._tasks.handlers.request import Request

__all__ = ["Client", "RemoteModule", "Request", "create_app", "handler"]

_HOMES = {
    "Client": "torchless_service._client",
    "RemoteModule": "torchless_service._client",
    "Request": "torchless_service._tasks.handlers.request",
    "handler": "torchless_service._tasks.handlers.plugins",
}


def __getattr__(name: str) -> object:
    """Imports each name on first use, so that the command, the server and the client load only what they need."""
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(_HOMES[name]), name)


def create_app(arguments: Sequence[str] = ()) -> "FastAPI":
    """The server as an ASGI application, for another host to run, such as Ray Serve.

    `arguments` are those of `torchless serve`, and the TORCHLESS_* variables count too. Its lifespan starts once every
    program has loaded, and fails if one that is named cannot. `--host` only says whether it is on loopback.
    """
    from torchless_service._cli.serve import parse_settings
    from torchless_service._http import app

    return app.create_app(parse_settings(arguments))
