"""The probes and the metrics."""

from contextlib import suppress

from fastapi import APIRouter, Response
from fastapi.responses import PlainTextResponse

from torchless_service._errors import BusyError
from torchless_service._http.routes.parameters import Context

router = APIRouter(tags=["health"])


@router.get("/v2/health/live")
@router.head("/v2/health/live", include_in_schema=False)
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/v2/health/ready")
@router.head("/v2/health/ready", include_in_schema=False)
async def ready(context: Context) -> dict[str, bool]:
    """The programs named at start and the stored ones have loaded, and the server is not shutting down."""
    context.server.require_ready()
    return {"ready": True}


@router.get("/metrics", response_class=PlainTextResponse)
async def metrics(context: Context) -> Response:
    with suppress(OSError, BusyError):  # metrics matter most when the state directory cannot be read
        await context.registry.refresh(timeout_s=0)
    context.server.sweep()
    text = await context.server.metrics.render()
    return Response(text, media_type="text/plain; version=0.0.4; charset=utf-8")
