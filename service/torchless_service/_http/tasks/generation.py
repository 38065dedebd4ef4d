"""OpenAI's `POST /v1/chat/completions` and `POST /v1/completions`."""

from contextlib import aclosing

from torchless_service._errors import drop_frames
from torchless_service._http.errors import error_response
from torchless_service._http.exchange import Exchange
from torchless_service._http.tasks.json_bodies import JSON_HEADERS, read_object
from torchless_service._server import Server
from torchless_service._tasks.generation.answers import event
from torchless_service._tasks.generation.requests import ChatRequest, CompletionRequest

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),  # or nginx would hold the events back
]


async def answer_chat(server: Server, exchange: Exchange) -> None:
    await _answer(server, exchange, await read_object(server, exchange, ChatRequest.model_validate))


async def answer_completion(server: Server, exchange: Exchange) -> None:
    await _answer(server, exchange, await read_object(server, exchange, CompletionRequest.model_validate))


async def _answer(server: Server, exchange: Exchange, request: ChatRequest | CompletionRequest) -> None:
    if request.stream:
        await _stream(server, exchange, request)
    else:
        chunks = [chunk async for chunk in server.generation.generate(request, exchange)]
        await exchange.answer(200, b"".join(chunks), JSON_HEADERS)


async def _stream(server: Server, exchange: Exchange, request: ChatRequest | CompletionRequest) -> None:
    """The status waits for the first token. An error after that is the last event, which OpenAI's clients raise."""
    async with aclosing(server.generation.generate(request, exchange)) as chunks:
        first = await anext(chunks)
        await exchange.send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
        await exchange.send({"type": "http.response.body", "body": first, "more_body": True})
        ending = b""
        try:
            async for chunk in chunks:
                await exchange.send({"type": "http.response.body", "body": chunk, "more_body": True})
        except Exception as error:
            ending = event(bytes(error_response(exchange, error).body))
            drop_frames(error)
    await exchange.send({"type": "http.response.body", "body": ending})
