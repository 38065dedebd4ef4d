"""The routes that OpenAI's, Cohere's and TorchServe's clients know. The gate answers those that call a model."""

from typing import Any

from fastapi import APIRouter

import torchless
from torchless_service._http.routes.health import ready
from torchless_service._http.routes.parameters import Context, Handle
from torchless_service._models.loaded import LoadedModule

router = APIRouter(tags=["tasks"])


@router.get("/v1/models")
async def list_models(context: Context) -> dict[str, Any]:
    """The modules that have a task, as OpenAI lists its models."""
    await context.registry.refresh()
    modules = context.registry.modules().items()
    models = [_model(handle, loaded) for handle, loaded in modules if loaded.tasks and not loaded.is_clone]
    return {"object": "list", "data": models}


@router.get("/v1/models/{handle}")
async def describe_model(handle: Handle, context: Context) -> dict[str, Any]:
    loaded = await context.registry.find(handle)
    if not loaded.tasks:
        raise torchless.NotFoundError(f"{handle!r} has no task; /v1/modules describes it")
    return _model(handle, loaded)


@router.get("/ping")
async def ping(context: Context) -> dict[str, str]:
    """TorchServe's probe. It answers 503 whenever `/v2/health/ready` does."""
    await ready(context)
    return {"status": "Healthy"}


def _model(handle: str, loaded: LoadedModule) -> dict[str, Any]:
    return {
        "id": handle,
        "object": "model",
        "created": int(loaded.loaded_at),
        "owned_by": "torchless",
        "tasks": list(loaded.tasks),
    }
