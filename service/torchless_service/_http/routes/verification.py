"""The inputs that a program carries, and checking a module against them."""

from typing import Annotated, Any

from fastapi import APIRouter, Query, Response

from torchless import Stop
from torchless_service._http.routes.parameters import Context, Handle, json_response
from torchless_service._http.routes.schemas import VERIFY_BODY, BundledSet, Tolerances, Verification
from torchless_service._wire import values
from torchless_service._wire.bundles import decode_bundle, encode_bundle
from torchless_service._wire.json_text import parse_object
from torchless_service._wire.requests import is_safetensors

router = APIRouter(prefix="/v1/modules/{handle}", tags=["verification"])


@router.get("/bundled_inputs", response_model=dict[str, list[BundledSet]])
async def bundled_inputs(handle: Handle, context: Context) -> Response:
    """The sets of inputs in the program's file, by method."""
    with await context.find(handle) as loaded:

        def answer(stop: Stop) -> Response:
            bundled = loaded.module.bundled_inputs()
            return json_response({method: [*map(encode_bundle, bundles)] for method, bundles in bundled.items()})

        return await context.run_for(loaded, answer)


@router.post("/verify", response_model=Verification, openapi_extra=VERIFY_BODY)
async def verify(
    handle: Handle,
    context: Context,
    rtol: float | None = None,
    atol: float | None = None,
    method: Annotated[str, Query(description="The method that a safetensors body is for.")] = "forward",
) -> Response:
    """Runs every method on its bundled inputs, or else on ones. The handle's state is not touched."""
    body = await context.exchange.body()
    with await context.find(handle) as loaded:

        def answer(stop: Stop) -> Response:
            tolerances: dict[str, Any] = {"rtol": rtol, "atol": atol}
            supplied = {}
            if is_safetensors(body, context.exchange.header(b"content-type").lower()):
                supplied[method] = [decode_bundle(body, loaded.meta(method))]
            else:
                options = parse_object(body, 'the body must be safetensors, or a JSON object such as {"atol": 0.01}')
                tolerances |= Tolerances.model_validate(options).model_dump(exclude_none=True)
            with loaded.memory.reserve(loaded.memory.state_bytes, stop):  # it runs on fresh state
                report = loaded.memory.run(lambda: loaded.module.verify(supplied, stop=stop, **tolerances), stop)
            return json_response(values.json_safe(report))

        return await context.run_for(loaded, answer)
