"""The Open Inference Protocol, through Triton's own client."""

import shutil

import numpy as np
import pytest
import tritonclient.http as triton
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests.programs import assert_same, calls, program, tagged_calls
from tests.service.process import ready, upload

_, [X], Y = calls("mlp-pt2")[0]
AS_JSON = {"name": "x", "datatype": "FP32", "shape": list(X.shape), "data": X.ravel().tolist()}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("repository")


@pytest.fixture(scope="module")
def http(root):
    with ready(program("mlp-pt2"), "--model-root", root) as (_, client):
        for name in ("scalars-pt2", "methods-pte", "dtypes-pt2", "counter-pte"):
            upload(client, f"/v1/modules/{name}", name)
        yield client


@pytest.fixture
def oip(http):
    with triton.InferenceServerClient(f"127.0.0.1:{http.base_url.port}") as client:
        yield client


def tensor(name, value, binary=True):
    array = np.array(value, object if isinstance(value, str) else None)
    given = triton.InferInput(name, list(array.shape), np_to_triton_dtype(array.dtype))
    return given.set_data_from_numpy(array, binary)


def test_server_and_model_metadata(oip):
    assert (oip.is_server_live(), oip.is_server_ready(), oip.is_model_ready("model")) == (True, True, True)
    assert (oip.is_model_ready("absent"), oip.is_model_ready("model", "2")) == (False, False)
    assert "binary_tensor_data" in oip.get_server_metadata()["extensions"]
    metadata, config = oip.get_model_metadata("model"), oip.get_model_config("model", "1")
    assert metadata["inputs"] == [{"name": "x", "datatype": "FP32", "shape": [-1, 3]}]
    assert config["output"] == [{"name": "output_0", "data_type": "TYPE_FP32", "dims": [-1, 2]}]
    assert oip.get_model_metadata("scalars-pt2")["inputs"][1] == {"name": "count", "datatype": "INT64", "shape": []}


@pytest.mark.parametrize("compression", [None, "gzip", "deflate"])
@pytest.mark.parametrize("binary_out", [False, True])
@pytest.mark.parametrize("binary_in", [False, True])
def test_infer(oip, binary_in, binary_out, compression):
    wanted = [triton.InferRequestedOutput("output_0", binary_out)]
    options = {"request_compression_algorithm": compression, "response_compression_algorithm": compression}
    result = oip.infer("model", [tensor("x", X, binary_in)], outputs=wanted, request_id="é 1", **options)
    assert_same([result.as_numpy("output_0")], Y)
    assert ("data" in result.get_output("output_0"), result.get_response()["id"]) == (not binary_out, "é 1")


@pytest.mark.parametrize("binary", [False, True])
def test_scalars_have_the_shape_of_no_dimensions_and_none_is_left_out(oip, binary):
    _, inputs, outputs = calls("scalars-pt2")[0]
    named = zip(["x", "count", "gain", "negate", "mask", "mode"], inputs, strict=True)
    given = [tensor(name, value, binary) for name, value in named if value is not None]
    for sent in (given[::-1], given[:1]):  # the export fixed the rest
        result = oip.infer("scalars-pt2", sent)
        found = [result.as_numpy(output["name"]) for output in result.get_response()["outputs"]]
        assert_same(found, [np.asarray(value) for value in outputs[:4]])


def test_every_dtype_as_json(http):
    def renamed(values, prefix):
        names = {"float": "FP", "bfloat": "BF"}
        for index, value in enumerate(values):
            kind = value["dtype"].rstrip("0123456789")
            datatype = value["dtype"].replace(kind, names.get(kind, kind.upper()))
            yield {"name": f"{prefix}_{index}", "datatype": datatype, "shape": value["shape"], "data": value["data"]}

    call = tagged_calls("dtypes-pt2")[0]
    answer = http.post("/v2/models/dtypes-pt2/infer", json={"inputs": [*renamed(call["inputs"], "tensors")]})
    assert answer.json()["outputs"] == [*renamed(call["outputs"], "output")]


