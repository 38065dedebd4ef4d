"""A handle's versions, and how its calls are shared out among them."""

from typing import Annotated, Any

import fastapi
from fastapi import APIRouter, Response

from torchless import InvalidArgumentError
from torchless_service._http.routes.descriptions import describe, traffic_of
from torchless_service._http.routes.loads import refuses_to_replace, source_of_request
from torchless_service._http.routes.parameters import Context, Handle, OwnHandle
from torchless_service._http.routes.schemas import LOAD_BODY, TRAFFIC_BODY, ModuleInfo
from torchless_service._models.handles import MAX_VERSIONS, version_number
from torchless_service._wire.json_text import parse_object
from torchless_service._wire.tensors import excerpt

router = APIRouter(prefix="/v1/modules/{handle}", tags=["versions"])

Number = Annotated[int, fastapi.Path(ge=0, lt=10**18, openapi_examples={"demo": {"value": 1}})]

_SHARES = 'the body gives each version its percentage, as in {"2": 90, "3": 10}'
_MAX_TRAFFIC_BYTES = 2**14


@router.put(
    "/versions/{number}", response_model=ModuleInfo, responses={201: {"model": ModuleInfo}}, openapi_extra=LOAD_BODY
)
async def load_version(handle: OwnHandle, number: Number, response: Response, context: Context) -> Any:
    """Adds or replaces one version. Unless the handle's traffic has been set, the highest version gets the calls."""
    async with source_of_request(context, handle, number) as source:
        changes = context.server.changes
        loaded, replaced = await changes.load_version(source, handle, number, refuses_to_replace(context))
    response.status_code = 200 if replaced else 201
    return describe(context.registry, handle, loaded)


@router.get("/versions/{number}", response_model=ModuleInfo)
async def describe_version(handle: Handle, number: Number, context: Context) -> Any:
    return describe(context.registry, handle, await context.registry.find(handle, number))


@router.delete("/versions/{number}", status_code=204)
async def unload_version(handle: OwnHandle, number: Number, context: Context) -> None:
    """Unloads one version, once its running calls have finished. It must have no share of the traffic."""
    context.require_admin()
    await context.server.changes.remove_version(handle, number)
    context.server.sweep()


@router.get("/traffic")
async def traffic(handle: Handle, context: Context) -> dict[str, float]:
    """The percentages that have been set. It is empty while the highest version gets every call."""
    if not await context.registry.versions_of(handle):
        await context.registry.find(handle)
    return traffic_of(context.registry, handle)


@router.put("/traffic", response_model=ModuleInfo, openapi_extra=TRAFFIC_BODY)
async def set_traffic(handle: Handle, context: Context) -> Any:
    """Shares out the calls that pin no version. Nothing is loaded or unloaded, and no call fails."""
    context.require_admin()
    await context.server.changes.set_traffic(handle, _shares(await context.exchange.body()))
    return describe(context.registry, handle, await context.registry.find(handle))


@router.delete("/traffic", status_code=204)
async def reset_traffic(handle: Handle, context: Context) -> None:
    """Goes back to the default, in which the highest version gets every call."""
    context.require_admin()
    await context.server.changes.set_traffic(handle, {})


def _shares(body: bytes) -> dict[int, float]:
    given = parse_object(body, _SHARES) if len(body) <= _MAX_TRAFFIC_BYTES else {}
    if not 1 <= len(given) <= MAX_VERSIONS:
        raise InvalidArgumentError(f"{_SHARES}, for 1 to {MAX_VERSIONS} versions")
    shares = {}
    for key, share in given.items():
        number = version_number(key)
        if number is None or number in shares:
            raise InvalidArgumentError(f"{excerpt(key)} is no version, or is there twice; {_SHARES}")
        if type(share) not in (int, float) or not 0 <= share <= 100:
            raise InvalidArgumentError(f"the share of version {number} is {excerpt(share)}; it must be from 0 to 100")
        shares[number] = share
    return shares
