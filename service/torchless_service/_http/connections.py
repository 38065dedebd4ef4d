"""What one connection may make the server hold: its requests' headers, and the answers that it has not read."""

import asyncio
import functools
import json
import logging
from typing import Any

from uvicorn.protocols.http.httptools_impl import STATUS_LINE, RequestResponseCycle

from torchless_service._host.budget_size import budget_bytes
from torchless_service._host.logs import log
from torchless_service._host.settings import MB, Settings
from torchless_service._http.protocol import NeverUpgrading
from torchless_service._http.unread import UnreadAnswers

_MAX_HEADER_BYTES = 2**16
_MAX_HEADERS = 128
_MAX_PIPELINED = 128
_UNREAD_BODIES = 4
_PIECE_BYTES = 2**20
_LINGER_S = 1.0


def bounded_protocol(settings: Settings) -> Any:
    """The value of uvicorn's `http` option."""
    max_paused_bytes = int(_UNREAD_BODIES * settings.max_body_mb * MB)
    unread = UnreadAnswers(settings.stall_timeout_s, max_paused_bytes, max_bytes=budget_bytes(settings) // 8)
    return functools.partial(_Connection, settings.stall_timeout_s, unread)


class _BoundedRequests(NeverUpgrading):
    """Refuses headers that are too large or too slow. A body has its limits in `Exchange`."""

    _unparsed_bytes = 0
    """What has come since the parser last finished some headers or gave a piece of a body. It may hold all of it."""
    _is_in_headers = False
    _is_refused = False
    _deadline: asyncio.TimerHandle | None = None

    def __init__(self, stall_timeout_s: float, **arguments: Any) -> None:
        super().__init__(**arguments)
        self._stall_timeout_s = stall_timeout_s

    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(transport)
        self._wait_for_a_request()

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        self._unset_keepalive_if_required()
        self._cancel_deadline()

    def data_received(self, data: bytes) -> None:
        if self._is_refused:
            return
        self._unparsed_bytes += len(data)
        super().data_received(data)
        if self._unparsed_bytes > _MAX_HEADER_BYTES:
            self._refuse_large_headers()
        elif not self._is_refused and (self.cycle is None or self.cycle.response_complete):
            self._wait_for_a_request()

    def on_message_begin(self) -> None:
        self._is_in_headers = True
        super().on_message_begin()

    def on_headers_complete(self) -> None:
        size = len(self.url) + sum([len(name) + len(value) for name, value in self.headers])
        if size > _MAX_HEADER_BYTES or len(self.headers) > _MAX_HEADERS:
            self._refuse_large_headers()
        elif len(self.pipeline) >= _MAX_PIPELINED:
            self._refuse(429, "OutOfResources", f"more than {_MAX_PIPELINED} requests are pipelined")
        if not self._is_refused:
            self._is_in_headers = False
            self._unparsed_bytes = 0
            self._cancel_deadline()
            super().on_headers_complete()

    def on_body(self, body: bytes) -> None:
        if not self._is_refused:
            self._unparsed_bytes = 0
            super().on_body(body)

    def on_message_complete(self) -> None:
        if not self._is_refused:
            self._unparsed_bytes = 0
            super().on_message_complete()

    def _wait_for_a_request(self) -> None:
        """Once a request has begun, more of its headers do not put the deadline off."""
        if not (self._is_in_headers or self._unparsed_bytes):
            self._cancel_deadline()
            self._unset_keepalive_if_required()
            self.timeout_keep_alive_task = self.loop.call_later(
                self.timeout_keep_alive, self.timeout_keep_alive_handler
            )
        elif self._deadline is None:
            message = f"the headers did not come within {self._stall_timeout_s:g} s (--stall-timeout)"
            self._deadline = self.loop.call_later(self._stall_timeout_s, self._refuse, 408, "Timeout", message)

    def _cancel_deadline(self) -> None:
        if self._deadline:
            self._deadline.cancel()
            self._deadline = None

    def _refuse_large_headers(self) -> None:
        limit = f"{_MAX_HEADERS} headers, of {_MAX_HEADER_BYTES // 1024} KiB together with the URL"
        self._refuse(431, "RequestTooLarge", f"a request may have at most {limit}")

    def _refuse(self, status: int, code: str, message: str) -> None:
        if self._is_refused or self.transport.is_closing():
            return
        self._is_refused = True
        self._cancel_deadline()
        log("Request", logging.INFO, client=(self.client or [None])[0], status=status, code=code, reason=message)
        if self.cycle and not self.cycle.response_complete:  # this answer would be taken for that request's
            self.transport.abort()
            return
        body = json.dumps({"error": message, "code": code}).encode()
        headers = b"content-type: application/json\r\ncontent-length: %d\r\nconnection: close\r\n" % len(body)
        self.transport.write(STATUS_LINE[status] + headers + b"\r\n" + body)
        # Closing while the client is still sending would reset the connection before it had read the answer.
        self._deadline = self.loop.call_later(_LINGER_S, self.transport.abort)


class _Connection(_BoundedRequests):
    """Gives the transport an answer only as fast as the client takes it, since the transport's buffer has no limit."""

    _answering: RequestResponseCycle | None = None

    def __init__(self, stall_timeout_s: float, unread: UnreadAnswers, **arguments: Any) -> None:
        super().__init__(stall_timeout_s, **arguments)
        self._unread = unread

    def connection_lost(self, exc: Exception | None) -> None:
        super().connection_lost(exc)
        if self._answering and not self._answering.response_complete:  # uvicorn tells only the last that is pipelined
            self._answering.disconnected = True
            self._answering.message_event.set()
        self._answering = None

    def on_response_complete(self) -> None:
        super().on_response_complete()
        if self.transport.is_closing():
            self._limit_closing()

    def timeout_keep_alive_handler(self) -> None:
        super().timeout_keep_alive_handler()
        self._limit_closing()

    def _limit_closing(self) -> None:
        """A transport closes only when its buffer is empty. `_send` watches a large buffer, and this a small one."""
        if not self.flow.write_paused and self.transport.get_write_buffer_size():
            self._deadline = self.loop.call_later(self._stall_timeout_s, self.transport.abort)

    def _start_asgi_task(self, cycle: RequestResponseCycle, app: Any) -> None:
        self._answering = cycle
        send = functools.partial(self._send, cycle)
        super()._start_asgi_task(cycle, lambda scope, receive, _: app(scope, receive, send))

    async def _send(self, cycle: RequestResponseCycle, message: Any) -> None:
        body = message.get("body", b"")
        size = len(body)
        if size > _PIECE_BYTES:
            view = memoryview(body)
            while len(view) > _PIECE_BYTES and not cycle.disconnected:
                await cycle.send(message | {"body": view[:_PIECE_BYTES], "more_body": True})
                await self._drain(size)
                await asyncio.sleep(0)  # a client that keeps up would otherwise have the event loop to itself
                cycle.disconnected |= self.transport.is_closing()  # which uvicorn learns only a turn later
                view = view[_PIECE_BYTES:]
            message = message | {"body": bytes(view[:_PIECE_BYTES])}  # a view would keep the whole answer alive
        await cycle.send(message)
        if self.flow.write_paused:
            await self._drain(size)
            if self.transport.is_closing() and self._answering:
                self._limit_closing()

    async def _drain(self, answer_bytes: int) -> None:
        with self._unread.waiting(self.transport, answer_bytes):
            await self.flow.drain()
