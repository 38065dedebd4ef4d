"""Turns any exception into an answer."""

import json
import logging
from collections.abc import Mapping
from typing import Any

from fastapi import Response
from fastapi.exceptions import RequestValidationError
from pydantic import ValidationError
from starlette.exceptions import HTTPException

import torchless
from torchless_service._errors import status_of
from torchless_service._host.logs import log
from torchless_service._http.exchange import Exchange, Failure

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}


def error_response(exchange: Exchange, error: Exception) -> Response:
    """Also notes the failure on the exchange, for the log and the metrics."""
    status, failure = _classify(exchange, error)
    exchange.failure = failure
    headers = error.headers if isinstance(error, HTTPException) else None
    # `json` escapes lone surrogates, which a request may hold and a message may quote.
    body = json.dumps({"error": failure.message, "code": failure.code})
    return Response(body, status, headers or _HEADERS.get(status), "application/json")


def _classify(exchange: Exchange, error: Exception) -> tuple[int, Failure]:
    match error:
        case torchless.Error():
            return status_of(error), Failure(error.code, str(error))
        case HTTPException(status_code=404):
            return 404, Failure("NotFound", f"no route {exchange.scope['path'][:200]!r}; /docs lists them")
        case HTTPException():
            return error.status_code, Failure("InvalidArgument", error.detail)
        case RequestValidationError() | ValidationError():
            return 400, Failure("InvalidArgument", "; ".join(map(_describe_invalid_field, error.errors()[:5])))
        case MemoryError():
            return 503, Failure("MemoryAllocationFailed", "the server is out of memory")
        case _:
            log("Internal error", logging.ERROR, error, request_id=exchange.id.decode())
            return 500, Failure("Internal", "internal error; the log has the details under this X-Request-ID")


def _describe_invalid_field(detail: Mapping[str, Any]) -> str:
    place = ".".join(map(str, detail["loc"]))
    return f"{place[:80]}: {detail['msg']}"
