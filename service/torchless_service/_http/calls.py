"""The routes that call a method. FastAPI only documents them: its routing would cost more than a small model."""

import functools
import re
from typing import NamedTuple

from torchless import MethodMeta, Value
from torchless_service._host.metrics import STAGES
from torchless_service._http.exchange import Exchange
from torchless_service._inference.calls import CallJob, Encoder
from torchless_service._server import Server
from torchless_service._wire import oip
from torchless_service._wire.requests import Call, decode_call
from torchless_service._wire.responses import JSON, encode_json, encode_outputs, negotiate
from torchless_service._wire.small_calls import plain_inputs
from torchless_service._wire.tensors import HEADER_LENGTH

_NATIVE = re.compile(r"/v1/modules/([^/]+)/(?:forward|methods/([^/]+)/execute)/?")
_OIP = re.compile(r"/v2/models/([^/]+)(?:/versions/([^/]+))?/infer/?")
_HEADER_LENGTH = HEADER_LENGTH.lower().encode()
_WANTS_JSON = (None, b"*/*", JSON.encode())
_LIGHT_JSON, _LIGHT_BODY = 2**13, 2**22


class Target(NamedTuple):
    handle: str
    method: str | None
    is_oip: bool


@functools.lru_cache(1024)
def target_of(path: str) -> Target | None:
    if found := _NATIVE.fullmatch(path):
        return Target(found[1], found[2] or "forward", False)
    return Target(found[1], found[2], True) if (found := _OIP.fullmatch(path)) else None


async def call(server: Server, exchange: Exchange, target: Target) -> None:
    body = await exchange.body()
    header_length = exchange.header(_HEADER_LENGTH) or None
    with await server.registry.find(target.handle) as entry:
        if target.is_oip:
            method = entry.method(name := oip.method_for(target.method, entry.methods))
            decoder = functools.partial(oip.decode_infer, body, method.meta, header_length, *target[:2])
        else:
            method = entry.method(name := str(target.method))
            decoder = functools.partial(_decode_native, exchange, body, method.meta)
        job = CallJob(entry, name, method, decoder)
        is_light = len(body) <= _LIGHT_JSON or (len(body) <= _LIGHT_BODY and _is_short(header_length))
        answer = await job.answer(is_light, server.scheduler, server.metrics, exchange.departure)
    headers = [(b"content-type", answer.media_type.encode())]
    if answer.headers:
        headers += [(key.encode(), value.encode()) for key, value in answer.headers.items()]
    if b"server-timing" in exchange.headers:
        timings = (f"{stage};dur={seconds * 1e3:.3f}" for stage, seconds in zip(STAGES, job.seconds, strict=True))
        headers.append((b"server-timing", ", ".join(timings).encode()))
    await exchange.answer(200, answer.content, headers)


def call_of(exchange: Exchange, body: bytes, meta: MethodMeta) -> Call:
    return decode_call(body, meta, exchange.header(b"content-type").lower(), exchange.header(_HEADER_LENGTH) or None)


def _decode_native(exchange: Exchange, body: bytes, meta: MethodMeta) -> tuple[list[Value], Encoder]:
    wants_json = exchange.headers.get(b"accept") in _WANTS_JSON
    if wants_json and _HEADER_LENGTH not in exchange.headers and (inputs := plain_inputs(body, meta, is_oip=False)):
        return inputs, encode_json
    asked = call_of(exchange, body, meta)
    media_type = JSON if wants_json else negotiate(exchange.header(b"accept"), asked.specs(meta))
    return asked.inputs, lambda outputs: encode_outputs(asked.select(outputs, meta), media_type)


def _is_short(length: str | None) -> bool:
    return length is not None and length.isdecimal() and int(length[:20]) <= _LIGHT_JSON
