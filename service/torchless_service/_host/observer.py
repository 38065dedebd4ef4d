"""Decides what the log, the traces and the count of errors say of each request."""

import itertools
import logging
import re
import secrets
from collections.abc import Mapping, Sequence
from time import perf_counter

from torchless_service._host.logs import log
from torchless_service._host.metrics import Metrics
from torchless_service._host.reports import STAGES, CallReport, RequestReport
from torchless_service._host.settings import Settings
from torchless_service._host.traces import tracer_from_environment

_ID_PREFIX = secrets.token_hex(6).encode()
_ids = itertools.count(1)
_VALID_ID = re.compile(rb"[\w.:/+=@-]{1,128}")
_CLONE_HANDLE = re.compile(r"\b([0-9a-f]{6})[0-9a-f]{26}\b")
_TRACEPARENT = re.compile(r"[0-9a-f]{2}-([0-9a-f]{32})-[0-9a-f]{16}-[0-9a-f]{2}")


def request_id(headers: Mapping[bytes, bytes]) -> bytes:
    """The one that the request brings, if that is fit for a header and a log, or else a new one."""
    given = headers.get(b"x-request-id")
    return given if given and _VALID_ID.fullmatch(given) else b"%b-%x" % (_ID_PREFIX, next(_ids))


class Observer:
    def __init__(self, settings: Settings, metrics: Metrics) -> None:
        self._metrics = metrics
        self._logs_all = settings.access_log
        self._slow_call_s = settings.slow_call_s
        self._tracer = tracer_from_environment()

    def cares_about(self, headers: Mapping[bytes, bytes], calls: Sequence[CallReport]) -> bool:
        """Whether there is anything to say of a request that succeeded and changed nothing. Mostly there is not."""
        if self._logs_all or b"x-request-id" in headers:
            return True
        return bool(calls) and (self._tracer is not None or self._slow_call(calls) is not None)

    def observe(self, request: RequestReport, is_change: bool) -> None:
        seconds = perf_counter() - request.start
        request = request._replace(path=_without_clone_handles(request.path)[:400])
        if request.failure:
            self._metrics.count_error(request.failure.code)
            message = _without_clone_handles(request.failure.message)[:1000]
            request = request._replace(failure=request.failure._replace(message=message))
        sampled_id = self._tracer.record(request) if self._tracer else None
        slow_call = self._slow_call(request.calls)
        given = _TRACEPARENT.match(request.header("traceparent"))
        brings_an_id = b"x-request-id" in request.headers or (given and sampled_id)
        if self._logs_all or is_change or request.failure or slow_call or brings_an_id:
            _log(request, seconds, slow_call, sampled_id or (given[1] if given else None))

    def close(self) -> None:
        """Sends the spans that are waiting."""
        if self._tracer:
            self._tracer.close()

    def _slow_call(self, calls: Sequence[CallReport]) -> CallReport | None:
        """The last call is the outermost: a handler ends after the calls that it makes."""
        return calls[-1] if calls and calls[-1].is_slower_than(self._slow_call_s) else None


def _without_clone_handles(text: str) -> str:
    """Shortens each clone's handle, since whoever has the whole of one can use the clone."""
    return _CLONE_HANDLE.sub(r"\1...", text)


def _log(request: RequestReport, seconds: float, slow_call: CallReport | None, trace_id: str | None) -> None:
    fields: dict[str, object] = {
        "request_id": request.id,
        "client": request.client,
        "method": request.method,
        "path": request.path,
        "status": request.status,
        "seconds": round(seconds, 6),
    }
    if trace_id:
        fields["trace_id"] = trace_id
    if request.calls:
        call = request.calls[-1]
        fields["module"] = call.series.module
        fields["version"] = call.series.version
        fields["stages"] = {stage: round(spent, 6) for stage, spent in zip(STAGES, call.seconds, strict=True)}
    if request.failure:
        fields["code"] = request.failure.code
        fields["reason"] = request.failure.message
    level = logging.WARNING if slow_call or request.status >= 500 else logging.INFO
    log("Slow call" if slow_call and not request.failure else "Request", level, None, **fields)
