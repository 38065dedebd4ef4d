"""Loading, listing and unloading."""

from pathlib import Path
from typing import Annotated, Any

import fastapi
from fastapi import APIRouter, Response

from torchless import InvalidArgumentError
from torchless_service._errors import DisconnectedError
from torchless_service._host.settings import Source
from torchless_service._http.routes.parameters import Context, Handle, RouteContext
from torchless_service._http.routes.schemas import LOAD_BODY, LoadFields, LoadRequest, ModuleInfo, ModuleList
from torchless_service._http.uploads import save_upload, scratch_folder
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.sources import assets_under_root, under_root
from torchless_service._wire.json_text import parse_object
from torchless_service._wire.values import json_safe

router = APIRouter(prefix="/v1/modules", tags=["modules"])

OwnHandle = Annotated[str, fastapi.Path(openapi_examples={"demo": {"value": "my-digits"}})]


@router.post("", status_code=201, response_model=ModuleInfo, openapi_extra=LOAD_BODY)
async def load(context: Context) -> Any:
    """Loads a program from a path or an upload, and answers once it can run."""
    described, _ = await _load(context, None)
    if await context.request.is_disconnected():
        await context.registry.remove(described["handle"])
        raise DisconnectedError("the client left, so no one would know the handle")
    return described


@router.get("", response_model=ModuleList)
async def list_modules(context: Context) -> Any:
    """A clone's handle is all that guards its conversation, so only the admin is shown the clones."""
    await context.registry.refresh()
    is_admin = context.gate.access.is_admin(context.exchange.headers)
    modules = context.registry.modules().items()
    return {"modules": [_description(handle, loaded) for handle, loaded in modules if is_admin or not loaded.is_clone]}


@router.put("/{handle}", response_model=ModuleInfo, responses={201: {"model": ModuleInfo}}, openapi_extra=LOAD_BODY)
async def load_as(handle: OwnHandle, response: Response, context: Context) -> Any:
    """Loads a program under a chosen handle. What was there serves until then, and stays if the load fails."""
    described, replaced = await _load(context, handle)
    response.status_code = 200 if replaced else 201
    return described


@router.get("/{handle}", response_model=ModuleInfo)
async def describe(handle: Handle, context: Context) -> Any:
    return _description(handle, await context.registry.find(handle))


@router.delete("/{handle}", status_code=204)
async def unload(handle: OwnHandle, context: Context) -> None:
    """Unloads the module once its running calls have finished. For a clone, the inference key is enough."""
    loaded = context.registry.status(handle).loaded
    if not (loaded and loaded.is_clone):
        context.require_admin()
    await context.registry.remove(handle)
    context.server.sweep()


@router.post("/{handle}/reset", response_model=ModuleInfo)
async def reset(handle: Handle, context: Context) -> Any:
    """Puts state back to its start."""
    with await context.registry.find(handle) as loaded:
        await context.run_with_state(loaded, lambda _: loaded.module.reset(), mutates_state=True)
        return _description(handle, loaded)


@router.post("/{handle}/clone", status_code=201, response_model=ModuleInfo)
async def clone(handle: Handle, context: Context) -> Any:
    """A new handle on the same program, with fresh state. It expires when idle."""
    name, loaded = await context.registry.clone(handle)
    return _description(name, loaded)


def _description(handle: str, loaded: LoadedModule) -> dict[str, Any]:
    return {
        "handle": handle,
        "format": loaded.format,
        "methods": list(loaded.methods),
        "tasks": list(loaded.tasks),
        "warnings": loaded.warnings,
        "stateful": loaded.stateful,
        "max_batch": loaded.max_batch,
        "label": loaded.label,
        "memory": loaded.memory.describe(),
        "warm_up": json_safe(loaded.warm_up),
    }


async def _load(context: RouteContext, chosen: str | None) -> tuple[dict[str, Any], bool]:
    """Returns the new module's description, and whether it replaced another."""
    context.require_admin()
    await context.registry.refresh(timeout_s=1)
    with context.registry.reserve(chosen):
        if context.exchange.header(b"content-type").lower().startswith("multipart/form-data"):
            async with scratch_folder() as folder:
                handle, loaded, replaced = await context.registry.load(await _uploaded(context, folder), chosen)
        else:
            handle, loaded, replaced = await context.registry.load(await _by_path(context), chosen)
    return _description(handle, loaded), replaced


async def _uploaded(context: RouteContext, folder: Path) -> Source:
    context.exchange.expect_upload()
    async with context.request.form() as form:
        if not context.exchange.ending.rstrip().endswith(b"--"):  # the parser drops an unfinished part in silence
            raise InvalidArgumentError("the form is cut short: it does not end with its closing boundary")
        program, data, fields = await context.server.loader.in_thread(lambda: save_upload(form, folder))
    return Source(program, data, LoadFields.model_validate(fields).options())


async def _by_path(context: RouteContext) -> Source:
    body = await context.exchange.body()
    roots = context.server.settings.model_roots

    def read() -> Source:
        try:
            asked = LoadRequest.model_validate(parse_object(body, "the body is not a JSON object"))
        except InvalidArgumentError as error:
            advice = 'send {"path": "model.pt2"}, or upload a form, as with curl -F program=@model.pt2'
            raise InvalidArgumentError(f"{error}; {advice}") from error
        path, *data = (under_root(item, roots) for item in (asked.path, *(asked.data or ())))
        return Source(path, data, asked.options(), assets_under_root(path, roots))

    return await context.server.loader.in_thread(read)
