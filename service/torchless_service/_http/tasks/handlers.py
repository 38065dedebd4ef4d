"""`POST /predictions/{name}`, when a handler has that name."""

from typing import Any

import numpy as np
import orjson
from starlette.responses import PlainTextResponse, Response

from torchless_service._http.exchange import Exchange
from torchless_service._http.tasks.data import read_data, read_multipart
from torchless_service._server import Server
from torchless_service._tasks.handlers.request import Modules, Request
from torchless_service._wire.values import json_safe


async def answer_with_handler(server: Server, exchange: Exchange, name: str) -> None:
    exchange.count_under(server.handlers.queues[name].share)
    form = await read_multipart(exchange)
    fields = {name: data.content for name, data in (form or {}).items()}
    body = (await read_data(exchange)).content if form is None else fields.get("data", b"")

    def request_with(modules: Modules) -> Request:
        headers = {key.decode("latin-1"): value.decode("latin-1") for key, value in exchange.headers.items()}
        return Request(body, fields, headers, dict(exchange.query()), modules)

    response = await server.handlers.call(name, request_with, _response_of, exchange)
    headers = [header for header in response.raw_headers if header[0] != b"content-length"]
    await exchange.answer(response.status_code, bytes(response.body), headers)


def _response_of(returned: object) -> Response:
    if isinstance(returned, Response):
        if not hasattr(returned, "body"):
            raise TypeError(f"a handler cannot return a {type(returned).__name__}; return its bytes")
        return returned
    if isinstance(returned, bytes | bytearray | memoryview):
        return Response(bytes(returned), media_type="application/octet-stream")
    if isinstance(returned, str):
        return PlainTextResponse(returned)
    return Response(orjson.dumps(_plain(returned), option=orjson.OPT_NON_STR_KEYS), media_type="application/json")


def _plain(item: Any) -> Any:
    """orjson takes only some arrays, and would write NaN as null."""
    if isinstance(item, np.ndarray | np.generic):
        return json_safe(item.tolist())
    if isinstance(item, dict):
        return {key.item() if isinstance(key, np.generic) else key: _plain(value) for key, value in item.items()}
    if isinstance(item, list | tuple):
        return [_plain(inner) for inner in item]
    return json_safe(item)
