"""The ASGI application."""

import asyncio
import time
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

import torchless
from torchless_service import _grpc
from torchless_service._host.settings import Settings
from torchless_service._http.errors import error_response
from torchless_service._http.gate import Gate
from torchless_service._http.routes import (
    console,
    generation,
    health,
    methods,
    modules,
    oip,
    repository,
    runs,
    schemas,
    tasks,
    verification,
    versions,
)
from torchless_service._server import Server
from torchless_service._wire.tensors import HEADER_LENGTH


class _App(FastAPI):
    """Sends each HTTP request to the `Gate`, which answers calls of a model itself and hands FastAPI the rest."""

    _entrance: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "http":
            await self._entrance(scope, receive, send)
        else:
            await super().__call__(scope, receive, send)

    def attach(self, server: Server) -> None:
        self.state.server = server
        self._entrance = Gate(server, super().__call__)
        origins = [origin.lower().rstrip("/") for origin in server.settings.allowed_origins]
        if origins:
            exposed = [HEADER_LENGTH, "Retry-After", "Server-Timing", "Torchless-Version", "X-Request-ID"]
            self._entrance = CORSMiddleware(
                self._entrance, allow_origins=origins, allow_methods=["*"], allow_headers=["*"], expose_headers=exposed
            )

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{}, {"key": []}]}  # the empty entry makes the key optional


def create_app(
    settings: Settings,
    start: Callable[[Server], Awaitable[None]] | None = None,
    clock: Callable[[], float] = time.monotonic,
) -> FastAPI:
    """Builds the application. Its `Server` is made at start-up and closed at shutdown.

    `start` is awaited at start-up, and may load the first programs in the background. Without it, start-up waits
    until they are loaded.
    """

    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        server = Server(settings, clock)
        app.attach(server)
        upkeep = asyncio.create_task(server.run_upkeep())
        try:
            await (start(server) if start else server.registry.start())
            async with _grpc.serving(server):
                yield
        finally:
            upkeep.cancel()
            server.close()
            server.observer.close()

    app = _App(
        title="torchless",
        version=version("torchless"),
        summary="Serves PyTorch's exported programs, without PyTorch.",
        description="The examples are for the module `digits`, which `torchless serve --demo` has.",
        lifespan=lifespan,
        docs_url=None,
        redoc_url=None,
        servers=[{"url": "."}],
        responses={"4XX": {"model": schemas.Problem}, "5XX": {"model": schemas.Problem}},
    )
    for routes in (modules, versions, methods, tasks, generation, verification, runs, health, oip, repository, console):
        app.include_router(routes.router)
    for kind in (torchless.Error, HTTPException, RequestValidationError, ValidationError, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    _, exchange = request.scope["torchless"]  # the gate puts the server and the exchange there
    return error_response(exchange, error)
