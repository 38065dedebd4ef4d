"""What the protocol says of the server and of a model, with Triton's `config` and `stats`, in the form of its JSON."""

import importlib.metadata
from collections.abc import Mapping
from typing import Any

from torchless_service._inference.served import Statistics
from torchless_service._oip.addresses import Model, default_method
from torchless_service._server import Server
from torchless_service._wire.dtypes import OIP_NAMES
from torchless_service._wire.values import Json

_VERSION = importlib.metadata.version("torchless")
_SCALAR_DATATYPES = {"Int": "INT64", "Double": "FP64", "Bool": "BOOL", "String": "BYTES", None: "FP64"}


def of_server(server: Server) -> Json:
    extensions = ["binary_tensor_data", "classification", "model_configuration", "model_repository"]
    # With several workers each has counts of its own, which a client that subtracts two readings must not use.
    if server.settings.workers == 1:
        extensions.append("statistics")
    return {"name": "torchless", "version": _VERSION, "extensions": extensions}


def of_model(server: Server, model: Model) -> Json:
    return {
        "name": model.handle,
        "versions": _version_names(server, model),
        "platform": f"torchless_{model.loaded.format}",
        "inputs": [_tensor_metadata(spec) for spec in _specs(model, "inputs")],
        "outputs": [_tensor_metadata(spec) for spec in _specs(model, "outputs")],
    }


def config(model: Model) -> Json:
    """`max_batch_size` is 0, Triton's way to say that the shapes are whole. Batching needs nothing of the client."""
    inputs = _specs(model, "inputs")
    return {
        "name": model.handle,
        "platform": f"torchless_{model.loaded.format}",
        "backend": "torchless",
        "max_batch_size": 0,
        "input": [_tensor_config(spec) | {"optional": bool(spec.keys() & {"value", "default"})} for spec in inputs],
        "output": [_tensor_config(spec) for spec in _specs(model, "outputs")],
    }


async def all_statistics(server: Server) -> Json:
    await server.registry.refresh()
    found = []
    for handle, number, version in server.registry.versions():
        methods = server.inference.served(version.loaded).methods if version.loaded else {}
        for name, method in methods.items():
            found.append(_statistics(handle, str(number) if name == "forward" else name, method.statistics))
    return {"model_stats": found}


def statistics(server: Server, model: Model, is_one_version: bool) -> Json:
    """Those of one version, or else of every version of the model."""
    versions = None if is_one_version else server.registry.handles.get(model.handle)
    found = []
    for each in [model._replace(loaded=loaded) for loaded in versions.modules()] if versions else [model]:
        methods = server.inference.served(each.loaded).methods
        if _has_one_method(each):
            methods = {each.version: methods[each.method()]}
        found += [_statistics(model.handle, version, method.statistics) for version, method in methods.items()]
    return {"model_stats": found}


def _version_names(server: Server, model: Model) -> list[str]:
    """The numbers, and then the methods. A handle that has versions does not list the method that they stand for."""
    versions = server.registry.handles.get(model.handle)
    numbers = versions.numbers() if versions else [model.loaded.program.version]
    methods = list(model.loaded.methods)
    if numbers == [1]:
        return ["1", *methods] if _has_one_method(model) else methods
    return [*map(str, numbers), *(name for name in methods if name != default_method(methods))]


def _has_one_method(model: Model) -> bool:
    """False if no method was named, and the program has several but no `forward`."""
    return bool(model.named_method or default_method(model.loaded.methods))


def _specs(model: Model, key: str) -> list[Mapping[str, Any]]:
    """The method's "inputs" or "outputs", without those that are always None."""
    specs = model.loaded.meta(model.method())[key] if _has_one_method(model) else None
    return [spec for spec in specs or () if spec["tag"] != "None"]


def _tensor_metadata(spec: Mapping[str, Any]) -> Json:
    if spec["tag"] != "Tensor":
        return {"name": spec["name"], "datatype": _SCALAR_DATATYPES[spec["tag"]], "shape": []}
    datatype = OIP_NAMES.get(spec["dtype"] or spec.get("sample_dtype", ""), "INVALID")
    return {"name": spec["name"], "datatype": datatype, "shape": [-1] if spec["shape"] is None else spec["shape"]}


def _tensor_config(spec: Mapping[str, Any]) -> Json:
    tensor = _tensor_metadata(spec)
    data_type = "TYPE_" + tensor["datatype"].replace("BYTES", "STRING")
    return {"name": tensor["name"], "data_type": data_type, "dims": tensor["shape"]}


def _statistics(handle: str, version: str, statistics: Statistics) -> Json:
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
