"""Metrics, the log and Server-Timing."""

import asyncio
import re

import pytest

from tests.programs import program, tagged_calls
from tests.service.process import eventually, metric, ready, records, upload
from torchless_service._host.metrics import Metrics
from torchless_service._host.reports import CallReport
from torchless_service._host.series import Series

URL, CALL = "/v1/modules/model/forward", {"inputs": tagged_calls("mlp-pt2")[0]["inputs"]}
AWKWARD = 'a"} 1 \\ <b>é'


@pytest.fixture(scope="module")
def server():
    with ready(program("mlp-pt2")) as pair:
        yield pair


def test_calls_errors_stages_and_levels_are_counted(server):
    _, client = server
    url = f"/v1/modules/{AWKWARD}"
    upload(client, url, "mlp-pt2")
    clone = f"/v1/modules/{client.post(f'{url}/clone').json()['handle']}"
    series = [
        ("torchless_calls_total", {"module": AWKWARD, "method": "forward"}, 30),
        ("torchless_call_seconds_count", {"module": AWKWARD}, 30),
        *(("torchless_stage_seconds_count", {"stage": stage}, 30) for stage in ("queue", "decode", "run", "encode")),
        ("torchless_batch_size_sum", {}, 30),
        ("torchless_errors_total", {"code": "InvalidArgument"}, 1),
        ("torchless_errors_total", {"code": "NotFound"}, 2),
    ]
    before = [metric(client, name, **labels) for name, labels, _ in series]
    for target in [url, clone] * 15:
        client.post(f"{target}/forward", json=CALL)
    for path in (f"{url}/forward", "/v1/modules/absent/forward", "/nowhere"):
        client.post(path, json={"inputs": [1]})
    after = [metric(client, name, **labels) for name, labels, _ in series]
    assert [new - old for old, new in zip(before, after, strict=True)] == [count for *_, count in series]
    assert [metric(client, "torchless_modules", kind=kind) for kind in ("module", "clone")] == [2, 1]
    assert metric(client, "torchless_load_seconds_count") == 2
    assert metric(client, "torchless_memory_bytes") > 10**7
    assert "absent" not in client.get("/metrics").text


def test_labels_are_bounded():
    async def scenario(metrics):
        for index in range(1000):
            metrics.count_call(CallReport(Series(f"module {index}"), "forward", 0, [0.1] * 4, True, True, 1, True))
        return (await metrics.render()).decode()

    counts = re.findall(r"^torchless_calls_total\S.* (\S+)$", asyncio.run(scenario(Metrics())), re.MULTILINE)
    assert (len(counts), sum(map(float, counts))) == (201, 1000)


def test_the_log_has_the_request_id_and_keeps_text_as_text(server):
    process, client = server
    failed = client.post("/v1/modules/a%0A%7B%22level%22%1B/forward", headers={"X-Request-ID": "not\tsane"})
    traced = client.post(URL, json=CALL, headers={"X-Request-ID": "trace-7"})
    assert traced.headers["x-request-id"] == "trace-7"
    eventually(lambda: "trace-7" in process.log())
    logged = {record.get("request_id"): record for record in records(process)}
    assert logged["trace-7"]["status"] == 200
    record = logged[failed.headers["x-request-id"]]
    assert (record["path"], record["code"]) == ('/v1/modules/a\n{"level"\x1b/forward', "NotFound")
    assert "not\\tsane" not in process.log()


def test_server_timing_is_given_on_request(server):
    _, client = server
    assert "server-timing" not in client.post(URL, json=CALL).headers
    timing = client.post(URL, json=CALL, headers={"Server-Timing": "1"}).headers["server-timing"]
    assert re.fullmatch(r"queue;dur=[\d.]+, decode;dur=[\d.]+, run;dur=[\d.]+, encode;dur=[\d.]+", timing)
