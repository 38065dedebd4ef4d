"""The Open Inference Protocol over gRPC, through Triton's own client and stubs."""

import queue
import socket
import ssl
import subprocess
import sys
from contextlib import contextmanager

import grpc
import numpy as np
import pytest
import tritonclient.grpc as triton
import tritonclient.http
import trustme
from cryptography.hazmat.primitives import serialization
from google.protobuf import descriptor_pb2, descriptor_pool
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import ProtoReflectionDescriptorDatabase
from tritonclient.grpc import service_pb2, service_pb2_grpc
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.programs import ROOT, assert_same, calls, counting_program, program
from tests.service.process import BIN, eventually, free_port, metric, ready, records, upload
from torchless_service._wire.protocol import SERVICE

_, [X], Y = calls("mlp-pt2")[0]
FOREVER = [("count", np.array(10**12)), ("x", np.array(0, np.float32))]


@contextmanager
def serving(*arguments, **options):
    port = free_port()
    with ready(program("mlp-pt2"), "--grpc-port", port, *arguments, **options) as (process, http):
        yield process, http, f"127.0.0.1:{port}"


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    counting = counting_program(tmp_path_factory.mktemp("programs") / "counting.onnx")
    with serving(counting, "--max-body-mb=1", "--max-batch=8") as (process, http, address):
        for name in ("scalars-pt2", "methods-pte", "dtypes-pt2"):
            upload(http, f"/v1/modules/{name}", name)
        yield process, http, address


@pytest.fixture
def client(server):
    with triton.InferenceServerClient(server[2]) as client:
        yield client


@pytest.fixture
def channel(server):
    with grpc.insecure_channel(server[2]) as channel:
        yield channel


def tensors(named, protocol=triton):
    arrays = [(name, np.array(value, object if isinstance(value, str) else None)) for name, value in named]
    return [
        protocol.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype)).set_data_from_numpy(array)
        for name, array in arrays
    ]


def refusal(call, *arguments, **options):
    with pytest.raises(InferenceServerException) as caught:
        call(*arguments, **options)
    return caught.value.status().removeprefix("StatusCode."), caught.value.message()


def test_the_descriptor_is_current_and_agrees_with_tritons(tmp_path):
    folder = ROOT / "service/torchless_service/_wire"
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", f"-o{tmp_path / 'built'}", "inference.proto"]
    subprocess.run(command, cwd=folder, check=True)
    read = descriptor_pb2.FileDescriptorSet.FromString
    assert read((tmp_path / "built").read_bytes()) == read((folder / "inference.binpb").read_bytes()), "make protocol"

    def assert_within(ours, theirs):
        for field in ours.fields:
            other = theirs.fields_by_name[field.name]
            assert (field.number, field.type, field.is_repeated) == (other.number, other.type, other.is_repeated)
            if field.message_type:
                assert_within(field.message_type, other.message_type)
            for value in field.enum_type.values if field.enum_type else ():
                assert value.number == other.enum_type.values_by_name[value.name].number

    for method in SERVICE.methods:
        theirs = service_pb2.DESCRIPTOR.services_by_name[SERVICE.name].methods_by_name[method.name]
        assert_within(method.input_type, theirs.input_type)
        assert_within(method.output_type, theirs.output_type)


def test_it_describes_as_http_does(client, server):
    assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("model", "1")) == (True,) * 3
    assert not any(client.is_model_ready(*name) for name in [("absent",), ("model", "2"), ("model", "absent")])
    assert client.get_server_metadata(as_json=True) == server[1].get("/v2").json()
    assert [list(tensor.shape) for tensor in client.get_model_metadata("model").inputs] == [[-1, 3]]
    output = client.get_model_config("model", as_json=True)["config"]["output"]
    assert output == [{"name": "output_0", "data_type": "TYPE_FP32", "dims": ["-1", "2"]}]
    assert refusal(client.get_model_metadata, "absent")[0] == "NOT_FOUND"


def test_infer_gives_pytorchs_answers_and_is_counted(client):
    before = client.get_inference_statistics("model").model_stats[0].inference_count
    result = client.infer("model", tensors([("x", X)]), request_id="é 1")
    assert_same([result.as_numpy("output_0")], Y)
    assert (result.get_response().id, result.get_response().model_version) == ("é 1", "1")
    [after] = [each for each in client.get_inference_statistics().model_stats if each.name == "model"]
    assert after.inference_count == after.inference_stats.success.count == before + 1


