"""The probes."""

from fastapi import APIRouter

from torchless_service._errors import BusyError
from torchless_service._routes.parameters import TheServer

router = APIRouter(prefix="/v2/health", tags=["health"])


@router.get("/live")
async def live() -> dict[str, bool]:
    return {"live": True}


@router.get("/ready")
async def ready(server: TheServer) -> dict[str, bool]:
    """Ready means that every program named at start has loaded."""
    if server.registry.starting:
        raise BusyError(f"still loading {sorted(server.registry.starting)}", "InvalidState")
    return {"ready": True}
