"""Calling methods, and asking about them."""

from contextlib import nullcontext
from typing import Any

from anyio import to_thread
from fastapi import APIRouter, Request, Response

from torchless_service._routes.parameters import Handle, MethodName, TheServer, call_of, json_response
from torchless_service._routes.schemas import CALL_ANSWER, CALL_BODY, Inputs, OutputCount, TaggedValue
from torchless_service._wire import values
from torchless_service._wire.responses import encode_outputs, negotiate

router = APIRouter(prefix="/v1/modules/{handle}", tags=["methods"])


@router.post("/forward", responses=CALL_ANSWER, openapi_extra=CALL_BODY)
async def forward(handle: Handle, request: Request, server: TheServer) -> Response:
    return await execute(handle, "forward", request, server)


@router.post("/methods/{method}/execute", responses=CALL_ANSWER, openapi_extra=CALL_BODY)
async def execute(handle: Handle, method: MethodName, request: Request, server: TheServer) -> Response:
    """Runs a method. A call that is refused or fails changes nothing."""
    body = await request.body()
    async with server.registry.use(handle) as entry:
        meta = entry.meta(method)

        def answer() -> Response:
            call = call_of(request, body, meta)
            media_type = negotiate(request.headers.get("accept", ""), call.specs(meta))
            outputs = entry.module.run(method, *call.inputs)
            encoded = encode_outputs(call.select(outputs, meta), media_type)
            return Response(encoded.content, headers=encoded.headers, media_type=encoded.media_type)

        async with entry.turn if meta["stateful"] else nullcontext():
            return await to_thread.run_sync(answer)


@router.get("/num_outputs", response_model=OutputCount)
async def num_outputs(handle: Handle, server: TheServer, method: str = "forward") -> Any:
    async with server.registry.use(handle) as entry:
        return {"num_outputs": entry.meta(method).num_outputs()}


@router.get("/methods/{method}", response_model=dict[str, Any])
async def method_metadata(handle: Handle, method: MethodName, server: TheServer) -> Response:
    async with server.registry.use(handle) as entry:
        return await to_thread.run_sync(lambda: json_response(values.spelled(entry.meta(method))))


@router.get("/methods/{method}/example_inputs", response_model=Inputs)
async def example_inputs(handle: Handle, method: MethodName, server: TheServer) -> Response:
    """A body ready to post: tensors of ones, and scalars at their traced values."""
    async with server.registry.use(handle) as entry:
        example = entry.module.example_inputs
        return await to_thread.run_sync(lambda: json_response({"inputs": [*map(values.encode, example(method))]}))


@router.get("/methods/{method}/attributes/{name:path}", response_model=TaggedValue)
async def attribute(handle: Handle, method: MethodName, name: str, server: TheServer) -> Response:
    """A named buffer as it stands now."""
    async with server.registry.use(handle) as entry, entry.turn:
        return await to_thread.run_sync(lambda: json_response(values.encode(entry.module.get_attribute(name, method))))
