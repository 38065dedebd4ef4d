"""What several routes take."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Annotated, TypeVar

from fastapi import Depends, Path, Request, Response

from torchless import Stop
from torchless_service._http.exchange import Exchange
from torchless_service._http.gate import Gate
from torchless_service._inference.scheduler import Job, Lane
from torchless_service._models.registry import Registry
from torchless_service._server import Server
from torchless_service._wire.responses import JSON, dump_json

_Result = TypeVar("_Result")


@dataclass(frozen=True)
class RequestContext:
    request: Request
    exchange: Exchange
    gate: Gate

    @property
    def server(self) -> Server:
        return self.gate.server

    @property
    def registry(self) -> Registry:
        return self.gate.server.registry

    def require_admin(self) -> None:
        self.gate.access.require_admin(self.exchange.headers)

    async def run(self, work: Callable[[Stop], _Result], lane: Lane | None = None, decisive: bool = False) -> _Result:
        """On a thread, under the queue's limit and the deadline."""
        job = Job(work, decisive)
        return await self.server.scheduler.run(lane or self.server.slow_lane, job, self.exchange.departure)


async def _context(request: Request) -> RequestContext:
    gate, exchange = request.scope["torchless"]
    return RequestContext(request, exchange, gate)


Context = Annotated[RequestContext, Depends(_context)]
Handle = Annotated[str, Path(openapi_examples={"demo": {"value": "digits"}})]
MethodName = Annotated[str, Path(openapi_examples={"demo": {"value": "forward"}})]


def json_response(content: object, status: int = 200) -> Response:
    """For content with tensors in it, which must not pass through pydantic."""
    return Response(dump_json(content), status, media_type=JSON)


def dispatched_earlier() -> Response:
    """The body of a route that is here for its OpenAPI."""
    raise AssertionError("the gate dispatches calls")
