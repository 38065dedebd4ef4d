import json

import numpy as np
import pytest
import safetensors.numpy
from click.testing import CliRunner

from tests.programs import assert_same, calls, plain, program
from torchless_service._cli import main


@pytest.fixture
def altered(tmp_path):
    """The bundled fixture, with one expected value changed."""
    expected = calls("bundled-bpte")[1][2][0]
    data = program("bundled-bpte").read_bytes().replace(expected.tobytes(), (expected + np.float32([0, 1])).tobytes())
    (tmp_path / "altered.bpte").write_bytes(data)
    return tmp_path / "altered.bpte"


def test_bundled_inputs_are_tagged_values(client, served):
    sets = client.get(f"{served('bundled-bpte')}/bundled_inputs").json()["forward"]
    for found, (_, inputs, outputs) in zip(sets, calls("bundled-bpte")[:2], strict=True):
        assert_same(plain(found["inputs"] + found["expected"]), inputs + outputs)
    assert list(client.get(f"{served('mlp-pt2')}/bundled_inputs").json()["forward"][0]) == ["inputs"]


def test_an_altered_bundle_fails_verify_and_a_load_that_asks(client, altered):
    files = {"program": altered.read_bytes()}
    refused = client.post("/v1/modules", files=files, data={"verify": "true"})
    assert (refused.status_code, refused.json()["code"]) == (422, "VerificationFailed")
    loaded = client.post("/v1/modules", files=files, data={"methods": "forward"}).json()
    url = f"/v1/modules/{loaded['handle']}/verify"
    report = client.post(url).json()
    assert report == loaded["warm_up"]
    assert (report["ok"], [result["status"] for result in report["results"]]) == (False, ["passed", "failed"])
    assert report["results"][1]["largest_error"]["at"] == [1]
    assert [client.post(url, json={"atol": 2}).json()["ok"], client.post(f"{url}?rtol=0.5").json()["ok"]] == [True] * 2
    assert [client.post(url, json=body).status_code for body in ({"atol": -1}, {"tolerance": 1}, [])] == [400] * 3


def test_a_failed_warm_up_on_ones_is_reported_and_fails_no_load(client):
    answer = client.post("/v1/modules", json={"path": str(program("bundled-bpte")), "verify": True})
    assert answer.status_code == 201
    assert [r["method"] for r in answer.json()["warm_up"]["results"] if r["status"] == "failed"] == ["divide"]


@pytest.mark.parametrize(("shift", "status"), [(0, "passed"), (1, "failed")])
def test_users_bring_their_own_case(client, served, tmp_path, shift, status):
    _, (left, right), (_, quotient) = calls("pair-pt2")[1]
    body = safetensors.numpy.save({"left": left, "right": right, "expected.quotient": quotient + shift})
    assert client.post(f"{served('pair-pt2')}/verify", content=body).json()["results"][-1]["status"] == status
    (tmp_path / "case").write_bytes(body)
    result = CliRunner().invoke(main, ["verify", str(program("pair-pt2")), str(tmp_path / "case")])
    assert (result.exit_code, result.stdout.splitlines()[-1].split()[0]) == (shift, status)


def test_a_misnamed_tensor_is_not_ignored(client, served):
    _, (x,), (y,) = calls("mlp-pt2")[0]
    answer = client.post(f"{served('mlp-pt2')}/verify", content=safetensors.numpy.save({"x": x, "y": y}))
    assert (answer.status_code, "output_0" in answer.json()["error"]) == (400, True)


def test_the_command_fails_on_an_altered_bundle_and_inspect_shows_the_sets(altered):
    result = CliRunner().invoke(main, ["verify", str(altered), "--json"])
    assert (result.exit_code, json.loads(result.stdout)["results"][1]["status"]) == (1, "failed")
    assert "float32[2], int64[1] -> float32[2]" in CliRunner().invoke(main, ["inspect", str(altered)]).stdout
