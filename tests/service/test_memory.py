"""The memory budget, on a real server."""

import io
import json
import shutil
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest

from tests.large_programs import WIDTH, hungry_program, peak_mb, range_program, rolling_program, swelling_program
from tests.programs import FIXTURES
from tests.runtime.test_machine import write_cgroup
from tests.service.process import children, eventually, metric, ready

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")

BUDGET_MB = 320
MODEL_MB = 64
ANSWERS = json.loads((FIXTURES / "memory/answers.json").read_text())
ROW = np.arange(WIDTH, dtype=np.float32)[None]
NPY = "application/x-npy"


class Server:
    def __init__(self, process, client, folder):
        self.process = process
        self.client = client
        self.folder = folder

    def load(self, handle, path):
        return self.client.put(f"/v1/modules/{handle}", json={"path": str(path)})

    def call(self, handle, *inputs, **headers):
        return self.client.post(f"/v1/modules/{handle}/forward", json={"inputs": inputs}, headers=headers)

    def data(self, handle, *inputs):
        answer = self.call(handle, *inputs)
        assert answer.status_code == 200, answer.text
        return answer.json()["outputs"][0]["data"]

    def assert_rolls(self, shift):
        assert self.data(f"roll-{shift}", ROW.tolist()) == np.roll(ROW[0], shift).tolist()

    def memory(self, handle):
        return self.client.get(f"/v1/modules/{handle}").json()["memory"]

    def resident_mb(self):
        return psutil.Process(self.process.pid).memory_info().rss / 1e6


@pytest.fixture(scope="module")
def running(tmp_path_factory):
    """Its three large modules do not fit together."""
    folder = tmp_path_factory.mktemp("memory")
    programs = [range_program(folder / "range.onnx"), swelling_program(folder / "swelling.onnx")]
    programs += [rolling_program(folder / f"roll-{shift}.onnx", MODEL_MB, shift) for shift in (1, 2, 3)]
    flags = [f"--memory-budget-mb={BUDGET_MB}", f"--model-root={folder}", f"--model-root={FIXTURES}"]
    with ready(*programs, *flags) as (process, client):
        yield Server(process, client, folder)
    shutil.rmtree(folder)


@pytest.fixture
def server(running):
    Path(f"/proc/{running.process.pid}/clear_refs").write_text("5")  # resets the peak
    yield running
    assert peak_mb(running.process.pid) < 1.2 * BUDGET_MB
    assert "Traceback" not in running.process.log()


def test_the_least_recently_used_module_sleeps_and_wakes_on_its_next_call(server):
    for shift in (1, 2, 3, 2, 1):
        server.assert_rolls(shift)
    memories = [server.memory(f"roll-{shift}") for shift in (1, 2, 3)]
    assert [memory["awake"] for memory in memories] == [True, True, False]
    assert [memory["program_bytes"] for memory in memories] == [pytest.approx(MODEL_MB * 1e6, rel=0.01)] * 3
    for shift, memory in enumerate(memories, 1):
        assert memory["bytes"] == memory["program_bytes"] * memory["awake"]
        assert metric(server.client, "torchless_module_memory_bytes", module=f"roll-{shift}") == memory["bytes"]
    assert metric(server.client, "torchless_memory_budget_bytes") == BUDGET_MB * 1e6
    assert metric(server.client, "torchless_sleeping_modules") >= 1


def test_calls_of_more_modules_than_fit_wait_for_one_another(server):
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(server.assert_rolls, [1, 2, 3] * 4))


def test_clones_share_weights(server):
    server.assert_rolls(1)
    before = metric(server.client, "torchless_module_memory_bytes", module="roll-1")
    clones = [server.client.post("/v1/modules/roll-1/clone").json()["handle"] for _ in range(8)]
    assert [server.data(clone, ROW.tolist())[0] for clone in clones] == [WIDTH - 1] * 8
    assert metric(server.client, "torchless_module_memory_bytes", module="roll-1") == before
    for clone in clones:
        server.client.delete(f"/v1/modules/{clone}").raise_for_status()


def test_state_is_never_dropped_and_what_cannot_fit_is_told_to_come_back(server):
    first, second, _ = ANSWERS["tally"]
    assert server.load("tally", FIXTURES / "memory/tally.pte").json()["memory"]["state_bytes"] == 20 * 10**6
    handles = ["tally"]
    while (answer := server.client.post("/v1/modules/tally/clone")).status_code == 201:
        handles.append(answer.json()["handle"])
    assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
    assert 5 < len(handles) < BUDGET_MB / 20
    assert [server.data(handle, [1.0]) for handle in handles] == [first] * len(handles)
    assert server.call("range", 12_000_000, accept=NPY).status_code == 503
    assert server.data("range", 3) == [0, 1, 2]
    for handle in handles:
        assert server.data(handle, [1.0]) == second
        server.client.delete(f"/v1/modules/{handle}").raise_for_status()
    server.assert_rolls(2)


