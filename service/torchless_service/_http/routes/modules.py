"""Loading, listing and unloading."""

from pathlib import Path
from typing import Annotated, Any

import fastapi
from fastapi import APIRouter, Response

from torchless import InvalidArgumentError
from torchless_service._errors import DepartedError
from torchless_service._host.settings import Source
from torchless_service._http.routes.parameters import Context, Handle, RequestContext
from torchless_service._http.routes.schemas import LOAD_BODY, LoadOptions, LoadRequest, ModuleInfo, ModuleList
from torchless_service._models.sources import save_upload, scratch_folder, under_root
from torchless_service._wire.parsing import parse_object

router = APIRouter(prefix="/v1/modules", tags=["modules"])

OwnHandle = Annotated[str, fastapi.Path(openapi_examples={"demo": {"value": "my-digits"}})]


@router.post("", status_code=201, response_model=ModuleInfo, openapi_extra=LOAD_BODY)
async def load(context: Context) -> Any:
    """Loads a program from a path or an upload, and answers once it can run."""
    described, _ = await _load(context, None)
    if await context.request.is_disconnected():
        await context.registry.remove(described["handle"])
        raise DepartedError("the client left, so no one would know the handle")
    return described


@router.get("", response_model=ModuleList)
async def list_modules(context: Context) -> Any:
    """A clone's handle is all that guards its conversation, so only the admin is shown the clones."""
    await context.registry.refresh()
    entries, is_admin = context.registry.entries.items(), context.gate.access.is_admin(context.exchange.headers)
    return {"modules": [entry.describe(handle) for handle, entry in entries if is_admin or not entry.is_clone]}


@router.put("/{handle}", response_model=ModuleInfo, responses={201: {"model": ModuleInfo}}, openapi_extra=LOAD_BODY)
async def load_as(handle: OwnHandle, response: Response, context: Context) -> Any:
    """Loads a program under a chosen handle. What was there serves until then, and stays if the load fails."""
    described, replaced = await _load(context, handle)
    response.status_code = 200 if replaced else 201
    return described


@router.get("/{handle}", response_model=ModuleInfo)
async def describe(handle: Handle, context: Context) -> Any:
    return (await context.registry.find(handle)).describe(handle)


@router.delete("/{handle}", status_code=204)
async def unload(handle: OwnHandle, context: Context) -> None:
    """Unloads the module once its running calls have finished. For a clone, the inference key is enough."""
    if not (handle in context.registry.entries and context.registry.entries[handle].is_clone):
        context.require_admin()
    await context.registry.remove(handle)
    context.server.sweep()


@router.post("/{handle}/reset", response_model=ModuleInfo)
async def reset(handle: Handle, context: Context) -> Any:
    """Puts state back to its start."""
    with await context.registry.find(handle) as entry:
        if entry.stateful:
            entry.claim_state()
        await context.run(lambda _: entry.module.reset(), entry.state_lane, decisive=True)
        return entry.describe(handle)


@router.post("/{handle}/clone", status_code=201, response_model=ModuleInfo)
async def clone(handle: Handle, context: Context) -> Any:
    """A new handle on the same program, with fresh state. It expires when idle."""
    name, entry = await context.registry.clone(handle)
    return entry.describe(name)


async def _load(context: RequestContext, chosen: str | None) -> tuple[dict[str, Any], bool]:
    context.require_admin()
    await context.registry.refresh(patience_s=1)
    with context.registry.admit(chosen):
        if context.exchange.header(b"content-type").lower().startswith("multipart/form-data"):
            async with scratch_folder() as folder:
                handle, entry, replaced = await context.registry.load(await _uploaded(context, folder), chosen)
        else:
            handle, entry, replaced = await context.registry.load(await _by_path(context), chosen)
    return entry.describe(handle), replaced


async def _uploaded(context: RequestContext, folder: Path) -> Source:
    context.exchange.expect_upload()
    async with context.request.form() as form:
        if not context.exchange.ending.rstrip().endswith(b"--"):  # the parser drops an unfinished part in silence
            raise InvalidArgumentError("the form is cut short: it does not end with its closing boundary")
        program, data, fields = await context.server.loader.in_thread(lambda: save_upload(form, folder))
    return Source(program, data, **LoadOptions.model_validate(fields).model_dump())


async def _by_path(context: RequestContext) -> Source:
    body, roots = await context.exchange.body(), context.server.settings.model_roots

    def read() -> Source:
        try:
            asked = LoadRequest.model_validate(parse_object(body, "the body is not a JSON object"))
        except InvalidArgumentError as error:
            advice = 'send {"path": "model.pt2"}, or upload a form, as with curl -F program=@model.pt2'
            raise InvalidArgumentError(f"{error}; {advice}") from error
        path, *data = (under_root(item, roots) for item in (asked.path, *(asked.data or ())))
        return Source(path, data, **asked.model_dump(exclude={"path", "data"}))

    return await context.server.loader.in_thread(read)
