"""Triton's model repository calls, over the same registry."""

import base64
import binascii
from pathlib import Path
from typing import Annotated, Any

import fastapi
from fastapi import APIRouter

from torchless import InvalidArgumentError
from torchless_service._host.settings import Source
from torchless_service._http.routes.parameters import Context
from torchless_service._models.sources import find_by_name, new_file, scratch_folder, source_among
from torchless_service._wire.parsing import parse_object
from torchless_service._wire.tensors import shown

router = APIRouter(prefix="/v2/repository", tags=["open inference protocol"])

Name = Annotated[str, fastapi.Path(openapi_examples={"demo": {"value": "digits-pte"}})]

_NOT_AN_OBJECT = "the body must be empty, or a JSON object"


@router.post("/index")
async def index(context: Context) -> list[dict[str, str]]:
    """The modules. Unless the body is `{"ready": true}`, also the handles that are known and not loaded."""
    body, registry = await context.exchange.body(), context.registry
    only_ready = await context.run(lambda _: parse_object(body, _NOT_AN_OBJECT).get("ready") is True)
    await registry.refresh()
    states = {handle: {"state": "UNAVAILABLE", "reason": "unloaded"} for handle in context.server.settings.programs}
    states |= {handle: {"state": "LOADING"} for handle in registry.starting}
    states |= {handle: {"state": "UNAVAILABLE", "reason": reason} for handle, reason in registry.broken.items()}
    ready = {handle: {"state": "READY"} for handle, entry in registry.entries.items() if not entry.is_clone}
    return [{"name": name, "version": "1"} | state for name, state in (ready if only_ready else states | ready).items()]


@router.post("/models/{handle}/load")
async def load(handle: Name, context: Context) -> dict[str, Any]:
    """Loads the `file:` parameters, or else the program of that name: one named at start, or under a model root."""
    context.require_admin()
    await context.registry.refresh(patience_s=1)
    settings = context.server.settings
    with context.registry.admit(handle):
        body = await context.exchange.body()
        async with scratch_folder() as folder:
            source = await context.server.loader.in_thread(
                lambda: (
                    _sent(body, folder) or settings.programs.get(handle) or find_by_name(handle, settings.model_roots)
                )
            )
            await context.registry.load(source, handle)
    return {"name": handle, "load": True}


@router.post("/models/{handle}/unload")
async def unload(handle: Name, context: Context) -> dict[str, Any]:
    context.require_admin()
    await context.registry.remove(handle)
    context.server.sweep()
    return {"name": handle, "unload": True}


def _sent(body: bytes, folder: Path) -> Source | None:
    parameters = parse_object(body, _NOT_AN_OBJECT).get("parameters") or {}
    if not isinstance(parameters, dict):
        raise InvalidArgumentError('"parameters" must be an object')
    files = []
    for index, key in enumerate(key for key in parameters if key.startswith("file:")):
        try:
            content = base64.b64decode(parameters[key], validate=True)
        except (binascii.Error, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"the parameter {shown(key)} is not base64") from error
        files.append(new_file(folder / str(index), key.removeprefix("file:")))
        files[-1].write_bytes(content)
    return source_among(files) if files else None
