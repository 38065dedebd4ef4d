import io

import numpy as np
import pytest
from starlette.testclient import TestClient

from tests.programs import FIXTURES, assert_same, plain, stored_calls
from torchless_service import create_app

PROGRAM = FIXTURES / "torchscript/complex.pt"
FORWARD = "/v1/modules/complex/forward"
(((NUMBERS,), OUTPUTS),) = stored_calls(PROGRAM)
PAIRS = np.stack([NUMBERS.real, NUMBERS.imag], -1).tolist()


@pytest.fixture(scope="module")
def client():
    with TestClient(create_app([str(PROGRAM)]), "http://127.0.0.1") as client:
        yield client


@pytest.mark.parametrize("tensor", [PAIRS, {"dtype": "complex64", "shape": [2], "data": PAIRS}])
def test_a_number_is_a_pair_in_json(client, tensor):
    assert_same(plain(client.post(FORWARD, json={"inputs": [tensor]}).json()["outputs"]), OUTPUTS)


def test_numpys_own_dtype_goes_in_and_out(client):
    body = io.BytesIO()
    np.save(body, NUMBERS)
    answer = client.post(FORWARD, content=body.getvalue(), headers={"Accept": "application/x-npy"})
    assert_same([np.load(io.BytesIO(answer.content))], OUTPUTS)


def test_three_numbers_are_no_pair(client):
    answer = client.post(FORWARD, json={"inputs": [[[1, 2, 3]]]})
    assert (answer.status_code, "[real, imaginary]" in answer.text) == (400, True)
