import io
import json

import numpy as np
import pytest
import safetensors.numpy
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from tests.programs import RUNNABLE, assert_same, calls, plain, tagged_calls

HEADER, OCTETS = "Inference-Header-Content-Length", "application/octet-stream"
NPY, SAFETENSORS = "application/x-npy", "application/x-safetensors"
TENSOR = tagged_calls("mlp-pt2")[0]["inputs"][0]
_, (X,), Y = calls("mlp-pt2")[0]


def strict(text):
    return json.loads(text, parse_constant=lambda token: pytest.fail(f"bare {token} is not JSON"))


def framed(inputs, tail, **headers):
    head = json.dumps({"inputs": inputs}).encode()
    return {"content": head + tail, "headers": {HEADER: str(len(head))} | headers}


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def without_data(value, **changes):
    return {key: item for key, item in value.items() if key != "data"} | changes


@pytest.mark.parametrize("name", RUNNABLE)
def test_json_gives_pytorchs_answers(client, served, name):
    url = served(name)
    for call in tagged_calls(name):
        answer = client.post(f"{url}/methods/{call['method']}/execute", json={"inputs": call["inputs"]})
        assert_same(plain(strict(answer.text)["outputs"]), plain(call["outputs"]))


def test_every_dtype_travels_as_bytes_both_ways(client, served):
    (call,), ((_, inputs, outputs),) = tagged_calls("dtypes-pt2"), calls("dtypes-pt2")
    heads = [without_data(value, nbytes=array.nbytes) for value, array in zip(call["inputs"], inputs, strict=True)]
    request = framed(heads, b"".join(array.tobytes() for array in inputs), accept=OCTETS)
    answer = client.post(f"{served('dtypes-pt2')}/forward", **request)
    split = int(answer.headers[HEADER])
    assert strict(answer.content[:split]) == {"outputs": heads}
    assert answer.content[split:] == b"".join(array.tobytes() for array in outputs)


def test_every_dtype_travels_as_safetensors_both_ways(client, served):
    url, ((_, inputs, outputs),) = served("dtypes-pt2"), calls("dtypes-pt2")
    names = [spec["name"] for spec in client.get(f"{url}/methods/forward").json()["inputs"]]
    body = safetensors.numpy.save(dict(zip(names, inputs, strict=True)))
    answer = client.post(f"{url}/forward", content=body, headers={"content-type": SAFETENSORS, "accept": SAFETENSORS})
    assert dict(safetensors.deserialize(answer.content)) == dict(
        safetensors.deserialize(
            safetensors.numpy.save({f"output_{index}": value for index, value in enumerate(outputs)})
        )
    )


def test_npy_in_and_out_with_frozen_scalars_left_out(client, served):
    url, ((_, inputs, outputs),) = served("scalars-pt2"), calls("scalars-pt2")
    assert_same(plain(client.post(f"{url}/forward", content=npy(inputs[0])).json()["outputs"]), outputs)
    body = {"inputs": [inputs[0].tolist(), *inputs[1:]], "outputs": ["output_0"]}
    answer = client.post(f"{url}/forward", json=body, headers={"accept": f"application/json;q=0.5, {NPY}"})
    assert_same([np.load(io.BytesIO(answer.content))], outputs[:1])


@pytest.mark.parametrize(
    "request_",
    [
        {"json": {"inputs": [X.tolist()]}},
        {"json": {"inputs": {"x": X.tolist()}, "num_outputs": 1}},
        {"json": {"inputs": [{"tag": "tENSOR", "data": X.tolist()}]}},
        {"json": {"inputs": [TENSOR | {"tag": None, "shape": [*map(float, X.shape)]}]}},
        {"json": {"inputs": [TENSOR | {"tag": 1, "name": "x", "data": X.tolist()}]}},
        {"json": {"inputs": [{"shape": [2, 3], "data": TENSOR["data"]}]}},
        {"content": json.dumps({"inputs": [TENSOR]}), "headers": {"content-type": "application/x-www-form-urlencoded"}},
        {"content": json.dumps({"inputs": [TENSOR]}, indent=1).replace("\n", "\r\n").encode("utf-8-sig")},
        {"content": json.dumps({"inputs": [TENSOR]}).encode("utf-16")},
        {"content": npy(X), "headers": {"content-type": NPY}},
        {"content": npy(np.asfortranarray(X).astype(">f4"))},
        {"content": safetensors.numpy.save({"x": X})},
        framed({"x": without_data(TENSOR, nbytes=24)}, X.tobytes()),
    ],
)
def test_requests_as_people_write_them(client, served, request_):
    assert_same(plain(client.post(f"{served('mlp-pt2')}/forward", **request_).json()["outputs"]), Y)


