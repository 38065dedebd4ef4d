import pytest

from tests.programs import assert_same, plain, tagged_calls


@pytest.fixture
def start(client):
    def start(url, inputs):
        answer = client.post(f"{url}/methods/forward/runs", json={"inputs": inputs})
        assert answer.status_code == 201, answer.text
        return f"{url}/runs/{answer.json()['run']}"

    return start


def test_step_once_then_to_the_end(client, served, start):
    (call,) = tagged_calls("logarithm-pt2")
    run = start(served("logarithm-pt2"), call["inputs"])
    (first,) = client.post(f"{run}/step?values=true").json()["steps"]
    assert (first["index"], first["operator"], first["outputs"][0]["data"]) == (0, "aten.sub.Tensor", [-1, 1])
    assert first["seconds"] > 0
    assert client.get(run).json()["finished"] is False
    rest = client.post(f"{run}/step?count=100").json()
    assert [(step["index"], step["outputs"][0]["nan"]) for step in rest["steps"]] == [(1, 1), (2, 1)]
    assert (rest["finished"], rest["steps_taken"]) == (True, 3)
    assert_same(plain(rest["outputs"]), plain(call["outputs"]))
    assert client.post(f"{run}/step").json()["steps"] == []
    assert [client.delete(run).status_code, client.get(run).status_code] == [204, 404]


def test_a_run_blocks_no_call_and_cannot_undo_one(client, served, start):
    url, (first, second, _) = served("counter-pte"), tagged_calls("counter-pte")
    run = start(url, second["inputs"])
    client.post(f"{run}/step")
    answer = client.post(f"{url}/forward", json={"inputs": first["inputs"]})
    assert_same(plain(answer.json()["outputs"]), plain(first["outputs"]))
    assert client.post(f"{run}/step?count=100").status_code == 409
    assert client.get(run).status_code == 404
    answer = client.post(f"{start(url, second['inputs'])}/step?count=100")
    assert_same(plain(answer.json()["outputs"]), plain(second["outputs"]))


def test_the_steps_before_a_failure_are_reported_and_then_the_failure(client, served, start):
    run = start(served("counter-pt2"), [[1, 1], [7]])
    assert [step["index"] for step in client.post(f"{run}/step?count=100").json()["steps"]] == [0, 1]
    answer = client.post(f"{run}/step")
    assert (answer.status_code, "out of range" in answer.json()["error"]) == (400, True)


def test_runs_are_bounded_and_expire(client, served, start, clock):
    url, inputs = served("logarithm-pt2"), [[1, 2]]
    runs = [start(url, inputs) for _ in range(3)]
    answer = client.post(f"{url}/methods/forward/runs", json={"inputs": inputs})
    assert (answer.status_code, answer.headers["retry-after"]) == (503, "1")
    clock.now += 601
    start(url, inputs)
    assert client.post(f"{runs[0]}/step").status_code == 404


def test_bad_requests(client, served, start):
    url = served("pair-pt2")
    assert client.post(f"{url}/methods/forward/runs", json={"inputs": [[1] * 6, [1] * 8]}).status_code == 400
    assert client.post(f"{served('mlp-onnx')}/methods/forward/runs", json={"inputs": [[[1, 2, 3]]]}).status_code == 400
    run = start(url, [[1] * 6, [1] * 6])
    assert client.post(f"{run}/step?count=0").status_code == 400
    assert client.post(f"{run.replace(url, served('pair-pt2'))}/step").status_code == 404
