"""Calling methods, and asking about them."""

from typing import Any

from anyio import to_thread
from fastapi import APIRouter, Response

from torchless import Stop
from torchless_service._http.routes.parameters import Context, Handle, MethodName, answered_by_the_gate, json_response
from torchless_service._http.routes.schemas import CALL_ANSWER, CALL_BODY, Inputs, OutputCount, TaggedValue
from torchless_service._wire import values

router = APIRouter(prefix="/v1/modules/{handle}", tags=["methods"])


@router.post("/forward", responses=CALL_ANSWER, openapi_extra=CALL_BODY)
async def forward(handle: Handle) -> Response:
    return answered_by_the_gate()


@router.post("/methods/{method}/execute", responses=CALL_ANSWER, openapi_extra=CALL_BODY)
async def execute(handle: Handle, method: MethodName) -> Response:
    """Runs a method. A call that is refused or fails changes nothing."""
    return answered_by_the_gate()


@router.get("/num_outputs", response_model=OutputCount)
async def num_outputs(handle: Handle, context: Context, method: str = "forward") -> Any:
    return {"num_outputs": (await context.find(handle)).meta(method).num_outputs()}


@router.get("/methods/{method}", response_model=dict[str, Any])
async def method_metadata(handle: Handle, method: MethodName, context: Context) -> Response:
    loaded = await context.find(handle)
    meta = loaded.meta(method)
    if meta.is_interpreted:  # its calls may have added warnings
        meta = loaded.module.method_meta(method)
    return await to_thread.run_sync(lambda: json_response(values.json_safe(meta)))


@router.get("/methods/{method}/example_inputs", response_model=Inputs)
async def example_inputs(handle: Handle, method: MethodName, context: Context) -> Response:
    """A body ready to post: tensors of ones, and scalars at their traced values."""
    with await context.find(handle) as loaded:
        example = loaded.module.example_inputs
        return await context.run_for(
            loaded, lambda _: json_response({"inputs": [*map(values.encode, example(method))]})
        )


@router.post("/methods/{method}/profile", response_model=dict[str, Any], openapi_extra=CALL_BODY)
async def profile(handle: Handle, method: MethodName, context: Context) -> Response:
    """Where a warm call's time goes, by layer. The answer is also a Chrome trace.

    It takes the body of a call. With none, it uses the bundled inputs, or else ones. The handle's state is not touched.
    """
    body = await context.exchange.body()
    with await context.find(handle) as loaded:
        meta = loaded.meta(method)

        def answer(stop: Stop) -> Response:
            is_empty = body.strip() in (b"", b"{}")
            inputs = None if is_empty else context.decode_call(body, meta).inputs
            return json_response(loaded.module.profile(method, inputs, stop=stop))

        return await context.run_for(loaded, answer)


@router.get("/methods/{method}/attributes/{name:path}", response_model=TaggedValue)
async def attribute(handle: Handle, method: MethodName, name: str, context: Context) -> Response:
    """A named buffer as it stands now."""
    with await context.find(handle) as loaded:
        read = loaded.module.get_attribute
        return await context.run_with_state(loaded, lambda _: json_response(values.encode(read(name, method))))
