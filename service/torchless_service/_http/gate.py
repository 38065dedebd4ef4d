"""The way in for every request: access, limits, the routes that call, errors and the log."""

import asyncio
import logging
import re
from time import perf_counter

from starlette.types import ASGIApp, Receive, Scope, Send

from torchless_service._errors import BusyError, drop_frames
from torchless_service._host.logs import log
from torchless_service._http import calls
from torchless_service._http.access import Access
from torchless_service._http.bodies import Bodies
from torchless_service._http.exchange import Exchange
from torchless_service._http.problems import problem
from torchless_service._server import Server

_CLONE = re.compile(r"\b([0-9a-f]{6})[0-9a-f]{26}\b")  # whoever has the whole handle can use the clone


class Gate:
    def __init__(self, server: Server, routes: ASGIApp) -> None:
        self.server, self.access = server, Access(server.settings)
        self._routes, self._bodies = routes, Bodies(server.settings.stall_timeout_s)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start, settings = perf_counter(), self.server.settings
        exchange = Exchange(scope, receive, send, settings, self._bodies)
        path, is_change = scope["path"].removeprefix(scope.get("root_path", "")), False
        try:
            self.access.admit(path, exchange.headers)
            if scope["method"] == "POST" and (target := calls.target_of(path)):
                await calls.call(self.server, exchange, target)
            else:
                scope["torchless"], is_change = (self, exchange), scope["method"] not in ("GET", "HEAD")
                await self._routes(scope, exchange.receive, exchange.send)
        except Exception as error:
            if exchange.status is None:  # or else the routes' own handler has answered
                response = problem(exchange, error)
                await response(scope, receive, exchange.send)
            drop_frames(error)
        except asyncio.CancelledError:
            if exchange.status is not None or not self.server.draining:
                raise
            await problem(exchange, BusyError("the server is shutting down"))(scope, receive, exchange.send)
        finally:
            exchange.close()
            scope.pop("torchless", None)
        if exchange.problem and path.startswith("/v2/health/"):
            return  # not being ready is an answer, not an error
        if exchange.problem:
            self.server.metrics.count_error(exchange.problem[0])
        if exchange.problem or is_change or settings.access_log or b"x-request-id" in exchange.headers:
            _log(exchange, perf_counter() - start)


def _log(exchange: Exchange, seconds: float) -> None:
    scope, status = exchange.scope, exchange.status or 0
    fields = {
        "request_id": exchange.id.decode(),
        "client": (scope.get("client") or [None])[0],
        "method": scope["method"],
        "path": _CLONE.sub(r"\1...", scope["path"])[:400],
        "status": status,
        "seconds": round(seconds, 6),
    }
    if exchange.problem:
        fields |= {"code": exchange.problem[0], "reason": _CLONE.sub(r"\1...", exchange.problem[1])[:1000]}
    log("Request", logging.WARNING if status >= 500 else logging.INFO, None, **fields)
