"""The console's static files."""

from pathlib import Path

from fastapi import APIRouter, Request, Response
from starlette.exceptions import HTTPException
from starlette.staticfiles import StaticFiles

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


@router.get("/console/{name:path}")
async def file(name: str, request: Request) -> Response:
    if not name.isprintable():
        raise HTTPException(404)
    response = await _FILES.get_response(name, request.scope)
    response.headers.update(_HEADERS)
    return response
