"""The Open Inference Protocol: metadata and `infer`, with Triton's `config` and `stats`. A model's name is a handle."""

from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from torchless_service._http.routes.parameters import Context, Handle, MethodName, answered_by_the_gate
from torchless_service._http.routes.schemas import INFER_ANSWER, INFER_BODY
from torchless_service._oip import metadata
from torchless_service._oip.addresses import Model, find_model

router = APIRouter(prefix="/v2", tags=["open inference protocol"])


@router.get("")
@router.get("/", include_in_schema=False)
async def server_metadata(context: Context) -> dict[str, Any]:
    return metadata.of_server(context.server)


@router.get("/models/stats")
async def all_statistics(context: Context) -> dict[str, Any]:
    return await metadata.all_statistics(context.server)


async def _model(handle: Handle, context: Context) -> Model:
    version = context.request.path_params.get("version")
    model = await find_model(context.registry, handle, version, context.exchange.pinned_version())
    model.require_named_method()
    return model


NamedModel = Annotated[Model, Depends(_model)]
models = APIRouter()


@models.get("")
async def model_metadata(model: NamedModel, context: Context) -> dict[str, Any]:
    return metadata.of_model(context.server, model)


@models.get("/ready")
async def model_ready(model: NamedModel) -> dict[str, Any]:
    return {"name": model.handle, "ready": True}


@models.get("/config")
async def model_config(model: NamedModel) -> dict[str, Any]:
    return metadata.config(model)


@models.get("/stats")
async def model_statistics(model: NamedModel, context: Context) -> dict[str, Any]:
    return metadata.statistics(context.server, model, is_one_version="version" in context.request.path_params)


@models.post("/infer", responses=INFER_ANSWER, openapi_extra=INFER_BODY)
async def infer(handle: Handle) -> Response:
    return answered_by_the_gate()


async def _version(version: MethodName) -> None:
    """Declares the path's `version` to OpenAPI. `_model` reads it."""


router.include_router(models, prefix="/models/{handle}")
router.include_router(models, prefix="/models/{handle}/versions/{version}", dependencies=[Depends(_version)])
