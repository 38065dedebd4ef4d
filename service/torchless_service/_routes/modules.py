"""Loading, listing and unloading."""

import tempfile
from pathlib import Path
from typing import Annotated, Any

import fastapi
from anyio import to_thread
from fastapi import APIRouter, Request, Response

from torchless import InvalidArgumentError
from torchless_service._registry import Entry, require_valid_handle
from torchless_service._routes.parameters import Handle, TheServer
from torchless_service._routes.schemas import LOAD_BODY, LoadRequest, ModuleInfo, ModuleList
from torchless_service._server import Server
from torchless_service._settings import Source
from torchless_service._sources import save_upload, under_root
from torchless_service._wire.requests import parse_object

router = APIRouter(prefix="/v1/modules", tags=["modules"])

OwnHandle = Annotated[str, fastapi.Path(openapi_examples={"demo": {"value": "my-digits"}})]


@router.post("", status_code=201, response_model=ModuleInfo, openapi_extra=LOAD_BODY)
async def load(request: Request, server: TheServer) -> Any:
    """Loads a program from a path or an upload, and answers once it can run."""
    entry = await _load(request, server)
    return entry.describe(server.registry.add(entry))


@router.get("", response_model=ModuleList)
async def list_modules(server: TheServer) -> Any:
    return {"modules": [entry.describe(handle) for handle, entry in server.registry.entries.items()]}


@router.put("/{handle}", response_model=ModuleInfo, responses={201: {"model": ModuleInfo}}, openapi_extra=LOAD_BODY)
async def load_as(handle: OwnHandle, request: Request, response: Response, server: TheServer) -> Any:
    """Loads a program under a chosen handle. What was there serves until then, and stays if the load fails."""
    require_valid_handle(handle)
    entry = await _load(request, server)
    response.status_code = 200 if await server.registry.put(handle, entry) else 201
    return entry.describe(handle)


@router.get("/{handle}", response_model=ModuleInfo)
async def describe(handle: Handle, server: TheServer) -> Any:
    return server.registry.get(handle).describe(handle)


@router.delete("/{handle}", status_code=204)
async def unload(handle: OwnHandle, server: TheServer) -> None:
    """Unloads the module once its running calls have finished."""
    await server.registry.remove(handle)
    server.sweep()


@router.post("/{handle}/reset", response_model=ModuleInfo)
async def reset(handle: Handle, server: TheServer) -> Any:
    """Puts state back to its start."""
    async with server.registry.use(handle) as entry, entry.turn:
        await to_thread.run_sync(entry.module.reset)
        return entry.describe(handle)


@router.post("/{handle}/clone", status_code=201, response_model=ModuleInfo)
async def clone(handle: Handle, server: TheServer) -> Any:
    """A new handle on the same program, with fresh state. It expires when idle."""
    async with server.registry.use(handle) as original:
        entry = await to_thread.run_sync(lambda: Entry(original.module.clone(), None))
    return entry.describe(server.registry.add(entry))


async def _load(request: Request, server: Server) -> Entry:
    if request.headers.get("content-type", "").lower().startswith("multipart/form-data"):
        with tempfile.TemporaryDirectory(prefix="torchless-upload-") as folder:
            async with request.form() as form:
                source = await to_thread.run_sync(save_upload, form, Path(folder))
            return await server.load(source)
    try:
        body = parse_object(await request.body(), "the body is not a JSON object")
    except InvalidArgumentError as error:
        advice = 'send {"path": "model.pt2"}, or upload a form, as with curl -F program=@model.pt2'
        raise InvalidArgumentError(f"{error}; {advice}") from error
    asked, roots = LoadRequest.model_validate(body), server.settings.model_roots
    path, *data = await to_thread.run_sync(
        lambda: [under_root(item, roots) for item in (asked.path, *(asked.data or ()))]
    )
    return await server.load(Source(path, data, asked.model_name, asked.methods, asked.verify))
