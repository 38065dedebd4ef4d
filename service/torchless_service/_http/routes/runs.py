"""Stepping through a method, as in a debugger."""

from contextlib import AbstractContextManager
from typing import Annotated

import numpy as np
from fastapi import APIRouter, Query, Response

from torchless import InvalidArgumentError, InvalidStateError, Stop
from torchless_service._http.routes.parameters import Context, Handle, MethodName, RouteContext, json_response
from torchless_service._http.routes.schemas import CALL_BODY, RunInfo
from torchless_service._inference.runs import Run
from torchless_service._models.loader import NEEDS_ONE_WORKER
from torchless_service._wire.responses import describe_step
from torchless_service._wire.values import Json, encode

_MAX_VALUE_BYTES = 2**24

router = APIRouter(prefix="/v1/modules/{handle}", tags=["stepping"])


@router.post("/methods/{method}/runs", status_code=201, response_model=RunInfo, openapi_extra=CALL_BODY)
async def start_run(handle: Handle, method: MethodName, context: Context) -> Response:
    """Takes the body of a call, and stops before the first instruction."""
    server = context.server
    body = await context.exchange.body()
    with await context.find(handle) as loaded:
        if server.settings.workers > 1:
            raise InvalidStateError(f"a stepped run cannot be started: {NEEDS_ONE_WORKER}", "NotSupported")
        if not any(meta.is_steppable for meta in loaded.methods.values()):
            raise InvalidArgumentError(
                f"only a .pt2 or a .pte can be stepped, and this is .{loaded.format}", "NotSupported"
            )

        if loaded.meta(method)["stateful"]:
            loaded.claim_state()

        def start(_: Stop) -> Run:
            request = context.decode_call(body, loaded.meta(method))
            stepped = loaded.module.method(method)
            stepped.set_inputs(request.inputs)
            return Run(loaded, stepped, list(request.output_indices))

        run = await context.run_for(loaded, start)
    server.sweep()
    return json_response(_description(server.runs.add(run), run), 201)


@router.post("/runs/{run}/step", response_model=RunInfo)
async def step(
    handle: Handle,
    run: str,
    context: Context,
    count: Annotated[int, Query(ge=1, le=100_000, description="Take at most this many steps.")] = 1,
    values: Annotated[bool, Query(description="Give each tensor's data, not a summary.")] = False,
) -> Response:
    """Reports each instruction that it runs. The module's state changes when the last one has run."""
    with await _use(context, handle, run) as found:

        def advance(stop: Stop) -> Response:
            steps = _take_steps(found, count, values, stop)
            return json_response(_description(run, found) | {"steps": steps})

        try:
            return await context.run_for(found.loaded, advance, mutates_state=True)
        except InvalidStateError:  # its state was out of date, so it has no result
            context.server.runs.remove(run)
            raise


@router.get("/runs/{run}", response_model=RunInfo)
async def describe_run(handle: Handle, run: str, context: Context) -> Response:
    with await _use(context, handle, run) as found:
        return await context.run_for(found.loaded, lambda _: json_response(_description(run, found)))


@router.delete("/runs/{run}", status_code=204)
async def end_run(handle: Handle, run: str, context: Context) -> None:
    """A run that had not finished leaves state as it was."""
    with await _use(context, handle, run):
        context.server.runs.remove(run)


async def _use(context: RouteContext, handle: str, run_id: str) -> AbstractContextManager[Run]:
    """A run stays on the version that it began on, and ends if that is unloaded."""
    versions = await context.registry.versions_of(handle)
    modules = versions.modules() if versions else [await context.registry.find(handle)]
    return context.server.runs.use(run_id, modules)


def _take_steps(run: Run, count: int, in_full: bool, stop: Stop) -> list[Json]:
    """Describes each step as it is taken. With tensors `in_full`, it ends early once there is much to send."""
    described = []
    size = 0
    for taken in run.steps(count, stop):
        described.append(describe_step(taken, in_full))
        if in_full:
            size += sum(np.asarray(value).nbytes for value in (*taken.inputs, *taken.outputs))
        if size >= _MAX_VALUE_BYTES:
            break
    return described


def _description(run_id: str, run: Run) -> Json:
    described = {"run": run_id, "steps_taken": run.steps_taken, "finished": run.method.finished}
    if run.method.finished:
        described["outputs"] = [encode(run.method.get_output(index)) for index in run.output_indices]
    return described
