"""One program with a backlog, beside others on a real server."""

import json
from contextlib import ExitStack, closing

import numpy as np
import onnx
import onnx.parser
import pytest

from tests.programs import counting_program, program, tagged_calls
from tests.service.process import assert_answers_as, begin, eventually, finish, metric, ready
from torchless_service._inference.queues import THREADS_PER_PROGRAM

COUNT = "/v1/modules/count/forward"
OTHER = "/v1/modules/model"
ENDLESS = json.dumps({"inputs": [2**62, 0.0]}).encode()
MAX_QUEUE = 40


def pairs_program(path):
    """Batchable, and quadratic in the length of a row: instant for a few elements, and many seconds for thousands."""
    steps = "\n".join(f"t{index + 1} = Sin(t{index})" for index in range(1500))
    text = f"""
        <ir_version: 10, opset_import: ["" : 18]>
        pairs (float[N, L] x) => (float[N] y) <int64[1] one = {{1}}, int64[1] two = {{2}}, int64[2] both = {{1, 2}}> {{
            row = Unsqueeze(x, one)
            column = Unsqueeze(x, two)
            t0 = Mul(row, column)
            {steps}
            y = ReduceMax<keepdims = 0>(t1500, both)
        }}"""
    onnx.save(onnx.parser.parse_model(text), path)
    return path


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    folder = tmp_path_factory.mktemp("fairness")
    programs = [counting_program(folder / "count.onnx"), pairs_program(folder / "pairs.onnx"), program("mlp-pt2")]
    with ready(*programs, f"--max-queue={MAX_QUEUE}", "--max-body-mb=2", "--max-batch=8") as (_, client):
        yield client


@pytest.fixture
def leave_waiting(server):
    """Sends a call whose client stays until the test ends."""
    with ExitStack() as connections:
        yield lambda path, body: connections.enter_context(closing(begin(server, path, body)))
    wait_until_queued(server, 0)


def wait_until_queued(server, count):
    eventually(lambda: metric(server, "torchless_queued_calls") == count)


def test_a_full_queue_refuses_only_its_own_programs_calls(server, leave_waiting):
    for _ in range(THREADS_PER_PROGRAM + MAX_QUEUE):
        leave_waiting(COUNT, ENDLESS)
    wait_until_queued(server, MAX_QUEUE)
    assert server.post(COUNT, content=ENDLESS).status_code == 503
    assert_answers_as(server, OTHER, "mlp-pt2")
    assert server.post(f"{OTHER}/verify").json()["ok"]


def test_clones_have_their_programs_threads_and_no_more(server, leave_waiting):
    for _ in range(THREADS_PER_PROGRAM + 32):
        clone = server.post("/v1/modules/count/clone").json()["handle"]
        leave_waiting(f"/v1/modules/{clone}/forward", ENDLESS)
    wait_until_queued(server, 32)
    assert_answers_as(server, OTHER, "mlp-pt2", call=1)


def test_one_programs_waiting_bodies_leave_room_for_anothers(server, leave_waiting):
    padding = b" " * 1_600_000
    for _ in range(THREADS_PER_PROGRAM):
        leave_waiting(COUNT, ENDLESS)
    leave_waiting(COUNT, ENDLESS)
    wait_until_queued(server, 1)
    for queued in range(2, 11):  # nine of them are all that fit in half of 32 MB
        leave_waiting(COUNT, ENDLESS + padding)
        wait_until_queued(server, queued)
    status, problem = finish(begin(server, COUNT, ENDLESS + padding))
    assert (status, "bodies" in problem["error"]) == (503, True)
    call = json.dumps({"inputs": tagged_calls("mlp-pt2")[0]["inputs"]}).encode()
    assert server.post(f"{OTHER}/forward", content=call + padding).status_code == 200


def test_calls_that_cannot_be_joined_neither_wait_for_each_other_nor_count_as_a_batch(server, leave_waiting):
    def body(length):
        return json.dumps({"inputs": [np.ones((1, length)).tolist()]})

    def batches():
        return [metric(server, f"torchless_batch_size_{part}") for part in ("count", "sum")]

    path = "/v1/modules/pairs/forward"
    assert server.get("/v1/modules/pairs/methods/forward").json()["batchable"]
    before = batches()
    leave_waiting(path, body(3000))
    eventually(lambda: leave_waiting(path, body(3000)) and metric(server, "torchless_queued_calls"))
    short = [begin(server, path, body(length)) for length in (2, 3, 4)]
    assert [finish(connection)[0] for connection in short] == [200] * 3
    assert np.subtract(batches(), before).tolist() == [3, 3]


def test_a_method_that_is_not_batchable_says_why(server):
    meta = server.get("/v1/modules/count/methods/forward").json()
    assert meta["why_not_batchable"] == "dimension 0 of count was not exported as dynamic"
    assert "why_not_batchable" not in server.get(f"{OTHER}/methods/forward").json()