@pytest.mark.parametrize(
    ("handle", "count"),
    [
        pytest.param("range", 10**9, id="an-output"),
        pytest.param("range", 20_000_000, id="an-output-and-its-json"),
        pytest.param("swelling", 12_000_000, id="tensors-that-each-fit"),
    ],
)
def test_a_call_that_could_never_fit_is_refused(server, handle, count):
    answer = server.call(handle, count)
    assert (answer.status_code, answer.json()["code"]) == (413, "MemoryAllocationFailed")
    assert server.data("swelling", 5) == [6]


def test_a_body_that_would_swell_past_the_budget_is_refused_unparsed(server):
    answer = server.client.post("/v1/modules/roll-1/forward", content=b'{"inputs": [[%b1]]}' % (b"1," * 10**7))
    assert (answer.status_code, answer.json()["code"]) == (413, "MemoryAllocationFailed")


def test_modules_sleep_for_a_large_call_and_its_memory_is_given_back(server):
    server.assert_rolls(1)
    server.assert_rolls(2)
    assert server.data("swelling", 4_000_000) == [4_000_001]
    assert not server.memory("roll-1")["awake"]
    answer = server.call("range", 12_000_000, accept=NPY)
    np.testing.assert_array_equal(np.load(io.BytesIO(answer.content)), np.arange(12_000_000))
    eventually(lambda: server.resident_mb() < BUDGET_MB / 2)


def test_large_calls_that_fit_one_at_a_time_take_turns(server):
    with ThreadPoolExecutor(4) as pool:
        answers = pool.map(lambda count: server.data("swelling", count), range(4_000_000, 4_000_008))
    assert list(answers) == [[count + 1] for count in range(4_000_000, 4_000_008)]


def test_a_mobile_programs_shapes_share_their_working_memory(server):
    server.load("wide", FIXTURES / "memory/wide.ptl").raise_for_status()
    server.assert_rolls(1)
    for height, expected in ANSWERS["wide"].items():
        image = np.arange(int(height) * 256, dtype=np.float32).reshape(1, 1, -1, 256) / 2**14
        np.testing.assert_allclose(server.data("wide", image.tolist()), expected, rtol=1e-5)
    assert server.memory("roll-1")["awake"]


def test_workers_divide_the_budget_and_a_program_that_could_never_fit_is_refused(running):
    with ready("--workers=2", "--memory-budget-mb=160", f"--model-root={running.folder}") as (process, client):
        eventually(lambda: metric(client, "torchless_memory_budget_bytes") == 160e6)
        answer = Server(process, client, running.folder).load("roll-1", running.folder / "roll-1.onnx")
        assert (answer.status_code, answer.json()["code"]) == (413, "MemoryAllocationFailed")
        assert "--memory-budget-mb" in answer.json()["error"]


def test_the_compiler_fails_before_its_container_is_full(tmp_path, monkeypatch):
    """The server sees a cgroup of 1 GB with 300 MB free, and then with none."""
    (tmp_path / "sitecustomize.py").write_text(
        "import pathlib\nfrom torchless._core import machine\nmachine._ROOT = pathlib.Path(__file__).parent\n"
    )
    write_cgroup(tmp_path, "0::/", {"memory.max": 10**9, "memory.current": 7 * 10**8})
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=":")
    with ready(f"--model-root={tmp_path}") as (process, client):
        server = Server(process, client, tmp_path)
        assert metric(client, "torchless_memory_budget_bytes") == 800e6
        server.load("hungry", hungry_program(tmp_path / "hungry.onnx", megabytes=400)).raise_for_status()
        [compiler] = children(process, "_compiler.worker")
        assert peak_mb(compiler.pid) < 400
        write_cgroup(tmp_path, "0::/", {"memory.current": 99 * 10**7})
        answer = server.load("roll-1", rolling_program(tmp_path / "roll.onnx", 8, shift=1))
        assert (answer.status_code, answer.json()["code"]) == (422, "OutOfResources"), answer.text
        write_cgroup(tmp_path, "0::/", {"memory.current": 0})
        server.load("roll-1", tmp_path / "roll.onnx").raise_for_status()
        server.assert_rolls(1)
