"""The way in for every request: access, limits, the routes that call, errors and the log."""

import asyncio
import logging
import re
from time import perf_counter

from starlette.types import ASGIApp, Receive, Scope, Send

from torchless_service._errors import BusyError, drop_frames
from torchless_service._host.logs import log
from torchless_service._host.settings import MB
from torchless_service._http.access import PROBES, Access
from torchless_service._http.bodies import BodyTracker
from torchless_service._http.calls import answer_call, target_of
from torchless_service._http.errors import error_response
from torchless_service._http.exchange import Exchange
from torchless_service._http.tasks.dispatch import task_route_of
from torchless_service._server import Server

_CLONE_HANDLE = re.compile(r"\b([0-9a-f]{6})[0-9a-f]{26}\b")


class Gate:
    def __init__(self, server: Server, routes: ASGIApp) -> None:
        self.server = server
        self.access = Access(server.settings)
        self._routes = routes
        settings = server.settings
        self._bodies = BodyTracker(settings.stall_timeout_s, settings.max_body_mb * MB, server.loader.budget.nbytes)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = perf_counter()
        settings = self.server.settings
        exchange = Exchange(scope, receive, send, settings, self._bodies)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_change = False
        try:
            self.access.admit(path, exchange.headers)
            target = target_of(path) if scope["method"] == "POST" else None
            if target:
                await answer_call(self.server.inference, exchange, target)
            elif _may_call_task(scope["method"], path) and (task_route := task_route_of(path)):
                await task_route(self.server, exchange)
            else:
                is_change = scope["method"] not in ("GET", "HEAD")
                scope["torchless"] = self, exchange
                await self._routes(scope, exchange.receive, exchange.send)
        except Exception as error:
            if exchange.status is None:  # or else the routes' own handler has answered
                response = error_response(exchange, error)
                await response(scope, receive, exchange.send)
            drop_frames(error)
        except asyncio.CancelledError:
            if exchange.status is not None or not self.server.draining:
                raise
            response = error_response(exchange, BusyError("the server is shutting down"))
            await response(scope, receive, exchange.send)
        finally:
            exchange.close()
            scope.pop("torchless", None)
        if exchange.failure:
            if path in PROBES:
                return  # not being ready is an answer, not an error
            self.server.metrics.count_error(exchange.failure.code)
        if exchange.failure or is_change or settings.access_log or b"x-request-id" in exchange.headers:
            _log(exchange, perf_counter() - start)


def _may_call_task(method: str, path: str) -> bool:
    """TorchServe's users send files with `curl -T`, which makes a PUT."""
    return method == "POST" or (method == "PUT" and path.startswith("/predictions/"))


def _without_clone_handles(text: str) -> str:
    """Shortens each clone's handle, since whoever has the whole of one can use the clone."""
    return _CLONE_HANDLE.sub(r"\1...", text)


def _log(exchange: Exchange, seconds: float) -> None:
    scope = exchange.scope
    status = exchange.status or 0
    fields = {
        "request_id": exchange.id.decode(),
        "client": (scope.get("client") or [None])[0],
        "method": scope["method"],
        "path": _without_clone_handles(scope["path"])[:400],
        "status": status,
        "seconds": round(seconds, 6),
    }
    if exchange.failure:
        fields["code"] = exchange.failure.code
        fields["reason"] = _without_clone_handles(exchange.failure.message)[:1000]
    log("Request", logging.WARNING if status >= 500 else logging.INFO, None, **fields)
