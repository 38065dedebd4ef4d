"""The methods of `GRPCInferenceService`. Each decodes its message, calls what HTTP calls, and encodes the answer."""

import asyncio
import functools
from collections.abc import Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from google.protobuf import json_format

import torchless
from torchless_service._errors import BusyError
from torchless_service._grpc.calls import Rpc
from torchless_service._grpc.inferring import answer_stream, infer
from torchless_service._oip import metadata, repository
from torchless_service._oip.addresses import Model, find_model
from torchless_service._server import Server
from torchless_service._wire.oip_messages import plain_parameters
from torchless_service._wire.protocol import SERVICE, message_type
from torchless_service._wire.values import Json

_Method: TypeAlias = Callable[[Rpc, Any], Awaitable[Json | bytes]]
"""It returns its answer in the form of the protocol's JSON, or already encoded."""

_PROBES = ("ServerLive", "ServerReady")
_CHANGES = ("RepositoryModelLoad", "RepositoryModelUnload")


def handler_for(server: Server) -> grpc.GenericRpcHandler:
    """Every request is taken as a stream, which is the same on the wire. Its key is thus checked before it is read."""
    handlers: dict[str, Any] = {
        name: grpc.stream_unary_rpc_method_handler(_unary(server, name, method)) for name, method in _METHODS.items()
    }
    handlers["ModelStreamInfer"] = grpc.stream_stream_rpc_method_handler(functools.partial(answer_stream, server))
    return grpc.method_handlers_generic_handler(SERVICE.full_name, handlers)


def _unary(server: Server, name: str, method: _Method) -> Any:
    described = SERVICE.methods_by_name[name]
    request_type = message_type(described.input_type.name)
    response_type = message_type(described.output_type.name)

    async def answer(rpc: Rpc) -> bytes:
        if name not in _PROBES:
            server.access.require_key(rpc.headers)
        if name in _CHANGES:
            rpc.is_change = True
            server.access.require_admin(rpc.headers)
        result = await method(rpc, await rpc.read(request_type))
        if isinstance(result, bytes):
            return result
        return bytes(json_format.ParseDict(result, response_type(), ignore_unknown_fields=True).SerializeToString())

    async def handle(_: object, context: Any) -> bytes:
        rpc = Rpc(server, name, context)
        encoded = await rpc.attempt(lambda: answer(rpc))
        rpc.set_ending()
        return encoded or b""

    return handle


async def _server_live(rpc: Rpc, request: Any) -> Json:
    return {"live": True}


async def _server_ready(rpc: Rpc, request: Any) -> Json:
    return {"ready": not rpc.server.why_unready()}


async def _server_metadata(rpc: Rpc, request: Any) -> Json:
    return metadata.of_server(rpc.server)


async def _model_ready(rpc: Rpc, request: Any) -> Json:
    try:
        await _model(rpc, request)
    except (torchless.NotFoundError, BusyError):
        return {"ready": False}
    return {"ready": True}


async def _model_metadata(rpc: Rpc, request: Any) -> Json:
    return metadata.of_model(rpc.server, await _model(rpc, request))


async def _model_config(rpc: Rpc, request: Any) -> Json:
    return {"config": metadata.config(await _model(rpc, request))}


async def _model_statistics(rpc: Rpc, request: Any) -> Json:
    if not request.name:
        return await metadata.all_statistics(rpc.server)
    return metadata.statistics(rpc.server, await _model(rpc, request), is_one_version=bool(request.version))


async def _index(rpc: Rpc, request: Any) -> Json:
    rows = await repository.index(rpc.server, request.ready)
    return {"models": [{key: text.encode(errors="replace").decode() for key, text in row.items()} for row in rows]}


async def _load(rpc: Rpc, request: Any) -> Json:
    server = rpc.server

    async def load() -> None:
        await server.registry.refresh(timeout_s=1)
        with server.changes.reserve(request.model_name):
            await repository.load(server, request.model_name, plain_parameters(request))

    await asyncio.shield(load())  # as over HTTP, a change that has begun is finished even if its client leaves
    return {}


async def _unload(rpc: Rpc, request: Any) -> Json:
    await asyncio.shield(repository.unload(rpc.server, request.model_name))
    return {}


async def _no_regions(rpc: Rpc, request: Any) -> Json:
    return {}


async def _register_region(rpc: Rpc, request: Any) -> Json:
    raise repository.no_shared_memory()


async def _model(rpc: Rpc, request: Any) -> Model:
    model = await find_model(rpc.server.registry, request.name, request.version)
    model.require_named_method()
    return model


_METHODS: dict[str, _Method] = {
    "ServerLive": _server_live,
    "ServerReady": _server_ready,
    "ServerMetadata": _server_metadata,
    "ModelReady": _model_ready,
    "ModelMetadata": _model_metadata,
    "ModelConfig": _model_config,
    "ModelStatistics": _model_statistics,
    "ModelInfer": infer,
    "RepositoryIndex": _index,
    "RepositoryModelLoad": _load,
    "RepositoryModelUnload": _unload,
    "SystemSharedMemoryStatus": _no_regions,
    "SystemSharedMemoryRegister": _register_region,
    "SystemSharedMemoryUnregister": _no_regions,
    "CudaSharedMemoryStatus": _no_regions,
    "CudaSharedMemoryRegister": _register_region,
    "CudaSharedMemoryUnregister": _no_regions,
}