def test_scalars_strings_and_methods(client):
    _, inputs, outputs = calls("scalars-pt2")[0]
    named = zip(["x", "count", "gain", "negate", "mask", "mode"], inputs, strict=True)
    result = client.infer("scalars-pt2", tensors(pair for pair in named if pair[1] is not None))
    found = [result.as_numpy(output.name) for output in result.get_response().outputs]
    assert_same(found, [np.asarray(value) for value in outputs[:4]])
    for method, inputs, outputs in calls("methods-pte"):
        result = client.infer("methods-pte", tensors(("input_0", value) for value in inputs), method)
        assert_same([result.as_numpy(f"output_{index}") for index in range(len(outputs))], [*map(np.asarray, outputs)])


def test_every_dtype_as_raw_bytes(client):
    _, inputs, outputs = calls("dtypes-pt2")[0]
    result = client.infer("dtypes-pt2", tensors((f"tensors_{index}", value) for index, value in enumerate(inputs)))
    assert_same([result.as_numpy(f"output_{index}") for index in range(len(outputs))], outputs)


def typed(shape=X.shape, datatype="FP32", **contents):
    tensor = {"name": "x", "datatype": datatype, "shape": shape, "contents": contents}
    return service_pb2.ModelInferRequest(model_name="model", inputs=[tensor])


def test_typed_contents(channel):
    answer = service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelInfer(typed(fp32_contents=X.ravel()))
    assert_same([np.frombuffer(answer.raw_output_contents[0], np.float32).reshape(answer.outputs[0].shape)], Y)


@pytest.mark.parametrize(
    ("message", "words"),
    [
        (typed(fp32_contents=[1]), "takes 24 bytes"),
        (typed(fp64_contents=X.ravel()), "goes in fp32_contents"),
        (typed([-2, -3], fp32_contents=X.ravel()), "none negative"),
        (typed([1], "INT8", int_contents=[300]), "element 0 is 300"),
        (typed([1], "FP16"), "raw_input_contents"),
        (typed([2**62, 0, 2**62]), "too large"),
        (service_pb2.ModelInferRequest(model_name="model", raw_input_contents=[b""]), "0 inputs"),
        (service_pb2.ModelInferRequest(model_name="model", parameters={"sequence_id": {"int64_param": 1}}), "clone"),
        (b"\xff\xff", "not a valid ModelInferRequest"),
    ],
)
def test_a_bad_message_says_why(channel, message, words):
    with pytest.raises(grpc.RpcError) as caught:
        channel.unary_unary(f"/{SERVICE.full_name}/ModelInfer")(
            getattr(message, "SerializeToString", lambda: message)()
        )
    assert (caught.value.code(), words in caught.value.details()) == (grpc.StatusCode.INVALID_ARGUMENT, True)


def test_a_message_past_the_limit_is_refused(client):
    assert (
        refusal(client.infer, "model", tensors([("x", np.ones((100_000, 3), np.float32))]))[0] == "RESOURCE_EXHAUSTED"
    )


@pytest.mark.parametrize("protocol", [triton, tritonclient.http], ids=["grpc", "http"])
def test_what_tritons_clients_do_by_habit(server, protocol):
    _, http, address = server
    with protocol.InferenceServerClient(address if protocol is triton else http.base_url.netloc.decode()) as client:
        client.unregister_system_shared_memory()
        client.unregister_cuda_shared_memory("region")
        client.get_system_shared_memory_status()
        assert "not supported" in refusal(client.register_system_shared_memory, "region", "/key", 8)[1]

        wanted = [protocol.InferRequestedOutput("output_0", class_count=5)]
        classes = client.infer("model", tensors([("x", X)], protocol), outputs=wanted).as_numpy("output_0")
        scores, indices = np.array([[text.split(b":") for text in row] for row in classes], float).transpose(2, 0, 1)
        np.testing.assert_array_equal(indices, np.argsort(-Y[0]))
        np.testing.assert_allclose(scores, -np.sort(-Y[0]), atol=1e-5)

        client.load_model("sent", config="{}", files={"file:2/model.pt2": program("mlp-pt2").read_bytes()})
        assert client.is_model_ready("sent", "2")
        client.unload_model("sent")
        client.unload_model("sent")
        assert not client.is_model_ready("sent")


def test_a_stream_answers_in_order_and_goes_on_after_an_error(client):
    answers = queue.Queue()
    client.start_stream(lambda result, error: answers.put(error or result))
    for index, name in enumerate(["model", "absent", *["model"] * 20]):
        client.async_stream_infer(name, tensors([("x", X)]), request_id=str(index))
    first, failed, *rest = (answers.get(timeout=60) for _ in range(22))
    client.stop_stream()
    assert "no module has the handle" in failed.message()
    assert [result.get_response().id for result in rest] == [str(index) for index in range(2, 22)]
    assert_same([first.as_numpy("output_0")], Y)


