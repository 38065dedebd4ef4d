import pytest

from tests.programs import FIXTURES


@pytest.fixture(scope="module")
def url(client):
    answer = client.post("/v1/modules", json={"path": str(FIXTURES / "mobile/methods.ptl")})
    assert answer.status_code == 201, answer.text
    yield (url := f"/v1/modules/{answer.json()['handle']}")
    client.delete(url)


@pytest.mark.parametrize(
    ("inputs", "data"),
    [
        ([[1.0, 2]], [2, 4]),
        ([{"dtype": "int64", "data": [1, 2]}, 0.5, None], [0.5, 1]),
        ({"x": [1.0, 2.0], "shift": [0.5]}, [2.5, 4.5]),
    ],
)
def test_bare_values_and_defaults(client, url, inputs, data):
    tensor, _ = client.post(f"{url}/forward", json={"inputs": inputs}).json()["outputs"]
    assert (tensor["dtype"], tensor["data"]) == ("float32", data)


def test_a_list_is_returned_as_its_items(client, url):
    assert client.get(f"{url}/num_outputs?method=halves").json() == {"num_outputs": None}
    outputs = client.post(f"{url}/methods/halves/execute", json={"inputs": [[1.0, 2.0]]}).json()["outputs"]
    assert [tensor["data"] for tensor in outputs] == [[1], [2]]


@pytest.mark.parametrize(
    ("method", "body", "accept", "message"),
    [
        ("forward", {"inputs": [[1, 2]]}, "*/*", "does not record its dtype"),
        ("total", {"inputs": [[1, 2]]}, "*/*", "List[int]"),
        ("invert", {"inputs": [[1.0], True]}, "*/*", "aten::linalg_eigvals"),
        ("halves", {"inputs": [[1.0, 2.0]], "num_outputs": 3}, "*/*", "halves gives 2"),
        ("halves", {"inputs": [[1.0, 2.0]]}, "application/x-npy", ".npy holds one output"),
    ],
)
def test_refusals(client, url, method, body, accept, message):
    answer = client.post(f"{url}/methods/{method}/execute", json=body, headers={"Accept": accept})
    assert answer.status_code == 400
    assert message in answer.json()["error"]
