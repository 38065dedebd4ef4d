"""`torchless profile`, and its route."""

import json
import math

import pytest
from click.testing import CliRunner

import torchless
from tests.programs import FIXTURES, calls, load, program, stored_calls, tagged_calls
from tests.service.process import assert_answers_as
from torchless_service._cli import main


def names(rows):
    return {row["name"] for row in rows}


def test_times_are_of_the_fused_graph_and_have_the_models_names():
    report = torchless.load(FIXTURES / "tasks/embedder/model.pt2").profile()
    assert any(name.endswith("encoder.layer.0.intermediate.dense") for name in names(report["layers"]))
    assert "(unnamed)" not in names(report["layers"])
    assert "Attention" in names(report["operators"])
    assert math.isclose(sum(row["seconds"] for row in report["layers"]), report["seconds"])


def test_a_layer_keeps_its_name_in_int8():
    exact, rounded = (load("mlp-pt2", precision=precision).profile()["layers"] for precision in ("float32", "int8"))
    assert names(rounded) >= names(row for row in exact if "Gemm" in "".join(row["operators"]))
    assert any("MatMulIntegerToFloat" in row["operators"] for row in rounded)


@pytest.mark.parametrize("name", ["cnn-pt2", "cnn-pte", "cnn-xnnpack", "mlp-onnx", "control-pt2", "decoder-pte"])
def test_every_kind_of_program_has_a_trace_whose_events_nest(name):
    method, inputs, _ = calls(name)[0]
    events = load(name).profile(method, inputs)["traceEvents"]
    kernels = [event for event in events if event["cat"] == "operator"]
    assert kernels
    for kernel in kernels:
        around = [event for event in events if event["name"] == kernel["args"]["layer"]]
        assert any(event["ts"] <= kernel["ts"] <= event["ts"] + event["dur"] - kernel["dur"] for event in around)


def test_a_trace_has_its_modules_names_and_an_interpreted_method_says_why_it_has_no_profile():
    path = FIXTURES / "torchscript/traced.pt"
    report = torchless.load(path).profile(inputs=stored_calls(path)[0][0])
    assert any(not name.startswith("(") for name in names(report["layers"]))
    path = FIXTURES / "torchscript/dynamic-int8.pt"
    with pytest.raises(torchless.InvalidArgumentError, match="is interpreted"):
        torchless.load(path).profile(inputs=stored_calls(path)[0][0])


def test_the_command_prints_a_table_and_saves_a_trace(tmp_path):
    result = CliRunner().invoke(main, ["profile", str(program("cnn-pt2")), "--depth=1", "--trace", str(tmp_path / "t")])
    assert (result.exit_code, "warm runs" in result.stdout, "Conv" in result.stdout) == (0, True, True)
    assert json.loads((tmp_path / "t").read_text())["traceEvents"][0]["ph"] == "X"


def test_the_route_takes_a_call_or_nothing_and_leaves_state_alone(client, served):
    url = served("counter-pte")
    route = f"{url}/methods/forward/profile"
    for body in (None, {"inputs": tagged_calls("counter-pte")[0]["inputs"]}):
        assert client.post(route, json=body).json()["runs"] >= 3
    assert client.post(route, json={"inputs": []}).status_code == 400
    assert_answers_as(client, url, "counter-pte")
