"""The gRPC transport. `grpcio` is imported only if `--grpc-port` is given, since it is in an extra."""

import importlib.util
import os
import socket
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager

import torchless
from torchless_service._host.settings import Settings
from torchless_service._server import Server

_PACKAGES = ("cryptography", "grpc", "grpc_health", "grpc_reflection")


def require_usable(settings: Settings) -> None:
    """Raises what a server would meet only once it had started, and would then show as a traceback."""
    if not all(map(importlib.util.find_spec, _PACKAGES)):
        raise torchless.InvalidStateError("--grpc-port needs the extra `grpc`: pip install '.[grpc]'", "NotSupported")
    family = socket.AF_INET6 if ":" in settings.host else socket.AF_INET
    socket.create_server((settings.host, settings.grpc_port), family=family).close()


@asynccontextmanager
async def serving(server: Server) -> AsyncIterator[None]:
    """Serves gRPC meanwhile, if the settings ask for it. At the end it waits for the calls in progress."""
    if server.settings.grpc_port is None:
        yield
        return
    # The only children are made to run a program at once, and gRPC's handlers for a fork would stall and log each.
    os.environ.setdefault("GRPC_ENABLE_FORK_SUPPORT", "0")
    os.environ.setdefault("GRPC_VERBOSITY", "NONE")  # its lines are not in the log's format

    from torchless_service._grpc.listener import listen

    listener = await listen(server)
    try:
        yield
    finally:
        server.draining = True
        await listener.stop(server.settings.drain_timeout_s)
