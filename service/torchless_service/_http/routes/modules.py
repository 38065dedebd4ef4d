"""Loading, listing and unloading."""

from typing import Any

from fastapi import APIRouter, Response

from torchless import InvalidArgumentError
from torchless_service._errors import DisconnectedError
from torchless_service._http.routes.descriptions import describe
from torchless_service._http.routes.loads import refuses_to_replace, source_of_request
from torchless_service._http.routes.parameters import Context, Handle, OwnHandle
from torchless_service._http.routes.schemas import LOAD_BODY, ModuleInfo, ModuleList
from torchless_service._models.handles import Versions

router = APIRouter(prefix="/v1/modules", tags=["modules"])


@router.post("", status_code=201, response_model=ModuleInfo, openapi_extra=LOAD_BODY)
async def load(context: Context) -> Any:
    """Loads a program from a path or an upload, and answers once it can run."""
    async with source_of_request(context, None) as source:
        handle, loaded, _ = await context.server.changes.load(source, None)
    if await context.request.is_disconnected():
        await context.server.changes.remove(handle)
        raise DisconnectedError("the client left, so no one would know the handle")
    return describe(context.registry, handle, loaded)


@router.get("", response_model=ModuleList)
async def list_modules(context: Context) -> Any:
    """A clone's handle is all that guards its conversation, so only the admin is shown the clones."""
    registry = context.registry
    await registry.refresh()
    modules = registry.main_modules()
    if context.server.access.is_admin(context.exchange.headers):
        modules |= registry.clones.modules
    return {"modules": [describe(registry, handle, loaded) for handle, loaded in modules.items()]}


@router.put("/{handle}", response_model=ModuleInfo, responses={201: {"model": ModuleInfo}}, openapi_extra=LOAD_BODY)
async def load_as(handle: OwnHandle, response: Response, context: Context) -> Any:
    """Loads a program under a chosen handle. What was there serves until then, and stays if the load fails.

    It replaces all the handle's versions. With `If-None-Match: *` it replaces nothing, and answers 412 instead.
    """
    if context.exchange.pinned_version() is not None:
        raise InvalidArgumentError("this would replace every version; to load one, PUT to .../versions/{number}")
    async with source_of_request(context, handle) as source:
        _, loaded, replaced = await context.server.changes.load(source, handle, refuses_to_replace(context))
    response.status_code = 200 if replaced else 201
    return describe(context.registry, handle, loaded)


@router.get("/{handle}", response_model=ModuleInfo)
async def describe_module(handle: Handle, context: Context) -> Any:
    return describe(context.registry, handle, await context.find(handle))


@router.delete("/{handle}", status_code=204)
async def unload(handle: OwnHandle, context: Context) -> None:
    """Unloads the module once its running calls have finished. For a clone, the inference key is enough."""
    if handle not in context.registry.clones.modules:
        context.require_admin()
    pinned = context.exchange.pinned_version()
    if pinned is None:
        await context.server.changes.remove(handle)
    else:
        await context.server.changes.remove_version(handle, pinned)
    context.server.sweep()


@router.post("/{handle}/reset", response_model=ModuleInfo)
async def reset(handle: Handle, context: Context) -> Any:
    """Puts state back to its start."""
    with await context.find(handle) as loaded:
        await context.run_with_state(loaded, lambda _: loaded.module.reset(), mutates_state=True)
        return describe(context.registry, handle, loaded)


@router.post("/{handle}/clone", status_code=201, response_model=ModuleInfo)
async def clone(handle: Handle, context: Context) -> Any:
    """A new handle on the same program, with fresh state. It stays on its version, and expires when idle."""
    original = await context.server.inference.choose(handle, context.exchange, Versions.draw)
    return describe(context.registry, *await context.registry.clones.add(original))