def test_bare_nan_goes_in_and_strict_json_comes_out(client, served):
    answer = client.post(f"{served('logarithm-pt2')}/forward", content='{"inputs": [[NaN, Infinity]]}')
    assert strict(answer.text)["outputs"][0]["data"] == ["NaN", "Infinity"]


@pytest.mark.parametrize(
    ("request_", "message"),
    [
        ({"content": "{"}, "not valid JSON"),
        ({"content": b"\xff\xfe\xfd"}, "not valid JSON"),
        ({"content": "[" * 100_000}, "nested too deeply"),
        ({"content": '{"inputs": [], "inputs": []}'}, "appears twice"),
        ({"content": '{"inputs": [[[1e999, 0, 0]]]}'}, "element 0 is a number too large"),
        ({"content": '{"inputs": {"\\ud800": 1}}'}, "there is no input"),
        ({"json": [TENSOR]}, "must be a JSON object"),
        ({"json": {"input": [TENSOR]}}, 'unknown key "input"'),
        ({"json": {}}, "takes 1 input ['x'], got 0"),
        ({"json": {"inputs": {}}}, "input 0 (x) is missing"),
        ({"json": {"inputs": [TENSOR], "num_outputs": 2}}, "num_outputs is 2, but forward gives 1"),
        ({"json": {"inputs": [TENSOR], "outputs": ["y"]}}, "['output_0']"),
        ({"json": {"inputs": [None]}}, "input 0 (x): expected float32[-1, 3], got None"),
        ({"json": {"inputs": [{"tag": "Int", "value": 3}]}}, "got Int 3"),
        ({"json": {"inputs": [{"tag": "Float", "value": 3}]}}, "unknown tag"),
        ({"json": {"inputs": [[[1, 2, 3], [4, 5]]]}}, "input 0 (x): data is ragged"),
        ({"json": {"inputs": [[[1, 2, [3]]]]}}, "ragged"),
        ({"json": {"inputs": [[[1, None, 3]]]}}, "element 1 is null"),
        ({"json": {"inputs": [[[1, "2", 3]]]}}, 'element 1 is "2"'),
        ({"json": {"inputs": [[[1, True, 3]]]}}, "element 1 is true"),
        ({"json": {"inputs": [[[1, 1e39, 3]]]}}, "expected float32 data, but element 1 is 1e+39"),
        ({"json": {"inputs": [[[1, 10**400, 3]]]}}, "element 1"),
        ({"json": {"inputs": [{"dtype": "int64", "data": [1, 1.5]}]}}, "expected int64 data, but element 1 is 1.5"),
        ({"json": {"inputs": [{"dtype": "int64", "data": [2**63]}]}}, "element 0"),
        ({"json": {"inputs": [{"dtype": "uint8", "data": [300]}]}}, "expected uint8 data, but element 0 is 300"),
        ({"json": {"inputs": [{"dtype": "bool", "data": [2]}]}}, "element 0 is 2"),
        ({"json": {"inputs": [TENSOR | {"dtype": "float64"}]}}, "expected float32[-1, 3], got float64[2, 3]"),
        ({"json": {"inputs": [TENSOR | {"dtype": "complex32"}]}}, "complex32"),
        ({"json": {"inputs": [TENSOR | {"shape": [3, 3]}]}}, "has 9 elements, but data has 6"),
        ({"json": {"inputs": [TENSOR | {"shape": [-1, 3]}]}}, "none negative"),
        ({"json": {"inputs": [TENSOR | {"data": X.T.tolist()}]}}, "nested as [3, 2]"),
        ({"json": {"inputs": [TENSOR | {"shape": [0, 2**62, 2**62], "data": []}]}}, "too large"),
        ({"json": {"inputs": [TENSOR | {"strides": [3, 1]}]}}, 'no key "strides"'),
        (framed([without_data(TENSOR, nbytes=24)], X.tobytes()[:-1]), "23 bytes are left"),
        (framed([without_data(TENSOR, nbytes=20)], X.tobytes()), "takes 24 bytes"),
        (framed([without_data(TENSOR, nbytes=24)], X.tobytes() + b"\n"), "belong to no tensor"),
        (framed([{"dtype": "bool", "shape": [1], "nbytes": 1}], b"\2"), "0 or 1"),
        ({"json": {}, "headers": {HEADER: "-1"}}, HEADER),
        ({"json": {}, "headers": {HEADER: "99"}}, "the body has 2 bytes"),
        ({"content": npy(X)[:-1]}, "not a valid .npy"),
        ({"content": npy(X).replace(b"'<f4'", b"()   ")}, "not a valid .npy"),
        ({"content": npy(X.astype(object))}, "not a valid .npy"),
        ({"content": npy(X.astype(float))}, "got float64[2, 3]"),
        ({"content": safetensors.numpy.save({"y": X})}, 'there is no input "y"'),
        ({"content": b"x", "headers": {"content-type": SAFETENSORS}}, "not a valid safetensors"),
    ],
)
def test_a_bad_request_is_a_400_that_names_the_cause(client, served, request_, message):
    answer = client.post(f"{served('mlp-pt2')}/forward", **request_)
    assert (answer.status_code, answer.json()["code"]) == (400, "InvalidArgument")
    assert message in answer.json()["error"]


