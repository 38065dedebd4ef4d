"""OpenTelemetry's traces, as an OTLP receiver on loopback gets them, and the log of slow calls."""

import itertools
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, HTTPServer

import grpc
import pytest
import tritonclient.grpc
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2 as otlp
from opentelemetry.proto.collector.trace.v1 import trace_service_pb2_grpc as otlp_grpc

from tests.programs import FIXTURES, counting_program
from tests.service.process import eventually, free_port, ready, records
from tests.service.rollouts import CALL, through_triton

PARENT = "00f067aa0ba902b7"


@contextmanager
def receiver(protocol):
    """Gives its URL, and the list of what it has been sent."""
    received = []

    class OverGrpc(otlp_grpc.TraceServiceServicer):
        def Export(self, request, context):
            received.extend(request.resource_spans)
            return otlp.ExportTraceServiceResponse()

    class OverHttp(BaseHTTPRequestHandler):
        def do_POST(self):
            body = self.rfile.read(int(self.headers["Content-Length"]))
            received.extend(otlp.ExportTraceServiceRequest.FromString(body).resource_spans)
            self.send_response(200 if self.path == "/v1/traces" else 404)
            self.end_headers()

    if protocol == "grpc":
        server = grpc.server(ThreadPoolExecutor(1))
        otlp_grpc.add_TraceServiceServicer_to_server(OverGrpc(), server)
        port = server.add_insecure_port("127.0.0.1:0")
        server.start()
        yield f"http://127.0.0.1:{port}", received
        server.stop(0).wait()
    else:
        with HTTPServer(("127.0.0.1", 0), OverHttp) as server:
            threading.Thread(target=server.serve_forever, daemon=True).start()
            yield f"http://127.0.0.1:{server.server_port}", received
            server.shutdown()


def traceparent(digit, flags="01"):
    return {"traceparent": f"00-{digit * 32}-{PARENT}-{flags}"}


@pytest.mark.parametrize("protocol", ["http/protobuf", "grpc"])
def test_a_trace_is_continued_with_a_span_for_each_stage(protocol, tmp_path, monkeypatch):
    port = free_port()
    with receiver(protocol) as (url, received):
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", url)
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", protocol)
        monkeypatch.setenv("OTEL_SERVICE_NAME", "ranker")
        flags = counting_program(tmp_path / "clf.onnx"), "--grpc-port", port, "--model-root", FIXTURES
        with ready(*flags) as (process, client):
            client.post("/v1/modules/clf/forward", json=CALL, headers=traceparent("a"))
            with tritonclient.grpc.InferenceServerClient(f"127.0.0.1:{port}") as triton:
                infer = triton.infer
                triton.infer = lambda *arguments: infer(*arguments, headers=traceparent("b"))
                through_triton(tritonclient.grpc, triton)
            client.post("/v1/modules/clf/forward", json=CALL, headers=traceparent("c", flags="00"))
            client.post("/v1/modules/clf/forward", json={"inputs": []}, headers=traceparent("d"))
            assert client.post("/v1/modules/clf/forward", json=CALL, headers={"traceparent": "junk"}).is_success
            process.terminate()
            process.wait(30)
            logged = {record.get("trace_id") for record in records(process)}

    assert logged == {None, "a" * 32, "b" * 32, "d" * 32}
    assert {"ranker"} == {
        a.value.string_value for each in received for a in each.resource.attributes if a.key == "service.name"
    }
    spans = [span for each in received for scope in each.scope_spans for span in scope.spans]
    assert len({span.trace_id for span in spans}) == 4
    names = {"a": "POST /v1/modules/{handle}/forward", "b": "inference.GRPCInferenceService/ModelInfer"}
    for digit, name in names.items():
        *stages, root = (span for span in spans if span.trace_id.hex() == digit * 32)
        assert (root.name, root.parent_span_id.hex()) == (name, PARENT)
        assert {attribute.key: attribute.value.string_value for attribute in root.attributes}[
            "torchless.module"
        ] == "clf"
        assert [span.name for span in stages] == ["decode", "queue", "run", "encode"]
        assert {span.parent_span_id for span in stages} == {root.span_id}
        times = [time for span in stages for time in (span.start_time_unix_nano, span.end_time_unix_nano)]
        assert all(a <= b for a, b in itertools.pairwise([root.start_time_unix_nano, *times, root.end_time_unix_nano]))


def test_while_off_the_sdk_is_not_even_imported():
    code = """
import sys
from starlette.testclient import TestClient
from torchless_service import create_app
with TestClient(create_app([]), "http://127.0.0.1") as client:
    client.post("/v1/modules/absent/forward")
print([name for name in sys.modules if name.startswith(("opentelemetry.sdk", "grpc"))])
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"


def test_a_slow_call_is_logged_with_its_stages_and_so_is_one_that_ran_out_of_time(tmp_path):
    flags = counting_program(tmp_path / "clf.onnx"), "--slow-call=1e-6", "--call-timeout=0.5"
    with ready(*flags) as (process, client):
        client.post("/v1/modules/clf/forward", json=CALL, headers=traceparent("a"))
        client.post("/v1/modules/clf/forward", json={"inputs": [10**12, 0.0]})
        eventually(lambda: "DeadlineExceeded" in process.log())
        slow, late = (record for record in records(process) if "stages" in record)
    assert (slow["message"], slow["module"], slow["version"], slow["trace_id"]) == ("Slow call", "clf", "1", "a" * 32)
    assert list(slow["stages"]) == ["queue", "decode", "run", "encode"]
    assert max(late["stages"], key=late["stages"].get) == "run"
