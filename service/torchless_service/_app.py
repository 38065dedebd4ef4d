"""The ASGI application."""

import asyncio
import json
import logging
import time
from collections.abc import AsyncIterator, Callable, Mapping
from contextlib import asynccontextmanager
from importlib.metadata import version
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect

import torchless
from torchless_service._errors import status_of
from torchless_service._routes import calls, health, modules, runs, schemas, verification
from torchless_service._server import Server
from torchless_service._settings import Settings


def create_app(
    settings: Settings, on_failure: Callable[[str], None] = logging.error, clock: Callable[[], float] = time.monotonic
) -> FastAPI:
    """`on_failure` is told if a program named at start cannot be loaded, after which the server is never ready."""

    @asynccontextmanager
    async def lifespan(app: FastAPI) -> AsyncIterator[None]:
        app.state.server = server = Server(settings, clock)
        background = asyncio.create_task(server.run_in_background(on_failure))
        try:
            yield
        finally:
            background.cancel()
            server.close()

    app = FastAPI(
        title="torchless",
        version=version("torchless"),
        summary="Serves PyTorch's exported programs, without PyTorch.",
        description="The examples are for the module `digits`, which `torchless serve --demo` has.",
        lifespan=lifespan,
        redoc_url=None,
        responses={"4XX": {"model": schemas.Problem}, "5XX": {"model": schemas.Problem}},
    )
    for routes in (modules, calls, verification, runs, health):
        app.include_router(routes.router)
    for kind in (torchless.Error, HTTPException, RequestValidationError, ValidationError, ClientDisconnect, Exception):
        app.add_exception_handler(kind, _answer_error)
    return app


async def _answer_error(request: Request, error: Exception) -> Response:
    match error:
        case torchless.Error():
            status = status_of(error)
            return _problem(status, str(error), error.code, {"Retry-After": "1"} if status == 503 else None)
        case HTTPException(status_code=404):
            return _problem(404, f"no route {request.url.path[:200]!r}; /docs lists them", "NotFound")
        case HTTPException():
            return _problem(error.status_code, error.detail, "InvalidArgument", error.headers)
        case RequestValidationError() | ValidationError():
            return _problem(400, "; ".join(map(_complaint, error.errors()[:5])), "InvalidArgument")
        case ClientDisconnect():
            return _problem(400, "the request ended early", "InvalidArgument")
    return _problem(500, "internal error; the server's log has the details", "Internal")


def _complaint(detail: Mapping[str, Any]) -> str:
    return f"{'.'.join(map(str, detail['loc']))[:80]}: {detail['msg']}"


def _problem(status: int, message: str, code: str, headers: Mapping[str, str] | None = None) -> Response:
    # `json` escapes lone surrogates, which a request may hold and a message may quote.
    return Response(json.dumps({"error": message, "code": code}), status, headers, "application/json")
