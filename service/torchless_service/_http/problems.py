"""Any exception, as an answer."""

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
from torchless_service._http.exchange import Exchange

_HEADERS = {401: {"WWW-Authenticate": "Bearer"}, 408: {"Connection": "close"}, 503: {"Retry-After": "1"}}


def problem(exchange: Exchange, error: Exception) -> Response:
    headers: Mapping[str, str] | None = None
    match error:
        case torchless.Error():
            status, message, code = status_of(error), str(error), error.code
        case HTTPException(status_code=404):
            status, message, code = 404, f"no route {exchange.scope['path'][:200]!r}; /docs lists them", "NotFound"
        case HTTPException():
            status, message, code, headers = error.status_code, error.detail, "InvalidArgument", error.headers
        case RequestValidationError() | ValidationError():
            status, message, code = 400, "; ".join(map(_complaint, error.errors()[:5])), "InvalidArgument"
        case MemoryError():
            status, message, code = 503, "the server is out of memory", "MemoryAllocationFailed"
        case _:
            status, message, code = 500, "internal error; the log has the details under this X-Request-ID", "Internal"
            log("Internal error", logging.ERROR, error, request_id=exchange.id.decode())
    exchange.problem = code, message
    # `json` escapes lone surrogates, which a request may hold and a message may quote.
    body = json.dumps({"error": message, "code": code})
    return Response(body, status, headers or _HEADERS.get(status), "application/json")


def _complaint(detail: Mapping[str, Any]) -> str:
    return f"{'.'.join(map(str, detail['loc']))[:80]}: {detail['msg']}"
