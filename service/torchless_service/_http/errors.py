"""Turns any exception into an answer."""

import json
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

from torchless_service._host.failures import failure_of
from torchless_service._host.reports import Failure
from torchless_service._http.exchange import Exchange

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}
_OPENAI_PATHS = ("/v1/models", "/v1/embeddings", "/v1/chat/", "/v1/completions")
_COHERE_PATHS = ("/v1/rerank", "/v2/rerank")
_OPENAI_TYPES = {401: "authentication_error", 403: "permission_error"}
_TORCHSERVE_TYPES = {
    401: "InvalidKeyException",
    403: "InvalidKeyException",
    404: "ModelNotFoundException",
    405: "MethodNotAllowedException",
    413: "RequestEntityTooLargeException",
    503: "ServiceUnavailableException",
}


def error_response(exchange: Exchange, error: Exception) -> Response:
    """Also notes the failure on the exchange, for the log and the metrics."""
    status, failure = _classify(exchange, error)
    exchange.failure = failure
    headers = error.headers if isinstance(error, HTTPException) else None
    # `json` escapes lone surrogates, which a request may hold and a message may quote.
    body = json.dumps(_content(exchange, status, failure))
    return Response(body, status, headers or _HEADERS.get(status), "application/json")


def _content(exchange: Exchange, status: int, failure: Failure) -> dict[str, Any]:
    """The error in the shape that the route's clients expect."""
    path = exchange.scope["path"].removeprefix(exchange.scope.get("root_path", ""))
    if path.startswith(_OPENAI_PATHS):
        kind = _OPENAI_TYPES.get(status, "invalid_request_error" if status < 500 else "server_error")
        return {"error": {"message": failure.message, "type": kind, "param": None, "code": failure.code}}
    if path.startswith(_COHERE_PATHS):
        return {"id": exchange.id.decode(), "message": failure.message, "code": failure.code}
    if path.startswith("/predictions/"):
        kind = _TORCHSERVE_TYPES.get(status, "BadRequestException" if status < 500 else "InternalServerException")
        return {"code": status, "type": kind, "message": failure.message}
    if path == "/ping":
        return {"status": "Unhealthy", "message": failure.message}
    return {"error": failure.message, "code": failure.code}


def _classify(exchange: Exchange, error: Exception) -> tuple[int, Failure]:
    match error:
        case HTTPException(status_code=404):
            return 404, Failure("NotFound", f"no route {exchange.scope['path'][:200]!r}; /docs lists them")
        case HTTPException():
            return error.status_code, Failure("InvalidArgument", error.detail)
        case RequestValidationError() | ValidationError():
            return 400, Failure("InvalidArgument", "; ".join(map(_describe_invalid_field, error.errors()[:5])))
        case _:
            return failure_of(error, exchange.id.decode())


def _describe_invalid_field(detail: Mapping[str, Any]) -> str:
    place = ".".join(map(str, detail["loc"]))
    return f"{place[:80]}: {detail['msg']}"
