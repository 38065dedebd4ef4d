"""TorchServe's `POST /predictions/{name}`."""

import json

import torchless
from torchless_service._errors import BodyTooLargeError
from torchless_service._http.exchange import Exchange
from torchless_service._http.tasks.data import Data, read_data
from torchless_service._http.tasks.handlers import answer_with_handler
from torchless_service._http.tasks.json_bodies import JSON_HEADERS
from torchless_service._models.handles import version_number
from torchless_service._server import Server
from torchless_service._tasks.tasks import MAX_CHARACTERS, no_such_task
from torchless_service._wire.json_text import parse_json


async def answer_prediction(server: Server, exchange: Exchange, name: str, version: str | None) -> None:
    """TorchServe's versions are usually written as 1.0, 2.0 and so on."""
    is_handler = name in server.handlers.queues
    if version is not None:
        exchange.version_in_path = version_number(version.removesuffix(".0"))
        if exchange.version_in_path is None or (is_handler and exchange.version_in_path != 1):
            raise torchless.NotFoundError(f"{name[:128]!r} has no version {version[:40]!r}")
    if is_handler:
        await answer_with_handler(server, exchange, name)
    else:
        await _classify(server, exchange, name)


async def _classify(server: Server, exchange: Exchange, handle: str) -> None:
    loaded = await server.registry.find(handle, exchange.pinned_version())
    if not loaded.tasks.keys() & {"classify-text", "classify-image"}:
        raise no_such_task(loaded, "classify")
    exchange.count_under(server.inference.served(loaded).share)
    data = await read_data(exchange)
    if not data.content:
        raise torchless.InvalidArgumentError("there is no data; send it as the body, or as the form field `data`")
    item = _text_of(data) if "classify-text" in loaded.tasks else data.content
    top = await server.tasks.classify(handle, item, exchange, _asks_to_truncate(exchange))
    await exchange.answer(200, json.dumps(top).encode(), JSON_HEADERS)


def _text_of(data: Data) -> str:
    """JSON is not classified as it is spelt, since its braces and quotes would count as part of the text."""
    if len(data.content) > 4 * MAX_CHARACTERS:
        raise BodyTooLargeError(f"the text is past the limit of {MAX_CHARACTERS} characters")
    if data.media_type != "application/json":
        return data.text()
    parsed = parse_json(data.text())
    text = parsed.get("data") if isinstance(parsed, dict) else parsed
    if not isinstance(text, str):
        raise torchless.InvalidArgumentError('JSON here is a string or {"data": "..."}; or send the text as text/plain')
    return text


def _asks_to_truncate(exchange: Exchange) -> bool:
    return dict(exchange.query()).get("truncate", "").lower() in ("true", "1")