def test_inputs_listed_under_each_others_names_are_not_swapped(client, served):
    inputs = [{"name": name, "data": [1] * 6} for name in ("right", "left")]
    answer = client.post(f"{served('pair-pt2')}/forward", json={"inputs": inputs})
    assert 'input 0 (left): it is named "right"' in answer.json()["error"]


def test_outputs_come_in_the_order_asked_for(client, served):
    body = {"inputs": tagged_calls("pair-pt2")[0]["inputs"], "outputs": ["quotient", "sum"]}
    answer = client.post(f"{served('pair-pt2')}/forward", json=body)
    assert_same(plain(answer.json()["outputs"]), calls("pair-pt2")[0][2][::-1])


def test_a_refused_call_changes_no_state(client, served):
    url, good = served("counter-pt2"), tagged_calls("counter-pt2")[0]
    for request in (
        {"json": {"inputs": [[1, 1], [7]]}},
        {"json": {"inputs": good["inputs"], "num_outputs": 3}},
        {"json": {"inputs": good["inputs"], "outputs": []}, "headers": {"accept": NPY}},
    ):
        assert client.post(f"{url}/forward", **request).status_code == 400
    answer = client.post(f"{url}/forward", json={"inputs": good["inputs"]})
    assert_same(plain(answer.json()["outputs"]), plain(good["outputs"]))


@pytest.mark.parametrize("name", ["dtypes-pt2", "scalars-pte", "sizes-pt2"])
def test_example_inputs_are_ready_to_post(client, served, name):
    url = served(name)
    answer = client.post(f"{url}/forward", content=client.get(f"{url}/methods/forward/example_inputs").content)
    assert len(answer.json()["outputs"]) == len(calls(name)[0][2])


WORDS = st.sampled_from("tag dtype shape data nbytes value name Tensor Int Double bool int8 bfloat16 NaN x n".split())
JUNK = st.recursive(
    st.none() | st.booleans() | st.integers(-3, 9) | st.floats() | WORDS,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=4),
    max_leaves=8,
)


@settings(max_examples=300, suppress_health_check=list(HealthCheck))
@given(first=JUNK, second=JUNK)
def test_no_json_is_a_server_error(client, first, second):
    if client.get("/v1/modules/junk").status_code == 404:
        client.put("/v1/modules/junk", json={"path": "sizes-pt2/model.pt2"})
    for inputs in ([first, 2], [[1, 2], second if not isinstance(second, float) else None]):
        assert client.post("/v1/modules/junk/forward", content=json.dumps({"inputs": inputs})).status_code in (200, 400)


def test_misspelt_names_are_not_taken_by_position(client, served):
    inputs = [{"name": name, "data": [1] * 6} for name in ("Right", "Left")]
    answer = client.post(f"{served('pair-pt2')}/forward", json={"inputs": inputs})
    assert answer.json()["error"] == """input 0 (left): it is named "Right"; the inputs are ['left', 'right']"""


def test_an_empty_body_is_called_that(client, served):
    assert "the body is empty" in client.post(f"{served('mlp-pt2')}/forward").json()["error"]
