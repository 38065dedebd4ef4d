"""Triton's model repository calls, over the same registry."""

import base64
import binascii
from pathlib import Path
from typing import Annotated, Any

import fastapi
from fastapi import APIRouter

from torchless import InvalidArgumentError
from torchless_service._host.settings import Settings, Source
from torchless_service._http.routes.parameters import Context
from torchless_service._http.uploads import new_file, scratch_folder
from torchless_service._models.handles import State, Status
from torchless_service._models.repository import list_repositories
from torchless_service._models.sources import find_by_name, source_among
from torchless_service._wire.json_text import parse_object
from torchless_service._wire.tensors import excerpt

router = APIRouter(prefix="/v2/repository", tags=["open inference protocol"])

Name = Annotated[str, fastapi.Path(openapi_examples={"demo": {"value": "digits-pte"}})]

_NOT_AN_OBJECT = "the body must be empty, or a JSON object"


@router.post("/index")
async def index(context: Context) -> list[dict[str, str]]:
    """The modules. Unless the body is `{"ready": true}`, also the handles that are known and not loaded."""
    body = await context.exchange.body()
    only_ready = await context.run(lambda _: parse_object(body, _NOT_AN_OBJECT).get("ready") is True)
    registry = context.registry
    await registry.refresh()
    named = () if only_ready else context.server.settings.programs
    listed = []
    for handle in dict.fromkeys([*named, *registry.handles]):
        status = registry.status(handle)
        is_clone = status.loaded is not None and status.loaded.is_clone
        if not is_clone and (status.state is State.READY or not only_ready):
            listed.append({"name": handle, "version": "1"} | _triton_state(status))
    return listed


@router.post("/models/{handle}/load")
async def load(handle: Name, context: Context) -> dict[str, Any]:
    """Loads the `file:` parameters, or else the program of that name: named at start, or in a repository or a root."""
    context.require_admin()
    await context.registry.refresh(timeout_s=1)
    settings = context.server.settings
    with context.registry.reserve(handle):
        body = await context.exchange.body()
        async with scratch_folder() as folder:
            source = await context.server.loader.in_thread(lambda: _source_for(handle, body, folder, settings))
            await context.registry.load(source, handle)
    return {"name": handle, "load": True}


@router.post("/models/{handle}/unload")
async def unload(handle: Name, context: Context) -> dict[str, Any]:
    context.require_admin()
    await context.registry.remove(handle)
    context.server.sweep()
    return {"name": handle, "unload": True}


def _triton_state(status: Status) -> dict[str, str]:
    match status.state:
        case State.READY:
            return {"state": "READY"}
        case State.LOADING:
            return {"state": "LOADING"}
        case State.UNLOADED:
            return {"state": "UNAVAILABLE", "reason": "unloaded"}
        case State.RETRYING | State.FAILED:
            return {"state": "UNAVAILABLE", "reason": status.reason}


def _source_for(handle: str, body: bytes, folder: Path, settings: Settings) -> Source:
    sent = _save_sent_files(body, folder)
    return sent or _named_or_found(handle, settings) or find_by_name(handle, settings.model_roots)


def _named_or_found(handle: str, settings: Settings) -> Source | None:
    """A repository is read again, since the model may be new or have a new version."""
    at_start = settings.programs.get(handle)
    if at_start and not at_start.is_optional:
        return at_start
    listing = list_repositories(settings.model_repositories)
    found = listing.programs.get(handle)
    reasons = [reason for path, reason in listing.passed_over.items() if path.name == handle]
    if reasons and not found:
        raise InvalidArgumentError(reasons[0])
    return found


def _save_sent_files(body: bytes, folder: Path) -> Source | None:
    parameters = parse_object(body, _NOT_AN_OBJECT).get("parameters") or {}
    if not isinstance(parameters, dict):
        raise InvalidArgumentError('"parameters" must be an object')
    files = []
    for index, key in enumerate(key for key in parameters if key.startswith("file:")):
        try:
            content = base64.b64decode(parameters[key], validate=True)
        except (binascii.Error, TypeError, ValueError) as error:
            raise InvalidArgumentError(f"the parameter {excerpt(key)} is not base64") from error
        files.append(new_file(folder / str(index), key.removeprefix("file:")))
        files[-1].write_bytes(content)
    return source_among(files) if files else None
