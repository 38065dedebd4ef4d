"""Reads the JSON of a request that names its model in its body."""

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import msgspec

from torchless import InvalidArgumentError
from torchless_service._http.exchange import Exchange
from torchless_service._inference.queues import Job
from torchless_service._server import Server
from torchless_service._wire.json_text import parse_object

_Request = TypeVar("_Request", bound=msgspec.Struct)
_Result = TypeVar("_Result")

JSON_HEADERS = [(b"content-type", b"application/json")]

_SMALL_BYTES = 2**15
_MAX_STRINGS = 100_000


async def read_request(server: Server, exchange: Exchange, shape: type[_Request]) -> _Request:
    """A field that is null counts as left out."""
    return await read_object(server, exchange, functools.partial(_as_struct, shape))


async def read_object(server: Server, exchange: Exchange, convert: Callable[[dict[str, Any]], _Result]) -> _Result:
    """A large body is parsed and converted on a thread."""
    body = await exchange.body()
    if len(body) <= _SMALL_BYTES:
        return convert(_parse(body))
    return await server.scheduler.run(server.utility_queue, Job(lambda _: convert(_parse(body))), exchange)


def _parse(body: bytes) -> dict[str, Any]:
    if body.count(b'"') - body.count(b'\\"') > 2 * _MAX_STRINGS:
        raise InvalidArgumentError(f"the body has more than {_MAX_STRINGS} texts, far past the limit for a request")
    return parse_object(body, "the body must be a JSON object")


def _as_struct(shape: type[_Request], fields: dict[str, Any]) -> _Request:
    try:
        return msgspec.convert({key: value for key, value in fields.items() if value is not None}, shape)
    except (msgspec.ValidationError, UnicodeError) as error:
        raise InvalidArgumentError(f"the request is not valid: {str(error)[:400]}") from error
