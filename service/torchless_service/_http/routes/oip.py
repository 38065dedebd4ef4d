"""The Open Inference Protocol: metadata and `infer`, with Triton's `config` and `stats`. A model's name is a handle."""

import importlib.metadata
from collections.abc import Mapping
from typing import Annotated, Any

from fastapi import APIRouter, Depends, Response

from torchless_service._http.routes.parameters import Context, Handle, MethodName, dispatched_earlier
from torchless_service._http.routes.schemas import INFER_ANSWER, INFER_BODY
from torchless_service._models.loaded import Entry, Served
from torchless_service._wire.oip import DATATYPES, method_for

router = APIRouter(prefix="/v2", tags=["open inference protocol"])

_VERSION = importlib.metadata.version("torchless")
_SCALAR_DATATYPES = {"Int": "INT64", "Double": "FP64", "Bool": "BOOL", "String": "BYTES", None: "FP64"}


@router.get("")
@router.get("/", include_in_schema=False)
async def server_metadata(context: Context) -> dict[str, Any]:
    extensions = ["binary_tensor_data", "model_configuration", "model_repository"]
    # With several workers each has counts of its own, which a client that subtracts two readings must not use.
    statistics = ["statistics"] * (context.server.settings.workers == 1)
    return {"name": "torchless", "version": _VERSION, "extensions": extensions + statistics}


@router.get("/models/stats")
async def all_statistics(context: Context) -> dict[str, Any]:
    await context.registry.refresh()
    entries = [(handle, entry) for handle, entry in context.registry.entries.items() if not entry.is_clone]
    methods = [(handle, name, method) for handle, entry in entries for name, method in entry.methods.items()]
    return {"model_stats": [_statistics(handle, "1" if n == "forward" else n, method) for handle, n, method in methods]}


class _Model:
    def __init__(self, handle: str, version: str | None, entry: Entry) -> None:
        self.handle, self.version, self.entry = handle, version or "1", entry
        self.method: Served | None = None
        """None for a whole program that has no `forward`, which is then only its versions."""
        if version is not None or "forward" in entry.methods or len(entry.methods) == 1:
            self.method = entry.method(method_for(version, entry.methods))

    def specs(self, key: str) -> list[Mapping[str, Any]]:
        return [spec for spec in (self.method and self.method.meta[key]) or () if spec["tag"] != "None"]


async def _model(handle: Handle, context: Context) -> _Model:
    return _Model(handle, context.request.path_params.get("version"), await context.registry.find(handle))


Model = Annotated[_Model, Depends(_model)]
models = APIRouter()


@models.get("")
async def model_metadata(model: Model) -> dict[str, Any]:
    return {
        "name": model.handle,
        "versions": [*["1"] * bool(model.method), *model.entry.methods],
        "platform": f"torchless_{model.entry.format}",
        "inputs": [*map(_tensor, model.specs("inputs"))],
        "outputs": [*map(_tensor, model.specs("outputs"))],
    }


@models.get("/ready")
async def model_ready(model: Model) -> dict[str, Any]:
    return {"name": model.handle, "ready": True}


@models.get("/config")
async def model_config(model: Model) -> dict[str, Any]:
    """`max_batch_size` is 0, Triton's way to say that the shapes are whole. Batching needs nothing of the client."""
    inputs, outputs = model.specs("inputs"), model.specs("outputs")
    return {
        "name": model.handle,
        "platform": f"torchless_{model.entry.format}",
        "backend": "torchless",
        "max_batch_size": 0,
        "input": [_configured(spec) | {"optional": bool(spec.keys() & {"value", "default"})} for spec in inputs],
        "output": [_configured(spec) for spec in outputs],
    }


@models.get("/stats")
async def model_statistics(model: Model) -> dict[str, Any]:
    methods = {model.version: model.method} if model.method else model.entry.methods
    return {"model_stats": [_statistics(model.handle, version, method) for version, method in methods.items()]}


@models.post("/infer", responses=INFER_ANSWER, openapi_extra=INFER_BODY)
async def infer(handle: Handle) -> Response:
    return dispatched_earlier()


async def _version(version: MethodName) -> None:
    """Declares the parameter."""


router.include_router(models, prefix="/models/{handle}")
router.include_router(models, prefix="/models/{handle}/versions/{version}", dependencies=[Depends(_version)])


def _tensor(spec: Mapping[str, Any]) -> dict[str, Any]:
    if spec["tag"] != "Tensor":
        return {"name": spec["name"], "datatype": _SCALAR_DATATYPES[spec["tag"]], "shape": []}
    datatype = DATATYPES.get(spec["dtype"] or spec.get("sample_dtype", ""), "INVALID")
    return {"name": spec["name"], "datatype": datatype, "shape": [-1] if spec["shape"] is None else spec["shape"]}


def _configured(spec: Mapping[str, Any]) -> dict[str, Any]:
    tensor = _tensor(spec)
    data_type = "TYPE_" + tensor["datatype"].replace("BYTES", "STRING")
    return {"name": tensor["name"], "data_type": data_type, "dims": tensor["shape"]}


def _statistics(handle: str, version: str, method: Served) -> dict[str, Any]:
    def total(count: int, seconds: float = 0.0) -> dict[str, int]:
        return {"count": count, "ns": round(seconds * 1e9)}

    stages = zip(("queue", "compute_input", "compute_infer", "compute_output"), method.seconds, strict=True)
    return {
        "name": handle,
        "version": version,
        "inference_count": method.answered,
        "execution_count": method.runs,
        "inference_stats": {
            "success": total(method.answered, sum(method.seconds)),
            "fail": total(method.failed),
            **{stage: total(method.answered, seconds) for stage, seconds in stages},
            "cache_hit": total(0),
            "cache_miss": total(0),
        },
        "batch_stats": [],
    }
