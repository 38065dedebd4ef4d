"""Triton's calls for its model repository, and those for shared memory that its clients make by habit."""

import base64
import binascii
from typing import Annotated, Any

import fastapi
from fastapi import APIRouter

from torchless import InvalidArgumentError
from torchless_service._http.routes.parameters import Context
from torchless_service._oip import repository
from torchless_service._wire.json_text import parse_object
from torchless_service._wire.tensors import excerpt

router = APIRouter(prefix="/v2", tags=["open inference protocol"])

Name = Annotated[str, fastapi.Path(openapi_examples={"demo": {"value": "digits-pte"}})]

_NOT_AN_OBJECT = "the body must be empty, or a JSON object"


@router.post("/repository/index")
async def index(context: Context) -> list[dict[str, str]]:
    """The modules' versions. Unless the body is `{"ready": true}`, also those that are known and not loaded."""
    body = await context.exchange.body()
    only_ready = await context.run(lambda _: parse_object(body, _NOT_AN_OBJECT).get("ready") is True)
    return await repository.index(context.server, only_ready)


@router.post("/repository/models/{handle}/load")
async def load(handle: Name, context: Context) -> dict[str, Any]:
    """Loads the `file:` parameters, or else the model of that name: named at start, or in a repository or a root."""
    context.require_admin()
    server = context.server
    await server.registry.refresh(timeout_s=1)
    with server.changes.reserve(handle):
        body = await context.exchange.body()
        await repository.load(server, handle, await server.loader.in_thread(lambda: _parameters(body)))
    return {"name": handle, "load": True}


@router.post("/repository/models/{handle}/unload")
async def unload(handle: Name, context: Context) -> dict[str, Any]:
    context.require_admin()
    await repository.unload(context.server, handle)
    return {"name": handle, "unload": True}


regions = APIRouter(include_in_schema=False)


@regions.get("/status")
@regions.get("/region/{name}/status")
async def list_regions() -> list[object]:
    return []


@regions.post("/unregister")
@regions.post("/region/{name}/unregister")
async def unregister_region() -> dict[str, object]:
    return {}


@regions.post("/region/{name}/register")
async def register_region() -> None:
    raise repository.no_shared_memory()


router.include_router(regions, prefix="/systemsharedmemory")
router.include_router(regions, prefix="/cudasharedmemory")


def _parameters(body: bytes) -> dict[str, object]:
    """With each file's content as bytes."""
    parameters = parse_object(body, _NOT_AN_OBJECT).get("parameters") or {}
    if not isinstance(parameters, dict):
        raise InvalidArgumentError('"parameters" must be an object')
    for key, value in parameters.items():
        if key.startswith(repository.FILE_PREFIX):
            try:
                parameters[key] = base64.b64decode(value, validate=True)
            except (binascii.Error, TypeError, ValueError) as error:
                raise InvalidArgumentError(f"the parameter {excerpt(key)} is not base64") from error
    return parameters
