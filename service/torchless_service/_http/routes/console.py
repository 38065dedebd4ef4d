"""The pages for people: the console, with the private routes that only it uses, and the API's reference."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from fastapi.openapi.docs import get_swagger_ui_html
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

from torchless_service._host import assets
from torchless_service._http.routes.modules import list_modules
from torchless_service._http.routes.parameters import Context

router = APIRouter(include_in_schema=False)

_FILES = StaticFiles(directory=Path(__file__).parents[2] / "console")
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:; frame-ancestors 'none'",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",
}


@router.get("/")
async def page(request: Request) -> Response:
    return await file("index.html", request)


@router.get("/docs")
async def reference() -> Response:
    """FastAPI's own page names the schema by an absolute path, which is wrong behind a proxy's prefix."""
    return get_swagger_ui_html(openapi_url="openapi.json", title="torchless")


@router.get("/console/setup")
async def setup(context: Context) -> dict[str, object]:
    """What the console would otherwise learn from requests that are refused, and that count as errors."""
    settings = context.server.settings
    return {"needs_key": bool(settings.api_key), "has_admin_key": bool(settings.admin_key), "assets": assets.NAMES}


@router.get("/console/modules")
async def modules(context: Context) -> dict[str, object]:
    """`GET /v1/modules`, with every version, even one that cannot be called, and what the key may do."""
    access = context.server.access
    access.require_key(context.exchange.headers)  # the gate asks for none under /console
    listed: dict[str, object] = await list_modules(context)
    versions = [
        {
            "handle": handle,
            "version": number,
            "state": "ready" if version.loaded else "failed" if version.has_failed else "loading",
            "reason": version.reason,
            "digest": version.loaded.digest if version.loaded else None,
        }
        for handle, number, version in context.registry.versions()
    ]
    return listed | {"versions": versions, "is_admin": access.is_admin(context.exchange.headers)}


@router.get("/console/{name:path}")
async def file(name: str, request: Request) -> Response:
    if not name.isprintable():
        raise HTTPException(404)
    response = await _FILES.get_response(name, request.scope)
    response.headers.update(_HEADERS)
    return response
