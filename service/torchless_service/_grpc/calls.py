"""One gRPC request, with what every one passes: the key, the limits, errors and the log."""

import asyncio
from collections.abc import Awaitable, Callable
from time import perf_counter
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from torchless import InvalidArgumentError
from torchless_service._errors import DisconnectedError, drop_frames
from torchless_service._host.failures import failure_of
from torchless_service._host.observer import request_id
from torchless_service._host.reports import Failure, RequestReport
from torchless_service._inference.queues import RequestContext, Share
from torchless_service._server import Server
from torchless_service._wire.protocol import SERVICE

_MAX_DETAIL_BYTES = 2000  # clients refuse more than 8 KiB of trailers, in which a byte may take three
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    403: grpc.StatusCode.PERMISSION_DENIED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    409: grpc.StatusCode.FAILED_PRECONDITION,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    499: grpc.StatusCode.CANCELLED,
    503: grpc.StatusCode.UNAVAILABLE,
    504: grpc.StatusCode.DEADLINE_EXCEEDED,
}


class Rpc(RequestContext):
    """In a stream, each message is a request of its own."""

    failure: Failure | None = None
    is_change = False
    nbytes = 0
    """The size of its message."""
    _status = 200

    def __init__(self, server: Server, name: str, context: Any) -> None:
        self.server = server
        self.headers = {key.encode(): value.encode() for key, value in context.invocation_metadata() if _is_text(key)}
        self._name = name
        self._context = context
        self._id = request_id(self.headers).decode()
        self._share = server.bodies.unassigned
        self._start = perf_counter()

    async def read(self, kind: Any) -> Any:
        """The request's only message."""
        data = await self.server.bodies.unless_stalled(self._context.read(), "the message did not come within")
        if data is grpc.aio.EOF:
            raise InvalidArgumentError("no message came, or it was past the limit (--max-body-mb)")
        return self.parse(kind, data)

    def parse(self, kind: Any, data: bytes) -> Any:
        self.nbytes = len(data)
        self.server.bodies.count(self._share, self.nbytes)
        try:
            return kind.FromString(data)
        except DecodeError as error:
            raise InvalidArgumentError(f"the message is not a valid {kind.DESCRIPTOR.name}") from error

    def count_under(self, share: Share) -> None:
        if share is not self._share:
            before = self._share
            self._share = share
            self.server.bodies.move(before, share, self.nbytes)

    async def wait_for_disconnect(self) -> None:
        """gRPC cancels the request's task instead, when its client leaves or its client's deadline passes."""
        await asyncio.Event().wait()

    async def attempt(self, work: Callable[[], Awaitable[bytes]]) -> bytes | None:
        """Returns the answer, or None with `failure` set."""
        try:
            return await work()
        except Exception as error:
            self._status, self.failure = failure_of(error, self._id)
            drop_frames(error)
            return None
        except asyncio.CancelledError:
            self._status, self.failure = failure_of(DisconnectedError("the client left, or gave up"), self._id)
            raise
        finally:
            self.server.bodies.count(self._share, -self.nbytes)
            self._observe()

    def set_ending(self) -> None:
        """Gives a call that has failed its status and its trailers."""
        if self.failure:
            self._context.set_code(_CODES.get(self._status, grpc.StatusCode.INTERNAL))
            self._context.set_details(self.details())
            self._context.set_trailing_metadata([("x-request-id", self._id), ("torchless-code", self.failure.code)])

    def details(self) -> str:
        message = self.failure.message if self.failure else ""
        return message.encode(errors="replace")[:_MAX_DETAIL_BYTES].decode(errors="ignore")

    def _observe(self) -> None:
        headers = self.headers
        observer = self.server.observer
        if self.failure or self.is_change or observer.cares_about(headers, self.reports):
            client = self._context.peer().partition(":")[2].rpartition(":")[0]
            path = f"/{SERVICE.full_name}/{self._name}"
            outcome = self._status, self._start, self.failure, self.reports
            observer.observe(RequestReport(self._id, client, "gRPC", path, headers, *outcome), self.is_change)


def _is_text(key: str) -> bool:
    return not key.endswith("-bin")
