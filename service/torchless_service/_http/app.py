"""The ASGI application."""

import asyncio
import time
from collections.abc import AsyncIterator, Callable
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any, Protocol

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

import torchless
from torchless_service._host.settings import Settings
from torchless_service._http.gate import Gate
from torchless_service._http.problems import problem
from torchless_service._http.routes import (
    console,
    health,
    methods,
    modules,
    oip,
    repository,
    runs,
    schemas,
    verification,
)
from torchless_service._server import Server
from torchless_service._wire.tensors import HEADER_LENGTH


class Host(Protocol):
    """The process that the application runs in, if that is torchless's own."""

    async def attach(self, server: Server) -> None:
        """Loads the server's first programs, now or in the background."""


class _App(FastAPI):
    front: ASGIApp

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        await (self.front if scope["type"] == "http" else super().__call__)(scope, receive, send)

    def serve(self, server: Server) -> None:
        self.state.server, self.front = server, Gate(server, super().__call__)
        if origins := [origin.lower().rstrip("/") for origin in server.settings.allowed_origins]:
            exposed = [HEADER_LENGTH, "Retry-After", "Server-Timing", "X-Request-ID"]
            self.front = CORSMiddleware(self.front, origins, ["*"], ["*"], expose_headers=exposed)

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{}, {"key": []}]}


def create_app(settings: Settings, host: Host | None = None, clock: Callable[[], float] = time.monotonic) -> FastAPI:
    @asynccontextmanager
    async def lifespan(_: FastAPI) -> AsyncIterator[None]:
        app.serve(server := Server(settings, clock))
        upkeep = asyncio.create_task(server.keep_up())
        try:
            await (host.attach(server) if host else server.registry.start())
            yield
        finally:
            upkeep.cancel()
            server.close()

    app = _App(
        title="torchless",
        version=version("torchless"),
        summary="Serves PyTorch's exported programs, without PyTorch.",
        description="The examples are for the module `digits`, which `torchless serve --demo` has.",
        lifespan=lifespan,
        redoc_url=None,
        responses={"4XX": {"model": schemas.Problem}, "5XX": {"model": schemas.Problem}},
    )
    for routes in (modules, methods, verification, runs, health, oip, repository, console):
        app.include_router(routes.router)
    for kind in (torchless.Error, HTTPException, RequestValidationError, ValidationError, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    _, exchange = request.scope["torchless"]
    return problem(exchange, error)
