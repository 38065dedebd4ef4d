"""OpenTelemetry's traces. Spans are made from a request's report once it has ended, so a call has no part in them."""

import importlib.metadata
import logging
import os
import re
import threading
import time
from typing import TYPE_CHECKING

from torchless_service._host.logs import log
from torchless_service._host.reports import DECODE, ENCODE, QUEUE, RUN, STAGES, CallReport, RequestReport

if TYPE_CHECKING:
    from opentelemetry.context import Context
    from opentelemetry.sdk.trace.export import SpanExporter

_FLUSH_S = 3.0
_PLACEHOLDERS = {
    "modules": "handle",
    "models": "handle",
    "predictions": "handle",
    "versions": "version",
    "methods": "method",
}
_NAMED_SEGMENT = re.compile(rf"/({'|'.join(_PLACEHOLDERS)})/[^/]+")


def tracer_from_environment() -> "Tracer | None":
    """There is none unless an endpoint is set. A cluster may set one for every pod, so a fault only warns."""
    exporter = _variable("OTEL_TRACES_EXPORTER")
    is_wanted = exporter == "otlp" or (not exporter and _otlp_variable("ENDPOINT"))
    if not is_wanted or _variable("OTEL_SDK_DISABLED") == "true":
        return None
    try:
        return Tracer(_exporter(_otlp_variable("PROTOCOL") or "http/protobuf"))
    except ImportError:
        log("Traces are off, since they need the extra `otel`: pip install '.[otel]'", logging.WARNING)
    except ValueError as error:
        log("Traces are off", logging.WARNING, reason=error)
    return None


class Tracer:
    """It has a provider of its own, and leaves the global one to whoever embeds the server."""

    def __init__(self, exporter: "SpanExporter") -> None:
        from opentelemetry import trace
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
        from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

        version = importlib.metadata.version("torchless")
        resource = Resource.create({"service.name": "torchless", "service.version": version})
        resource = resource.merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        self._provider.add_span_processor(BatchSpanProcessor(exporter))
        self._tracer = self._provider.get_tracer("torchless", version)
        self._propagator = TraceContextTextMapPropagator()
        self._api = trace

    def record(self, request: RequestReport) -> str | None:
        """Returns the trace's id, if the request is sampled."""
        trace = self._api
        offset_ns = time.time_ns() - time.perf_counter_ns()
        parent = self._propagator.extract({name: request.header(name) for name in ("traceparent", "tracestate")})
        name, attributes = _describe(request)
        start_ns = offset_ns + round(request.start * 1e9)
        span = self._tracer.start_span(name, parent, trace.SpanKind.SERVER, attributes, start_time=start_ns)
        if not span.is_recording():
            return None
        for call in request.calls:
            self._record_stages(call, trace.set_span_in_context(span), offset_ns)
        if request.failure and request.status >= 500:
            span.set_status(trace.StatusCode.ERROR, request.failure.message)
        span.end()
        return f"{span.get_span_context().trace_id:032x}"

    def close(self) -> None:
        """The exporter would retry for much longer than a shutdown may take, if the collector is down."""
        closing = threading.Thread(target=self._provider.shutdown, name="traces", daemon=True)
        closing.start()
        closing.join(_FLUSH_S)

    def _record_stages(self, call: CallReport, parent: "Context", offset_ns: int) -> None:
        """A stage that came in several parts, as the queue may, is one span of their total length."""
        attributes = _describe_call(call)
        start_ns = offset_ns + round(call.start * 1e9)
        for stage in (DECODE, QUEUE, RUN, ENCODE) if call.decoded_first else (QUEUE, DECODE, RUN, ENCODE):
            end_ns = start_ns + round(call.seconds[stage] * 1e9)
            self._tracer.start_span(STAGES[stage], parent, attributes=attributes, start_time=start_ns).end(end_ns)
            start_ns = end_ns


def _describe(request: RequestReport) -> tuple[str, dict[str, str | int]]:
    """A span's name and attributes, in OpenTelemetry's conventions. The name has nothing in it that a user chose."""
    attributes: dict[str, str | int] = {"torchless.request_id": request.id}
    if request.calls:
        attributes |= _describe_call(request.calls[-1])
    if request.failure:
        attributes["error.type"] = request.failure.code
    if request.method == "gRPC":
        name = request.path.removeprefix("/")
        return name, attributes | {"rpc.system.name": "grpc", "rpc.method": name}
    attributes["http.request.method"] = request.method
    attributes["http.response.status_code"] = request.status
    attributes["url.path"] = request.path.encode(errors="replace").decode()
    if not request.calls:
        return request.method, attributes
    route = _NAMED_SEGMENT.sub(lambda found: f"/{found[1]}/{{{_PLACEHOLDERS[found[1]]}}}", request.path)
    return f"{request.method} {route}", attributes | {"http.route": route}


def _describe_call(call: CallReport) -> dict[str, str | int]:
    return {
        "torchless.module": call.series.module,
        "torchless.version": call.series.version,
        "torchless.method": call.method,
        "torchless.batch_size": call.batch_size,
    }


def _exporter(protocol: str) -> "SpanExporter":
    if protocol == "http/protobuf":
        from opentelemetry.exporter.otlp.proto.http import trace_exporter as over_http

        return over_http.OTLPSpanExporter()
    if protocol == "grpc":
        from opentelemetry.exporter.otlp.proto.grpc import trace_exporter as over_grpc

        return over_grpc.OTLPSpanExporter()
    raise ValueError(f"OTEL_EXPORTER_OTLP_PROTOCOL must be http/protobuf or grpc, and is {protocol!r}")


def _otlp_variable(name: str) -> str:
    return _variable(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or _variable(f"OTEL_EXPORTER_OTLP_{name}")


def _variable(name: str) -> str:
    return os.environ.get(name, "").strip().lower()