def test_a_clients_deadline_or_its_cancellation_stops_the_run(client, server):
    _, http, _ = server
    assert refusal(client.infer, "counting", tensors(FOREVER), client_timeout=0.3)[0] == "DEADLINE_EXCEEDED"
    eventually(lambda: metric(http, "torchless_errors_total", code="Cancelled") == 1)
    waiting = [client.async_infer("counting", tensors(FOREVER), lambda result, error: None) for _ in range(8)]
    eventually(lambda: metric(http, "torchless_queued_calls"))
    for call in waiting:
        call.cancel()
    assert client.infer("counting", tensors([("count", np.array(3)), FOREVER[1]])).as_numpy("y") == 3


def test_health_and_reflection(channel):
    health = health_pb2_grpc.HealthStub(channel)
    assert health.Check(health_pb2.HealthCheckRequest()).status == health_pb2.HealthCheckResponse.SERVING
    reflected = ProtoReflectionDescriptorDatabase(channel)
    assert {SERVICE.full_name, "grpc.health.v1.Health"} <= set(reflected.get_services())
    assert (
        "ModelInfer" in descriptor_pool.DescriptorPool(reflected).FindServiceByName(SERVICE.full_name).methods_by_name
    )


def test_keys_the_servers_deadline_and_a_shutdown(tmp_path):
    flags = "--api-key=user", "--admin-key=admin", "--call-timeout=0.5"
    user, admin = ({"authorization": f"Bearer {key}"} for key in ("user", "admin"))
    with (
        serving(counting_program(tmp_path / "counting.onnx"), *flags) as (process, _, address),
        triton.InferenceServerClient(address) as client,
        grpc.insecure_channel(address) as channel,
    ):
        assert client.is_server_ready()
        assert refusal(client.infer, "model", tensors([("x", X)]))[0] == "UNAUTHENTICATED"
        with pytest.raises(grpc.RpcError, match="UNAUTHENTICATED"):
            next(service_pb2_grpc.GRPCInferenceServiceStub(channel).ModelStreamInfer(iter([typed()])))
        assert refusal(client.unload_model, "model", user)[0] == "PERMISSION_DENIED"
        client.unload_model("model", admin)
        assert "--call-timeout" in refusal(client.infer, "counting", tensors(FOREVER), headers=user)[1]
        statuses = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(statuses).status == health_pb2.HealthCheckResponse.SERVING
        process.terminate()
        assert [each.status for each in statuses] == [health_pb2.HealthCheckResponse.NOT_SERVING]
        assert process.wait(30) == 0
        assert [record["status"] for record in records(process) if record.get("method") == "gRPC"] == [
            401,
            401,
            403,
            200,
            504,
        ]


def test_tls_with_a_locked_key_and_client_certificates(tmp_path):
    authority = trustme.CA()
    issued = authority.issue_cert("127.0.0.1")
    ca, certificate, key, plain_key = (tmp_path / name for name in ("ca", "certificate", "key", "plain-key"))
    authority.cert_pem.write_to_path(ca)
    issued.cert_chain_pems[0].write_to_path(certificate)
    issued.private_key_pem.write_to_path(plain_key)
    locked = serialization.PrivateFormat.PKCS8, serialization.BestAvailableEncryption(b"secret")
    key.write_bytes(
        serialization.load_pem_private_key(plain_key.read_bytes(), None).private_bytes(
            serialization.Encoding.PEM, *locked
        )
    )
    context = ssl.create_default_context(cafile=ca)
    context.load_cert_chain(certificate, plain_key)
    flags = (
        f"--ssl-certfile={certificate}",
        f"--ssl-keyfile={key}",
        "--ssl-keyfile-password=secret",
        f"--ssl-ca-certs={ca}",
    )
    with serving(*flags, verify=context) as (_, _, address):
        own = {"private_key": plain_key, "certificate_chain": certificate}
        with triton.InferenceServerClient(address, ssl=True, root_certificates=ca, **own) as client:
            assert_same([client.infer("model", tensors([("x", X)])).as_numpy("output_0")], Y)
        for options in ({}, {"ssl": True, "root_certificates": ca}):
            with triton.InferenceServerClient(address, **options) as client:
                assert refusal(client.is_server_live)[0] == "UNAVAILABLE"


def test_a_port_that_is_taken_is_one_line():
    with socket.create_server(("127.0.0.1", 0)) as taken:
        command = [BIN / "torchless", "serve", f"--port={free_port()}", f"--grpc-port={taken.getsockname()[1]}"]
        ended = subprocess.run(command, capture_output=True, text=True)
    assert (ended.returncode, "in use" in ended.stderr, "Traceback" in ended.stderr) == (1, True, False)
