"""Stepping through a method, as in a debugger."""

from typing import Annotated

from fastapi import APIRouter, Query, Response

from torchless import InvalidArgumentError, InvalidStateError, Stop
from torchless_service._http.calls import call_of
from torchless_service._http.routes.parameters import Context, Handle, MethodName, json_response
from torchless_service._http.routes.schemas import CALL_BODY, RunInfo
from torchless_service._inference.runs import Run
from torchless_service._models.loader import ONE_WORKER

router = APIRouter(prefix="/v1/modules/{handle}", tags=["stepping"])


@router.post("/methods/{method}/runs", status_code=201, response_model=RunInfo, openapi_extra=CALL_BODY)
async def start_run(handle: Handle, method: MethodName, context: Context) -> Response:
    """Takes the body of a call, and stops before the first instruction."""
    server, body = context.server, await context.exchange.body()
    with await server.registry.find(handle) as entry:
        if server.settings.workers > 1:
            raise InvalidStateError(f"a stepped run cannot be started: {ONE_WORKER}", "NotSupported")
        if entry.format not in ("pt2", "pte"):
            raise InvalidArgumentError(
                f"only a .pt2 or a .pte can be stepped, and this is .{entry.format}", "NotSupported"
            )

        if entry.meta(method)["stateful"]:
            entry.claim_state()

        def start(_: Stop) -> Run:
            call, stepped = call_of(context.exchange, body, entry.meta(method)), entry.module.method(method)
            stepped.set_inputs(call.inputs)
            return Run(entry, stepped, list(call.outputs))

        run = await context.run(start)
    server.sweep()
    return json_response(run.describe(server.runs.add(run)), 201)


@router.post("/runs/{run}/step", response_model=RunInfo)
async def step(
    handle: Handle,
    run: str,
    context: Context,
    count: Annotated[int, Query(ge=1, le=100_000, description="Take at most this many steps.")] = 1,
    values: Annotated[bool, Query(description="Give each tensor's data, not a summary.")] = False,
) -> Response:
    """Reports each instruction that it runs. The module's state changes when the last one has run."""
    with await context.registry.find(handle) as entry, context.server.runs.use(run, entry) as found:

        def advance(stop: Stop) -> Response:
            steps = found.advance(count, values, stop)
            return json_response(found.describe(run) | {"steps": steps})

        try:
            return await context.run(advance, decisive=True)
        except InvalidStateError:  # its state was out of date, so it has no result
            context.server.runs.remove(run)
            raise


@router.get("/runs/{run}", response_model=RunInfo)
async def describe_run(handle: Handle, run: str, context: Context) -> Response:
    with context.server.runs.use(run, await context.registry.find(handle)) as found:
        return await context.run(lambda _: json_response(found.describe(run)))


@router.delete("/runs/{run}", status_code=204)
async def end_run(handle: Handle, run: str, context: Context) -> None:
    """A run that had not finished leaves state as it was."""
    with context.server.runs.use(run, await context.registry.find(handle)):
        context.server.runs.remove(run)
