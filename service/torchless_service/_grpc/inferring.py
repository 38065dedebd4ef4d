"""`ModelInfer`, and Triton's `ModelStreamInfer`, which makes many such calls in one stream."""

import asyncio
from typing import Any

import grpc

from torchless_service._grpc.calls import Rpc
from torchless_service._models.handles import Versions
from torchless_service._oip.addresses import find_model
from torchless_service._server import Server
from torchless_service._wire.oip_messages import MessagePayload, stream_error
from torchless_service._wire.protocol import message_type

_REQUEST = message_type("ModelInferRequest")
_STREAM = "ModelStreamInfer"
_MAX_CALLS_IN_STREAM = 64


async def infer(rpc: Rpc, request: Any, is_streamed: bool = False) -> bytes:
    server = rpc.server
    name = request.model_name
    model = await find_model(server.registry, name, request.model_version, choose=Versions.draw_unless_stateful)
    payload = MessagePayload(request, rpc.nbytes, model.as_answerer(), is_streamed)
    return (await server.inference.infer(model.loaded, model.method(), payload, rpc)).answer


async def answer_stream(server: Server, _: object, context: Any) -> None:
    """Calls run side by side, so that they can be batched, and are answered in the order in which they came."""
    opening = Rpc(server, _STREAM, context)

    async def admit() -> bytes:
        server.access.require_key(opening.headers)
        return b""

    if await opening.attempt(admit) is None:
        opening.set_ending()
        return
    answers: asyncio.Queue[asyncio.Task[bytes] | None] = asyncio.Queue(_MAX_CALLS_IN_STREAM)
    async with asyncio.TaskGroup() as tasks:
        tasks.create_task(_write_in_order(answers, context))
        while (data := await context.read()) is not grpc.aio.EOF:
            await answers.put(tasks.create_task(_answer(Rpc(server, _STREAM, context), data)))
        await answers.put(None)


async def _write_in_order(answers: asyncio.Queue[asyncio.Task[bytes] | None], context: Any) -> None:
    while answer := await answers.get():
        await context.write(await answer)


async def _answer(rpc: Rpc, data: bytes) -> bytes:
    request = _REQUEST()

    async def call() -> bytes:
        nonlocal request
        request = rpc.parse(_REQUEST, data)
        return await infer(rpc, request, is_streamed=True)

    return await rpc.attempt(call) or stream_error(request.id, rpc.details())
