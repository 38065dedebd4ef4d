"""gRPC's own health service, which Kubernetes and Envoy probe. It says what `/v2/health/ready` does."""

import asyncio
from collections.abc import AsyncIterator
from typing import Any

import grpc
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse
from grpc_health.v1.health_pb2_grpc import HealthServicer

from torchless_service._server import Server
from torchless_service._wire.protocol import SERVICE

_WATCH_INTERVAL_S = 0.2


class Health(HealthServicer):  # type: ignore[misc]
    def __init__(self, server: Server) -> None:
        self._server = server

    async def Check(self, request: HealthCheckRequest, context: Any) -> HealthCheckResponse:
        status = self._status(request.service)
        if status == HealthCheckResponse.SERVICE_UNKNOWN:
            await context.abort(grpc.StatusCode.NOT_FOUND, f"the service is '' or {SERVICE.full_name}")
        return HealthCheckResponse(status=status)

    async def Watch(self, request: HealthCheckRequest, context: Any) -> AsyncIterator[HealthCheckResponse]:
        """It ends at a shutdown, which would otherwise wait for it."""
        sent = None
        while True:
            is_last = self._server.draining
            status = self._status(request.service)
            if status != sent:
                yield HealthCheckResponse(status=status)
                sent = status
            if is_last:
                return
            await asyncio.sleep(_WATCH_INTERVAL_S)

    def _status(self, service: str) -> Any:
        if service not in ("", SERVICE.full_name):
            return HealthCheckResponse.SERVICE_UNKNOWN
        return HealthCheckResponse.NOT_SERVING if self._server.why_unready() else HealthCheckResponse.SERVING
