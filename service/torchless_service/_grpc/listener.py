"""The gRPC server: its port, TLS, limits and services."""

from pathlib import Path

import grpc
from cryptography.hazmat.primitives import serialization
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection, reflection_pb2

from torchless_service._grpc.health import Health
from torchless_service._grpc.service import handler_for
from torchless_service._host.logs import log
from torchless_service._host.settings import MB, Settings
from torchless_service._server import Server
from torchless_service._wire.protocol import POOL, SERVICE

_LARGEST_OPTION = 2**31 - 1
_IDLE_PING_MS = 60_000


async def listen(server: Server) -> grpc.aio.Server:
    settings = server.settings
    listener = grpc.aio.server(handlers=[handler_for(server)], options=list(_options(settings).items()))
    health_pb2_grpc.add_HealthServicer_to_server(Health(server), listener)
    described = [health_pb2.DESCRIPTOR, reflection_pb2.DESCRIPTOR]
    for file in described:
        POOL.AddSerializedFile(file.serialized_pb)
    names = [service.full_name for file in described for service in file.services_by_name.values()]
    reflection.enable_server_reflection([SERVICE.full_name, *names], listener, POOL)

    host = f"[{settings.host}]" if ":" in settings.host else settings.host
    address = f"{host}:{settings.grpc_port}"
    if settings.ssl_certfile:
        listener.add_secure_port(address, _credentials(settings, settings.ssl_certfile))
    else:
        listener.add_insecure_port(address)
    await listener.start()
    log("Serving gRPC", address=address)
    return listener


def _options(settings: Settings) -> dict[str, int]:
    return {
        "grpc.so_reuseport": int(settings.workers > 1),
        "grpc.max_receive_message_length": min(int(settings.max_body_mb * MB), _LARGEST_OPTION),
        "grpc.max_send_message_length": -1,
        "grpc.max_metadata_size": 2**16,
        # A client that stops reading its socket does not answer a ping, and is cut off.
        "grpc.keepalive_time_ms": _IDLE_PING_MS,
        "grpc.keepalive_timeout_ms": min(int(settings.stall_timeout_s * 1000), _LARGEST_OPTION),
        # Clients and meshes ping on schedules of their own, and by default a frequent ping closes the connection.
        "grpc.keepalive_permit_without_calls": 1,
        "grpc.http2.max_ping_strikes": 0,
    }


def _credentials(settings: Settings, certificate: Path) -> grpc.ServerCredentials:
    key = (settings.ssl_keyfile or certificate).read_bytes()
    if settings.ssl_keyfile_password and b"ENCRYPTED" in key:
        unlocked = serialization.load_pem_private_key(key, settings.ssl_keyfile_password.encode())
        plain = serialization.PrivateFormat.PKCS8, serialization.NoEncryption()
        key = unlocked.private_bytes(serialization.Encoding.PEM, *plain)
    authorities = settings.ssl_ca_certs.read_bytes() if settings.ssl_ca_certs else None
    return grpc.ssl_server_credentials([(key, certificate.read_bytes())], authorities, authorities is not None)
