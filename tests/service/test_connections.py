"""What one connection can make a real server hold."""

import http.client
import json
import socket
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress

import pytest
from onnx import TensorProto, helper, save

from tests.service.process import eventually, ready, records

PROBE = b"GET /v2/health/live HTTP/1.1\r\nHost: localhost\r\n"
ANSWER_BYTES = 12_000_000


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """A program that repeats a number as often as it is asked to."""
    x = helper.make_tensor_value_info("x", TensorProto.FLOAT, [1])
    size = helper.make_tensor_value_info("size", TensorProto.INT64, [1])
    y = helper.make_tensor_value_info("y", TensorProto.FLOAT, ["n"])
    graph = helper.make_graph([helper.make_node("Expand", ["x", "size"], ["y"])], "wide", [x, size], [y])
    path = tmp_path_factory.mktemp("connections") / "wide.onnx"
    save(helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=10), path)
    return path


@pytest.fixture(scope="module")
def server(wide):
    with ready(wide, "--stall-timeout=1.5", "--max-body-mb=7") as (process, client):
        yield process, client


@pytest.fixture
def connect(server):
    with ExitStack() as stack:
        yield lambda: stack.enter_context(socket.create_connection(("127.0.0.1", server[1].base_url.port), 60))


def answer_on(connection):
    answer = http.client.HTTPResponse(connection)
    answer.begin()
    return answer


def problem_on(connection):
    with answer_on(connection) as answer:
        return answer.status, json.loads(answer.read())["code"]


def ask_for_a_large_answer(connection):
    body = json.dumps({"inputs": [[1.0], [ANSWER_BYTES // 4]]}).encode()
    head = b"POST /v1/modules/wide/forward HTTP/1.1\r\nHost: localhost\r\nAccept: application/x-npy\r\n"
    connection.sendall(head + b"Content-Length: %d\r\n\r\n%b" % (len(body), body))
    return connection


def cut_off(process, words):
    return sum(words in record.get("reason", "") for record in records(process))


def bytes_until_closed(connection):
    size = 0
    with suppress(ConnectionResetError):
        while piece := connection.recv(2**20):
            size += len(piece)
    return size


@pytest.mark.parametrize(
    "request_",
    [
        PROBE + b"X: " + b"x" * 70_000 + b"\r\n\r\n",
        PROBE + b"X: " + b"x" * 1_000_000,
        PROBE + b"X: x\r\n" * 200 + b"\r\n",
        b"GET /" + b"x" * 1_000_000,
    ],
    ids=["large", "endless", "many", "url"],
)
def test_headers_past_the_limits_are_refused(connect, request_):
    connection = connect()
    connection.sendall(request_)
    assert problem_on(connection) == (431, "RequestTooLarge")


def test_the_limits_are_for_each_request_and_not_for_the_connection(connect):
    connection = connect()
    connection.sendall((PROBE + b"X: " + b"x" * 60_000 + b"\r\n\r\n") * 9 + PROBE + b"Connection: close\r\n\r\n")
    with connection.makefile("rb") as answers:
        assert answers.read().count(b"HTTP/1.1 200") == 10


@pytest.mark.parametrize(
    "request_",
    [
        b"POST /v1/modules/wide/forward HTTP/1.1\r\nHost: localhost\r\nTransfer-Encoding: chunked\r\n\r\n0\r\nX: "
        + b"x" * 1_000_000,
        (PROBE + b"\r\n") * 1000,
    ],
    ids=["trailers", "pipelining"],
)
def test_other_ways_to_pile_up_headers_end_the_connection(connect, request_):
    connection = connect()
    with suppress(ConnectionError):
        connection.sendall(request_)
    assert bytes_until_closed(connection) == 0


def test_headers_that_trickle_in_time_out_and_an_idle_connection_does_not(connect, server):
    idle = connect()
    slow = connect()
    slow.sendall(PROBE + b"X: ")
    eventually(lambda: slow.send(b"x") and cut_off(server[0], "headers did not come"))
    assert problem_on(slow) == (408, "Timeout")
    idle.sendall(PROBE + b"\r\n")
    with answer_on(idle) as answer:
        assert answer.status == 200


def test_answers_that_nobody_reads_are_dropped_first_for_room_and_then_for_time(connect, server):
    process, _ = server
    connections = [ask_for_a_large_answer(connect()) for _ in range(6)]
    eventually(lambda: cut_off(process, "too many answers") + cut_off(process, "took nothing") == 6)
    assert cut_off(process, "too many answers") > 0
    assert cut_off(process, "took nothing") >= 2  # four bodies' worth may wait
    assert all(bytes_until_closed(connection) < ANSWER_BYTES for connection in connections)


def test_slow_readers_get_their_whole_answers_though_these_pass_four_bodies(connect):
    def read_slowly(connection):
        with answer_on(ask_for_a_large_answer(connection)) as answer:
            content = b""
            for _ in range(20):
                content += answer.read(100_000)
                time.sleep(0.1)
            return content + answer.read()

    with ThreadPoolExecutor(4) as pool:
        for content in pool.map(read_slowly, [connect() for _ in range(4)]):
            assert content[-ANSWER_BYTES:] == b"\x00\x00\x80\x3f" * (ANSWER_BYTES // 4)


def test_a_client_that_leaves_in_the_middle_of_an_answer_is_no_error(connect, server):
    process, client = server
    for _ in range(5):
        with ask_for_a_large_answer(connect()) as connection:
            connection.recv(2**21, socket.MSG_WAITALL)
    assert client.get("/v2/health/live").status_code == 200
    assert "traceback" not in process.log()
