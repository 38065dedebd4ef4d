"""The parameters and response helpers that several routes share."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Path, Request, Response

from torchless import MethodMeta, Stop
from torchless_service._http.calls import HEADER_LENGTH_KEY
from torchless_service._http.exchange import Exchange
from torchless_service._inference.queues import Job
from torchless_service._models.handles import Versions
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.registry import Registry
from torchless_service._server import Server
from torchless_service._wire.requests import DecodedRequest, decode_request
from torchless_service._wire.responses import JSON, dump_json

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class RouteContext:
    """Gives a route its request and the server. `exchange` is the gate's record of the same request."""

    request: Request
    exchange: Exchange
    server: Server

    @property
    def registry(self) -> Registry:
        return self.server.registry

    def require_admin(self) -> None:
        self.server.access.require_admin(self.exchange.headers)

    async def find(self, handle: str) -> LoadedModule:
        """The version that `?version=` pins, or else the one that stands for the handle."""
        return await self.server.inference.choose(handle, self.exchange, Versions.main)

    def decode_call(self, body: bytes, meta: MethodMeta) -> DecodedRequest:
        """For a route that takes the body of a call. It may take long, so it belongs in the route's work."""
        header_length = self.exchange.header(HEADER_LENGTH_KEY) or None
        return decode_request(body, meta, self.exchange.header(b"content-type"), header_length)

    async def run(self, work: Callable[[Stop], _Result], mutates_state: bool = False) -> _Result:
        """Does the work on a thread, under the same limit on waiting and the same deadline as a call."""
        return await self.server.scheduler.run(self.server.utility_queue, Job(work, mutates_state), self.exchange)

    async def run_for(
        self, loaded: LoadedModule, work: Callable[[Stop], _Result], mutates_state: bool = False
    ) -> _Result:
        """Does the work on one of the threads of the module's program."""
        queue = self.server.inference.served(loaded).utility_queue
        return await self.server.scheduler.run(queue, Job(work, mutates_state), self.exchange)

    async def run_with_state(
        self, loaded: LoadedModule, work: Callable[[Stop], _Result], mutates_state: bool = False
    ) -> _Result:
        """Does the work on a thread, in the same queue as the calls that use the module's state."""
        if loaded.stateful:
            loaded.claim_state()
        queue = self.server.inference.served(loaded).state_queue
        return await self.server.scheduler.run(queue, Job(work, mutates_state), self.exchange)


async def _context(request: Request) -> RouteContext:
    server, exchange = request.scope["torchless"]  # the gate sets this before it hands the request on
    return RouteContext(request, exchange, server)


Context = Annotated[RouteContext, Depends(_context)]
Handle = Annotated[str, Path(openapi_examples={"demo": {"value": "digits"}})]
OwnHandle = Annotated[str, Path(openapi_examples={"demo": {"value": "my-digits"}})]
MethodName = Annotated[str, Path(openapi_examples={"demo": {"value": "forward"}})]


def json_response(content: object, status: int = 200) -> Response:
    """Encodes content that has tensors in it, which must not pass through pydantic."""
    return Response(dump_json(content), status, media_type=JSON)


def answered_by_the_gate() -> Response:
    """The body of a route that is declared only so that OpenAPI describes it."""
    raise AssertionError("the gate answers calls")
