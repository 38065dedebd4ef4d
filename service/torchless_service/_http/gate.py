"""The way in for every request: access, limits, the routes that call, errors and the log."""

import asyncio
from time import perf_counter

from starlette.types import ASGIApp, Receive, Scope, Send

from torchless_service._errors import BusyError, drop_frames
from torchless_service._host.access import PROBES
from torchless_service._host.reports import RequestReport
from torchless_service._http.calls import answer_call, target_of
from torchless_service._http.errors import error_response
from torchless_service._http.exchange import Exchange
from torchless_service._http.tasks.dispatch import task_route_of
from torchless_service._server import Server


class Gate:
    def __init__(self, server: Server, routes: ASGIApp) -> None:
        self.server = server
        self._routes = routes

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        start = perf_counter()
        server = self.server
        exchange = Exchange(scope, receive, send, server.settings, server.bodies)
        path = scope["path"].removeprefix(scope.get("root_path", ""))
        is_change = False
        try:
            server.access.admit(path, exchange.headers)
            target = target_of(path) if scope["method"] == "POST" else None
            if target:
                await answer_call(server, exchange, target)
            elif _may_call_task(scope["method"], path) and (task_route := task_route_of(path)):
                await task_route(server, exchange)
            else:
                is_change = scope["method"] not in ("GET", "HEAD")
                scope["torchless"] = server, exchange
                await self._routes(scope, exchange.receive, exchange.send)
        except Exception as error:
            if exchange.status is None:  # or else the routes' own handler has answered
                response = error_response(exchange, error)
                await response(scope, receive, exchange.send)
            drop_frames(error)
        except asyncio.CancelledError:
            if exchange.status is not None or not server.draining:
                raise
            response = error_response(exchange, BusyError("the server is shutting down"))
            await response(scope, receive, exchange.send)
        finally:
            exchange.close()
            scope.pop("torchless", None)
        if exchange.failure and path in PROBES:
            return  # not being ready is an answer, not an error
        if exchange.failure or is_change or server.observer.cares_about(exchange.headers, exchange.reports):
            server.observer.observe(_report(exchange, start), is_change)


def _may_call_task(method: str, path: str) -> bool:
    """TorchServe's users send files with `curl -T`, which makes a PUT."""
    return method == "POST" or (method == "PUT" and path.startswith("/predictions/"))


def _report(exchange: Exchange, start: float) -> RequestReport:
    scope = exchange.scope
    client = (scope.get("client") or [None])[0]
    request = exchange.id.decode(), client, scope["method"], scope["path"], exchange.headers
    return RequestReport(*request, exchange.status or 0, start, exchange.failure, exchange.reports)
