"""Damaged fixtures, uploaded to a real server and called if they load. Set MUTATIONS=2000 for a wide run."""

import os
from collections import Counter
from random import Random
from urllib.parse import quote

import pytest

from tests.graphs import sampler
from tests.mutations import SEEDS, damaged, parts
from tests.service.process import ready

MUTATIONS = int(os.environ.get("MUTATIONS", 30))
ANY_INPUT = b'{"inputs": [[1.0, 2.0]]}'  # for a .ptl, which records no shapes


@pytest.fixture(scope="module")
def server():
    with ready("--threads", "1", "--max-memory-mb", "1000") as (process, client):
        yield client
        assert "Internal error" not in process.log()  # one in a warm-up is only logged


def use(client, files):
    """The answers to an upload, and to a call of each method if it loads."""
    program, *data = files.items()
    loaded = client.post("/v1/modules", files=[("program", program), *(("data", file) for file in data)])
    yield "load", loaded
    if loaded.status_code == 201:
        url = f"/v1/modules/{loaded.json()['handle']}"
        yield "bundled_inputs", client.get(f"{url}/bundled_inputs")
        for method in (f"{url}/methods/{quote(name, safe='')}" for name in loaded.json()["methods"]):
            yield "meta", client.get(method)
            yield "example", (example := client.get(f"{method}/example_inputs"))
            yield "call", client.post(f"{method}/execute", content=example.content if example.is_success else ANY_INPUT)
        yield "delete", client.delete(url)


@pytest.mark.parametrize("parser", SEEDS)
def test_a_damaged_file_gets_an_answer_and_never_a_500(parser, server):
    seeds, seen = parts(parser), Counter()
    for number in range(MUTATIONS):
        for step, answer in use(server, damaged(seeds, Random(number))):
            ran_out = answer.status_code == 503 and answer.json()["code"] == "MemoryAllocationFailed"
            assert answer.status_code < 500 or ran_out, f"mutation {number}, {step}: {answer.text}"
            assert "Traceback" not in answer.text
            seen[step, answer.status_code] += 1
    print(parser, dict(seen))
    assert seen["load", 422]
    assert seen["call", 200]


def test_an_empty_batch_for_a_gru_is_a_400(server):
    url = "/v1/modules/recurrent"
    assert server.put(url, files={"program": ("model.onnx", sampler().SerializeToString())}).is_success
    answer = server.post(f"{url}/forward", json={"inputs": [{"shape": [3, 0, 2], "data": []}, [1]]})
    assert (answer.status_code, "GRU cannot take an empty tensor" in answer.text) == (400, True)
    assert server.post(f"{url}/forward", json={"inputs": [[[[1, 2]]], [1]]}).status_code == 200