def test_every_method_is_a_version(oip):
    for method, inputs, outputs in calls("methods-pte"):
        assert method in oip.get_model_metadata("methods-pte", method)["versions"]
        result = oip.infer("methods-pte", [tensor("input_0", value) for value in inputs], method)
        assert_same([result.as_numpy(f"output_{i}") for i in range(len(outputs))], [*map(np.asarray, outputs)])
    with pytest.raises(InferenceServerException, match=r"name one of .*predict"):
        oip.infer("methods-pte", [])


def test_a_program_with_no_forward_is_ready_and_lists_its_methods(oip):
    assert oip.is_model_ready("methods-pte")
    assert not oip.is_model_ready("methods-pte", "absent")
    versions = oip.get_model_metadata("methods-pte")["versions"]
    assert set(versions) >= {method for method, _, _ in calls("methods-pte")}
    assert [each["version"] for each in oip.get_inference_statistics("methods-pte")["model_stats"]] == versions


@pytest.mark.parametrize(
    ("body", "words"),
    [
        ({"inputs": [AS_JSON | {"name": "y"}]}, 'no input "y"'),
        ({"inputs": [AS_JSON, AS_JSON]}, "twice"),
        ({"inputs": []}, "is missing"),
        ({"inputs": {"x": [1]}}, "list of objects"),
        ({"inputs": [AS_JSON | {"datatype": "FP64"}]}, "expected float32"),
        ({"inputs": [AS_JSON | {"datatype": "UINT32"}]}, "the datatypes are"),
        ({"inputs": [AS_JSON | {"data": [1]}]}, "elements"),
        ({"inputs": [AS_JSON | {"parameters": {"binary_data_size": 4}}]}, "either"),
        ({"inputs": [AS_JSON], "outputs": [{"name": "z"}]}, 'no output "z"'),
        ({"inputs": [AS_JSON], "outputs": [{"name": "output_0", "parameters": {"classification": "2"}}]}, "number of"),
        ({"inputs": [AS_JSON], "parameters": {"sequence_id": 7}}, "clone"),
    ],
)
def test_a_bad_request_says_why(http, body, words):
    answer = http.post("/v2/models/model/infer", json=body)
    assert (answer.status_code, words in answer.json()["error"]) == (400, True), answer.text


def test_statistics(oip):
    before = oip.get_inference_statistics("model")["model_stats"][0]
    oip.infer("model", [tensor("x", X)])
    with pytest.raises(InferenceServerException, match="expected float32"):
        oip.infer("model", [tensor("x", X.astype(np.int32))])
    after = next(each for each in oip.get_inference_statistics()["model_stats"] if each["name"] == "model")
    for key in ("success", "fail", "compute_infer"):
        assert after["inference_stats"][key]["count"] == before["inference_stats"][key]["count"] + 1


def test_the_repository_calls(oip, root):
    def states():
        return {model["name"]: model["state"] for model in oip.get_model_repository_index()}

    oip.unload_model("model")
    assert (states()["model"], oip.is_model_ready("model")) == ("UNAVAILABLE", False)
    shutil.copy(program("mlp-pt2"), root / "plain.pt2")
    for version, name in [(9, "cnn-pte"), (10, "mlp-pt2")]:
        shutil.copytree(program(name).parent, root / f"versioned/{version}")
    files = {"file:1/model.pt2": program("mlp-pt2").read_bytes()}
    for name, options in [("model", {}), ("plain", {}), ("versioned", {}), ("sent", {"config": "{}", "files": files})]:
        oip.load_model(name, **options)
        assert states()[name] == "READY"
        assert_same([oip.infer(name, [tensor("x", X)]).as_numpy("output_0")], Y)
    with pytest.raises(InferenceServerException, match="no program called 'absent'"):
        oip.load_model("absent")
