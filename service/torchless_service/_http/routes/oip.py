"""The Open Inference Protocol: metadata and `infer`, with Triton's `config` and `stats`. A model's name is a handle."""

import importlib.metadata
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from torchless import MethodMeta
from torchless_service._http.routes.parameters import Context, Handle, MethodName, answered_by_the_gate
from torchless_service._http.routes.schemas import INFER_ANSWER, INFER_BODY
from torchless_service._inference.served import Statistics
from torchless_service._models.loaded import LoadedModule
from torchless_service._wire.dtypes import OIP_NAMES
from torchless_service._wire.oip import method_for

router = APIRouter(prefix="/v2", tags=["open inference protocol"])

_VERSION = importlib.metadata.version("torchless")
_SCALAR_DATATYPES = {"Int": "INT64", "Double": "FP64", "Bool": "BOOL", "String": "BYTES", None: "FP64"}


@router.get("")
@router.get("/", include_in_schema=False)
async def server_metadata(context: Context) -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration", "model_repository"]
    # With several workers each has counts of its own, which a client that subtracts two readings must not use.
    if context.server.settings.workers == 1:
        extensions.append("statistics")
    return {"name": "torchless", "version": _VERSION, "extensions": extensions}


@router.get("/models/stats")
async def all_statistics(context: Context) -> dict[str, Any]:
    await context.registry.refresh()
    found = []
    for handle, loaded in context.registry.modules().items():
        if loaded.is_clone:
            continue
        for name, method in context.server.inference.served(loaded).methods.items():
            version = "1" if name == "forward" else name
            found.append(_statistics(handle, version, method.statistics))
    return {"model_stats": found}


class _Model:
    """What a path names: a module, and the method that its version stands for."""

    def __init__(self, handle: str, version: str | None, loaded: LoadedModule) -> None:
        self.handle = handle
        self.version = version or "1"
        self.loaded = loaded
        self.meta: MethodMeta | None = None
        """None if the path has no version, and the program has several methods but no `forward`."""
        if version is not None or "forward" in loaded.methods or len(loaded.methods) == 1:
            self.meta = loaded.meta(method_for(version, loaded.methods))

    def specs(self, key: str) -> list[Mapping[str, Any]]:
        """The method's "inputs" or "outputs", without those that are always None."""
        if self.meta is None or self.meta[key] is None:
            return []
        return [spec for spec in self.meta[key] if spec["tag"] != "None"]


async def _model(handle: Handle, context: Context) -> _Model:
    return _Model(handle, context.request.path_params.get("version"), await context.registry.find(handle))


Model = Annotated[_Model, Depends(_model)]
models = APIRouter()


@models.get("")
async def model_metadata(model: Model) -> dict[str, Any]:
    default_version = ["1"] if model.meta else []
    return {
        "name": model.handle,
        "versions": [*default_version, *model.loaded.methods],
        "platform": f"torchless_{model.loaded.format}",
        "inputs": [_tensor_metadata(spec) for spec in model.specs("inputs")],
        "outputs": [_tensor_metadata(spec) for spec in model.specs("outputs")],
    }


@models.get("/ready")
async def model_ready(model: Model) -> dict[str, Any]:
    return {"name": model.handle, "ready": True}


@models.get("/config")
async def model_config(model: Model) -> dict[str, Any]:
    """`max_batch_size` is 0, Triton's way to say that the shapes are whole. Batching needs nothing of the client."""
    inputs = model.specs("inputs")
    outputs = model.specs("outputs")
    return {
        "name": model.handle,
        "platform": f"torchless_{model.loaded.format}",
        "backend": "torchless",
        "max_batch_size": 0,
        "input": [_tensor_config(spec) | {"optional": bool(spec.keys() & {"value", "default"})} for spec in inputs],
        "output": [_tensor_config(spec) for spec in outputs],
    }


@models.get("/stats")
async def model_statistics(model: Model, context: Context) -> dict[str, Any]:
    methods = context.server.inference.served(model.loaded).methods
    if model.meta:
        methods = {model.version: methods[model.meta.name()]}
    found = [_statistics(model.handle, version, method.statistics) for version, method in methods.items()]
    return {"model_stats": found}


@models.post("/infer", responses=INFER_ANSWER, openapi_extra=INFER_BODY)
async def infer(handle: Handle) -> Response:
    return answered_by_the_gate()


async def _version(version: MethodName) -> None:
    """Declares the path's `version` to OpenAPI. `_model` reads it."""


router.include_router(models, prefix="/models/{handle}")
router.include_router(models, prefix="/models/{handle}/versions/{version}", dependencies=[Depends(_version)])


def _tensor_metadata(spec: Mapping[str, Any]) -> dict[str, Any]:
    if spec["tag"] != "Tensor":
        return {"name": spec["name"], "datatype": _SCALAR_DATATYPES[spec["tag"]], "shape": []}
    datatype = OIP_NAMES.get(spec["dtype"] or spec.get("sample_dtype", ""), "INVALID")
    return {"name": spec["name"], "datatype": datatype, "shape": [-1] if spec["shape"] is None else spec["shape"]}


def _tensor_config(spec: Mapping[str, Any]) -> dict[str, Any]:
    tensor = _tensor_metadata(spec)
    data_type = "TYPE_" + tensor["datatype"].replace("BYTES", "STRING")
    return {"name": tensor["name"], "data_type": data_type, "dims": tensor["shape"]}


def _statistics(handle: str, version: str, statistics: Statistics) -> dict[str, Any]:
    def total(count: int, seconds: float = 0.0) -> dict[str, int]:
        return {"count": count, "ns": round(seconds * 1e9)}

    stages = zip(("queue", "compute_input", "compute_infer", "compute_output"), statistics.seconds, strict=True)
    return {
        "name": handle,
        "version": version,
        "inference_count": statistics.succeeded,
        "execution_count": statistics.batches,
        "inference_stats": {
            "success": total(statistics.succeeded, sum(statistics.seconds)),
            "fail": total(statistics.failed),
            **{stage: total(statistics.succeeded, seconds) for stage, seconds in stages},
            "cache_hit": total(0),
            "cache_miss": total(0),
        },
        "batch_stats": [],
    }
