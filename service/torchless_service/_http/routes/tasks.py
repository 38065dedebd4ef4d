"""The routes that OpenAI's, Cohere's and TorchServe's clients know. The gate answers those that call a model."""

import json
from typing import Any

import msgspec
from fastapi import APIRouter, Response

import torchless
from torchless_service._http.routes.parameters import Context, Handle, answered_by_the_gate
from torchless_service._http.tasks.embeddings import EmbeddingRequest
from torchless_service._http.tasks.rerank import RerankRequest
from torchless_service._models.loaded import LoadedModule

router = APIRouter(tags=["tasks"], responses={status: {"model": dict[str, Any]} for status in ("4XX", "5XX")})

_FILE = {"type": "string", "format": "binary"}
_DATA = {
    "text/plain": {"schema": {"type": "string"}},
    "application/octet-stream": {"schema": _FILE},
    "multipart/form-data": {"schema": {"type": "object", "required": ["data"], "properties": {"data": _FILE}}},
}


def _json_body(shape: type[msgspec.Struct], example: dict[str, Any]) -> dict[str, Any]:
    """A struct within the request is spelt out in its place, since the document's own components do not have it."""
    _, components = msgspec.json.schema_components([shape], ref_template="{name}")
    text = json.dumps(components.pop(shape.__name__))
    for name, schema in components.items():
        text = text.replace(json.dumps({"$ref": name}), json.dumps(schema))
    content = {"application/json": {"schema": json.loads(text), "example": example}}
    return {"requestBody": {"required": True, "content": content}}


_EMBEDDINGS_BODY = _json_body(EmbeddingRequest, {"model": "minilm", "input": ["A cat sat on the mat."]})
_RERANK_BODY = _json_body(RerankRequest, {"model": "msmarco", "query": "cats", "documents": ["A cat.", "A car."]})
_DATA_BODY = {"requestBody": {"required": True, "content": _DATA}}


@router.post("/v1/embeddings", openapi_extra=_EMBEDDINGS_BODY)
async def embed() -> Response:
    """A vector for each text, as OpenAI gives them."""
    return answered_by_the_gate()


@router.post("/v1/rerank", openapi_extra=_RERANK_BODY)
@router.post("/v2/rerank", openapi_extra=_RERANK_BODY)
async def rerank() -> Response:
    """The documents in order of their relevance to the query, as Cohere gives them."""
    return answered_by_the_gate()


@router.post("/predictions/{handle}", openapi_extra=_DATA_BODY)
async def predict(handle: Handle, truncate: bool = False) -> Response:
    """The five likeliest labels of a text or an image, or what a handler returns."""
    return answered_by_the_gate()


@router.post("/predictions/{handle}/{version}", openapi_extra=_DATA_BODY)
async def predict_with_version(handle: Handle, version: str, truncate: bool = False) -> Response:
    return answered_by_the_gate()


@router.get("/v1/models")
async def list_models(context: Context) -> dict[str, Any]:
    """The modules that have a task, as OpenAI lists its models."""
    await context.registry.refresh()
    modules = context.registry.main_modules().items()
    models = [_model(handle, loaded) for handle, loaded in modules if loaded.tasks]
    return {"object": "list", "data": models}


@router.get("/v1/models/{handle}")
async def describe_model(handle: Handle, context: Context) -> dict[str, Any]:
    loaded = await context.find(handle)
    if not loaded.tasks:
        raise torchless.NotFoundError(f"{handle!r} has no task; /v1/modules describes it")
    return _model(handle, loaded)


@router.get("/ping")
async def ping(context: Context) -> dict[str, str]:
    """TorchServe's probe. It answers 503 whenever `/v2/health/ready` does."""
    context.server.require_ready()
    return {"status": "Healthy"}


def _model(handle: str, loaded: LoadedModule) -> dict[str, Any]:
    return {
        "id": handle,
        "object": "model",
        "created": int(loaded.loaded_at),
        "owned_by": "torchless",
        "tasks": list(loaded.tasks),
    }
