"""The routes that call a method. FastAPI only documents them: its routing would cost more than a small model."""

import functools
import re
from typing import NamedTuple

from torchless_service._host.reports import STAGES
from torchless_service._http.exchange import Exchange
from torchless_service._inference.payloads import Payload
from torchless_service._models.handles import Versions
from torchless_service._oip.addresses import find_model
from torchless_service._server import Server
from torchless_service._wire.native import NativePayload
from torchless_service._wire.oip import OipPayload
from torchless_service._wire.responses import Body
from torchless_service._wire.tensors import HEADER_LENGTH

HEADER_LENGTH_KEY = HEADER_LENGTH.lower().encode()

_NATIVE_PATH = re.compile(r"/v1/modules/([^/]+)/(?:forward|methods/([^/]+)/execute)/?")
_OIP_PATH = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer/?")
# A body within both of these limits is decoded on the event loop.
_MAX_SMALL_JSON_BYTES = 2**13
_MAX_SMALL_BODY_BYTES = 2**22


class Target(NamedTuple):
    handle: str
    method: str | None
    """None for the Open Inference Protocol, in which it follows from the version."""
    version: str | None = None


@functools.lru_cache(1024)
def target_of(path: str) -> Target | None:
    """What a POST to this path calls, or None if it is not a route that calls a method."""
    if found := _NATIVE_PATH.fullmatch(path):
        return Target(found[1], found[2] or "forward")
    if found := _OIP_PATH.fullmatch(path):
        return Target(found[1], None, found[2])
    return None


async def answer_call(server: Server, exchange: Exchange, target: Target) -> None:
    inference = server.inference
    share = inference.share_of(target.handle)
    if share:
        exchange.count_under(share)
    body = await exchange.body()
    header_length = exchange.header(HEADER_LENGTH_KEY) or None
    is_small = len(body) <= _MAX_SMALL_JSON_BYTES or _is_mostly_binary(body, header_length)
    payload: Payload[Body]
    if target.method is None:
        pinned = exchange.pinned_version()
        model = await find_model(server.registry, target.handle, target.version, pinned, Versions.draw_unless_stateful)
        exchange.version = model.loaded.program.version
        payload = OipPayload(body, is_small, header_length, model.as_answerer())
        result = await inference.infer(model.loaded, model.method(), payload, exchange)
    else:
        loaded = await inference.choose(target.handle, exchange)
        media_types = exchange.header(b"content-type"), exchange.header(b"accept")
        payload = NativePayload(body, is_small, header_length, *media_types)
        result = await inference.infer(loaded, target.method, payload, exchange)
    answer = result.answer
    headers = [(b"content-type", answer.media_type.encode())]
    if answer.headers:
        headers += [(key.encode(), value.encode()) for key, value in answer.headers.items()]
    if b"server-timing" in exchange.headers:
        timings = (f"{stage};dur={seconds * 1e3:.3f}" for stage, seconds in zip(STAGES, result.seconds, strict=True))
        headers.append((b"server-timing", ", ".join(timings).encode()))
    await exchange.answer(200, answer.content, headers)


def _is_mostly_binary(body: bytes, header_length: str | None) -> bool:
    if header_length is None or not header_length.isdecimal():
        return False
    return int(header_length[:20]) <= _MAX_SMALL_JSON_BYTES and len(body) <= _MAX_SMALL_BODY_BYTES
