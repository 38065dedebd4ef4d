"""Stepping through a method, as in a debugger."""

from typing import Annotated

from anyio import to_thread
from fastapi import APIRouter, Query, Request, Response

from torchless import InvalidArgumentError, InvalidStateError
from torchless_service._routes.parameters import Handle, MethodName, TheServer, call_of, json_response
from torchless_service._routes.schemas import CALL_BODY, RunInfo
from torchless_service._runs import Run

router = APIRouter(prefix="/v1/modules/{handle}", tags=["stepping"])


@router.post("/methods/{method}/runs", status_code=201, response_model=RunInfo, openapi_extra=CALL_BODY)
async def start_run(handle: Handle, method: MethodName, request: Request, server: TheServer) -> Response:
    """Takes the body of a call, and stops before the first instruction."""
    body = await request.body()
    async with server.registry.use(handle) as entry:
        if entry.format not in ("pt2", "pte"):
            raise InvalidArgumentError(
                f"only a .pt2 or a .pte can be stepped, and this is .{entry.format}", "NotSupported"
            )

        def start() -> Run:
            call, stepped = call_of(request, body, entry.meta(method)), entry.module.method(method)
            stepped.set_inputs(call.inputs)
            return Run(entry, stepped, list(call.outputs))

        run = await to_thread.run_sync(start)
    server.sweep()
    return json_response(run.describe(server.runs.add(run)), 201)


@router.post("/runs/{run}/step", response_model=RunInfo)
async def step(
    handle: Handle,
    run: str,
    server: TheServer,
    count: Annotated[int, Query(ge=1, le=100_000, description="Take at most this many steps.")] = 1,
    values: Annotated[bool, Query(description="Give each tensor's data, not a summary.")] = False,
) -> Response:
    """Reports each instruction that it runs. The module's state changes when the last one has run."""
    async with server.registry.use(handle) as entry:
        with server.runs.use(run, entry) as found:

            def advance() -> Response:
                steps = found.advance(count, values)
                return json_response(found.describe(run) | {"steps": steps})

            try:
                return await to_thread.run_sync(advance, limiter=server.slow_threads)
            except InvalidStateError:  # its state was out of date, so it has no result
                server.runs.remove(run)
                raise


@router.get("/runs/{run}", response_model=RunInfo)
async def describe_run(handle: Handle, run: str, server: TheServer) -> Response:
    with server.runs.use(run, server.registry.get(handle)) as found:
        return await to_thread.run_sync(lambda: json_response(found.describe(run)))


@router.delete("/runs/{run}", status_code=204)
async def end_run(handle: Handle, run: str, server: TheServer) -> None:
    """A run that had not finished leaves state as it was."""
    with server.runs.use(run, server.registry.get(handle)):
        server.runs.remove(run)
