"""One request and its answer. The body is held to its limits as it streams in."""

import asyncio
import zlib
from collections.abc import Iterable
from urllib.parse import parse_qsl

from starlette.types import Message, Receive, Scope, Send

from torchless import InvalidArgumentError
from torchless_service._errors import BodyTooLargeError, DisconnectedError
from torchless_service._host.observer import request_id
from torchless_service._host.reports import Failure
from torchless_service._host.settings import MB, Settings
from torchless_service._inference.bodies import BodyTracker
from torchless_service._inference.queues import RequestContext, Share
from torchless_service._models.handles import version_number

_PIECE_BYTES = 2**20
_ENDING_BYTES = 16


class Exchange(RequestContext):
    status: int | None = None
    """Set once the answer has begun."""
    failure: Failure | None = None
    version_in_path: int | None = None
    ending = b""
    """The last bytes of an upload."""
    # What the client sent may be compressed, so it is tracked apart from the body that it inflates to.
    _size = 0
    _sent_size = 0
    _more = True
    _more_sent = True
    _is_upload = False
    _inflater: "zlib._Decompress | None" = None

    def __init__(self, scope: Scope, receive: Receive, send: Send, settings: Settings, bodies: BodyTracker) -> None:
        self.scope = scope
        self._receive = receive
        self._send = send
        self._settings = settings
        self._bodies = bodies
        self._share = bodies.unassigned
        self.headers: dict[bytes, bytes] = dict(scope["headers"])
        self.id = request_id(self.headers)
        self._limit = settings.max_body_mb * MB

    def header(self, name: bytes) -> str:
        return self.headers.get(name, b"").decode("latin-1")

    def query(self) -> list[tuple[str, str]]:
        return parse_qsl(self.scope["query_string"].decode(errors="replace"), keep_blank_values=True)

    def pinned_version(self) -> int | None:
        if not self.scope.get("query_string"):
            return self.version_in_path
        given = {value.strip() for key, value in self.query() if key == "version" and value}
        numbers = {version_number(text) for text in given}
        if None in numbers:
            raise InvalidArgumentError(f"?version= must be a whole number, and is {min(given)[:40]!r}")
        if len({*numbers, self.version_in_path} - {None}) > 1:
            raise InvalidArgumentError("the request asks for more than one version")
        return next(iter(numbers), self.version_in_path)

    def expect_upload(self) -> None:
        """The body will go to disk, and may be as large as a program."""
        self._is_upload = True
        self._limit = self._settings.max_upload_mb * MB

    async def body(self) -> bytes:
        first = await self._next_piece()
        if not self._more:
            return first
        chunks = [first]
        while self._more:
            chunks.append(await self._next_piece())
        return b"".join(chunks)

    async def receive(self) -> Message:
        """ASGI's `receive`, with the body decompressed. Raises if the body is too large, stalls or ends early."""
        if not self._more:
            return await self._receive()
        return {"type": "http.request", "body": await self._next_piece(), "more_body": self._more}

    async def wait_for_disconnect(self) -> None:
        while (await self._receive())["type"] != "http.disconnect":
            pass

    def count_under(self, share: Share) -> None:
        if share is self._share or self._is_upload:
            return
        before = self._share
        self._share = share
        self._bodies.move(before, share, self._size)

    async def send(self, message: Message) -> None:
        if message["type"] == "http.response.start":
            self.status = message["status"]
            message["headers"] = [*message.get("headers", ()), *self._own_headers()]
        await self._send(message)

    async def answer(self, status: int, body: bytes, headers: Iterable[tuple[bytes, bytes]]) -> None:
        self.status = status
        headers = [(b"content-length", b"%d" % len(body)), *self._own_headers(), *headers]
        await self._send({"type": "http.response.start", "status": status, "headers": headers})
        await self._send({"type": "http.response.body", "body": body})

    def close(self) -> None:
        if not self._is_upload:
            self._bodies.count(self._share, -self._size)

    def _own_headers(self) -> list[tuple[bytes, bytes]]:
        if self.version is None:
            return [(b"x-request-id", self.id)]
        return [(b"x-request-id", self.id), (b"torchless-version", b"%d" % self.version)]

    async def _next_piece(self) -> bytes:
        if not self._sent_size:
            self._check_headers()
        piece = await (self._inflated(self._inflater) if self._inflater else self._next_chunk())
        self._more = self._more_sent or bool(self._inflater and self._inflater.unconsumed_tail)
        self._size += len(piece)
        if self._is_upload:
            self.ending = (self.ending + piece[-_ENDING_BYTES:])[-_ENDING_BYTES:]
        else:
            self._bodies.count(self._share, len(piece))
        if self._size > self._limit or self._sent_size > self._limit:
            raise self._too_large()
        if not self._is_upload:
            self._bodies.require_room(self._share, self._size)
        return piece

    async def _next_chunk(self) -> bytes:
        message = await self._bodies.unless_stalled(self._receive(), "no more of the body came for")
        if message["type"] != "http.request":
            raise DisconnectedError("the client left before it had sent the body")
        chunk: bytes = message.get("body", b"")
        self._more_sent = message.get("more_body", False)
        self._sent_size += len(chunk)
        return chunk

    def _check_headers(self) -> None:
        if int(self.headers.get(b"content-length", 0)) > self._limit:
            raise self._too_large()
        encoding = self.headers.get(b"content-encoding")
        if not encoding:
            return
        if encoding.lower() in (b"gzip", b"x-gzip", b"deflate"):
            self._inflater = zlib.decompressobj(zlib.MAX_WBITS | 32)  # accepts gzip's header and zlib's
        elif encoding.lower() != b"identity":
            raise InvalidArgumentError("the Content-Encoding must be gzip or deflate", "NotSupported")

    async def _inflated(self, inflater: "zlib._Decompress") -> bytes:
        await asyncio.sleep(0)  # one chunk may inflate to many pieces, and other requests go between them
        chunk = inflater.unconsumed_tail or await self._next_chunk()
        try:
            piece = inflater.decompress(chunk, _PIECE_BYTES)
            if not (self._more_sent or inflater.unconsumed_tail):
                piece += inflater.flush()
                if not inflater.eof:
                    raise zlib.error("it ends early")
            if inflater.unused_data:
                raise zlib.error("bytes follow its end")
        except zlib.error as error:
            raise InvalidArgumentError(f"the body is not valid {self.header(b'content-encoding')}: {error}") from error
        return piece

    def _too_large(self) -> BodyTooLargeError:
        flag = "--max-upload-mb" if self._is_upload else "--max-body-mb"
        return BodyTooLargeError(f"the body is larger than the limit of {self._limit / MB:g} MB ({flag})")
