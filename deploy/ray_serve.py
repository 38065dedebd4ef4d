"""torchless as a Ray Serve application: each replica runs the app that `torchless serve` would."""

from collections.abc import Mapping, Sequence

import ray
from fastapi import FastAPI
from ray import serve

from torchless_service import create_app


# Ray's default of 5 requests at a time would leave the server's own queue and batching with nothing to do.
@serve.deployment(name="torchless", max_ongoing_requests=64)
@serve.ingress()
class Replica:
    def __init__(self, arguments: Sequence[str]) -> None:
        self.arguments = arguments

    def __serve_build_asgi_app__(self) -> FastAPI:
        cpus = ray.get_runtime_context().get_assigned_resources().get("CPU", 1)
        # Nothing is bound here. Ray's proxy may listen anywhere, so the rules for a server off loopback must hold.
        return create_app(["--host=0.0.0.0", f"--threads={max(1, int(cpus))}", *self.arguments])


def build(args: Mapping[str, Sequence[str]]) -> serve.Application:
    """`args["arguments"]` are those of `torchless serve`."""
    return Replica.bind(args["arguments"])
