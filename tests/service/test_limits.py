"""Each limit, on a real server that has small ones."""

import gzip
import json
import zlib

import numpy as np
import pytest

from tests.programs import counting_program, program, tagged_calls
from tests.service.process import assert_answers_as, begin, eventually, finish, metric, ready, upload

COUNT, MLP = "/v1/modules/count/forward", "/v1/modules/mlp"
ENDLESS = json.dumps({"inputs": [2**62, 0.0]})
CALL = json.dumps({"inputs": tagged_calls("mlp-pt2")[0]["inputs"]}).encode()


@pytest.fixture(scope="module")
def counting(tmp_path_factory):
    return counting_program(tmp_path_factory.mktemp("limits") / "count.onnx")


@pytest.fixture(scope="module")
def limited(counting):
    sizes = ["--max-body-mb=1", "--max-upload-mb=2", "--max-memory-mb=50", "--stall-timeout=1"]
    with ready(counting, *sizes, "--max-modules=3", "--max-clones=2", "--max-queue=2") as (_, client):
        assert upload(client, MLP, "mlp-pt2").status_code == 201
        yield client
        assert_answers_as(client, MLP, "mlp-pt2")


def test_a_body_that_declares_too_much_is_refused_before_it_is_sent(limited):
    status, problem = finish(begin(limited, COUNT, None, Content_Length=str(10**12)))
    assert (status, problem["code"]) == (413, "RequestTooLarge")
    assert "--max-body-mb" in problem["error"]


@pytest.mark.parametrize("path", [COUNT, "/v2/models/count/infer", "/v1/modules", f"{MLP}/verify"])
def test_a_streamed_body_is_refused_as_it_passes_the_limit(limited, path):
    connection = begin(limited, path, None, Transfer_Encoding="chunked")
    connection.send(b"%x\r\n%b\r\n" % (1_000_001, b" " * 1_000_001))  # and the last chunk never comes
    assert finish(connection)[0] == 413


def test_an_upload_has_a_limit_of_its_own(limited):
    sizes = [1_500_000, 2_100_000]
    answers = [limited.post("/v1/modules", files={"program": ("x.pt2", bytes(size))}) for size in sizes]
    assert [answer.status_code for answer in answers] == [422, 413]
    assert "--max-upload-mb" in answers[1].json()["error"]


@pytest.mark.parametrize(("encoding", "compress"), [("gzip", gzip.compress), ("deflate", zlib.compress)])
def test_a_compressed_body_is_measured_once_it_is_inflated(limited, encoding, compress):
    def post(content):
        return limited.post(f"{MLP}/forward", content=content, headers={"Content-Encoding": encoding})

    assert post(compress(CALL + b" " * 900_000)).json() == limited.post(f"{MLP}/forward", content=CALL).json()
    assert post(compress(CALL + b" " * 50_000_000)).status_code == 413
    assert [post(bad).status_code for bad in (CALL, compress(CALL)[:-4], compress(CALL) + b"x")] == [400] * 3


@pytest.mark.parametrize("depth", [40, 900, 100_000])
@pytest.mark.parametrize("shape", ['{"inputs": [%s]}', '{"inputs": [{"tag": %s}]}', '{"outputs": %s}'])
def test_deep_nesting_is_refused(limited, depth, shape):
    assert limited.post(f"{MLP}/forward", content=shape % ("[" * depth + "1" + "]" * depth)).status_code == 400


def test_a_program_that_declares_too_much_memory_is_refused(limited):
    from onnx import TensorProto, helper, numpy_helper

    nodes = [helper.make_node("Expand", ["x", "shape"], ["y"])]
    x, y = (helper.make_tensor_value_info(name, TensorProto.FLOAT, [n]) for name, n in (("x", 1), ("y", 10**9)))
    graph = helper.make_graph(nodes, "wide", [x], [y], [numpy_helper.from_array(np.array([10**9]), "shape")])
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10)
    answer = limited.post("/v1/modules", files={"program": ("wide.onnx", model.SerializeToString())})
    assert (answer.status_code, answer.json()["code"]) == (413, "MemoryAllocationFailed")


@pytest.mark.parametrize("path", [COUNT, "/v1/modules"])
def test_a_stalled_body_times_out_and_blocks_nothing(limited, path):
    stalled = begin(limited, path, b"--x", Content_Length="900", Content_Type="multipart/form-data; boundary=x")
    assert_answers_as(limited, MLP, "mlp-pt2")
    assert finish(stalled)[0] == 408


def test_modules_and_clones_are_counted(limited):
    assert upload(limited, "/v1/modules/third", "mlp-pt2").status_code == 201
    refused = limited.post("/v1/modules", files={"program": program("mlp-pt2").read_bytes()})
    assert (refused.status_code, refused.json()["code"]) == (409, "OutOfResources")
    assert upload(limited, "/v1/modules/third", "mlp-pte").status_code == 200
    clones = [limited.post(f"{MLP}/clone") for _ in range(3)]
    assert [answer.status_code for answer in clones] == [201, 201, 503]
    for handle in ("third", clones[0].json()["handle"]):
        assert limited.delete(f"/v1/modules/{handle}").status_code == 204
    assert limited.post(f"{MLP}/clone").status_code == 201


def test_a_full_queue_refuses_and_a_client_that_leaves_frees_its_place(limited):
    callers = []
    while metric(limited, "torchless_queued_calls") < 2:
        callers.append(begin(limited, COUNT, ENDLESS))
    refused = limited.post(COUNT, content=ENDLESS)
    assert (refused.status_code, refused.headers["retry-after"]) == (503, "1")
    assert_answers_as(limited, MLP, "mlp-pt2")
    for caller in callers:
        caller.close()
    eventually(lambda: metric(limited, "torchless_queued_calls") == 0)
    # The threads that were running are free too, or this would wait until its deadline.
    assert limited.post(COUNT, json={"inputs": [3, 0.5]}).json()["outputs"][0]["data"] == [3.5]


def test_a_call_past_its_deadline_is_really_stopped(counting):
    with ready(counting, "--call-timeout=0.5") as (_, client):
        late = [begin(client, COUNT, ENDLESS) for _ in range(40)]  # more than there are threads
        assert {(status, problem["code"]) for status, problem in map(finish, late)} == {(504, "DeadlineExceeded")}
        answer = eventually(lambda: client.post(COUNT, json={"inputs": [2, 0.0]}).json().get("outputs"))
        assert answer[0]["data"] == [2.0]


def test_an_offer_to_upgrade_loses_neither_the_body_nor_its_limit(limited):
    offer = {"Connection": "Upgrade, HTTP2-Settings", "Upgrade": "h2c", "HTTP2_Settings": "AAMAAABk"}
    assert finish(begin(limited, f"{MLP}/forward", CALL, **offer)) == finish(begin(limited, f"{MLP}/forward", CALL))
    assert finish(begin(limited, f"{MLP}/forward", Content_Length="2000000", **offer))[0] == 413
