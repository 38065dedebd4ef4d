"""Seeded bodies, well and badly formed."""

import json
import math
import subprocess
import sys
from contextlib import nullcontext
from unittest.mock import patch

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.programs import FIXTURES, program, tagged_calls
from tests.service.process import BIN, assert_answers_as, ready, upload
from torchless import InvalidArgumentError, inspect
from torchless_service._wire import json_text, tensors
from torchless_service._wire.dtypes import DTYPES
from torchless_service._wire.requests import decode_request
from torchless_service._wire.small_calls import decode_small_call

META = inspect(program("mlp-pt2"))["methods"]["forward"]
NUMBERS = st.one_of(st.integers(-3, 300), st.floats(), st.sampled_from([2**63, -(2**63), 10**400, 1e39, 65519.0, 2.0]))
LEAVES = st.one_of(NUMBERS, st.sampled_from([None, True, "NaN", "[", ":"]))
REGULAR = st.tuples(st.lists(st.integers(0, 3), min_size=1, max_size=3), st.lists(NUMBERS, min_size=1, max_size=3)).map(
    lambda pair: np.resize(np.array(pair[1], object), math.prod(pair[0])).reshape(pair[0]).tolist()
)
DATA = st.one_of(
    REGULAR, st.lists(REGULAR, max_size=3), st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3))
)


def in_chunks_of(size):
    """Has simdjson, where it is installed, take short lists for long ones."""
    return patch.object(json_text.large_json, "_CHUNK_BYTES", size) if json_text.HAS_SIMDJSON else nullcontext()


def without_simdjson():
    return patch.object(json_text, "HAS_SIMDJSON", False)


@settings(max_examples=600)
@given(data=DATA, dtype=st.sampled_from(list(DTYPES.values())), padding=st.sampled_from([0, 5000]))
def test_the_quick_parsers_agree_with_the_standard_one(data, dtype, padding):
    def outcome(parse):
        try:
            array = tensors.from_lists(parse(body)["inputs"][0]["data"], dtype, None)
        except InvalidArgumentError:
            return None
        return array.dtype, array.shape, array.tobytes()

    body = json.dumps({"inputs": [{"data": data}]}).encode() + b" " * padding
    assert outcome(json_text.parse_call) == outcome(json_text.parse_json)
    for variant in (in_chunks_of(4), without_simdjson()):
        with variant:
            assert outcome(json_text.parse_call) == outcome(json_text.parse_json)


@pytest.mark.parametrize("numbers", ["1,2,3,", ",1,2,3", "1,2,,3", "1, 2, 3 4", "1,2,3, ", "1,2,3,-"])
@pytest.mark.parametrize("piece", range(1, 7))
def test_a_long_list_that_is_not_json_is_refused_wherever_it_is_cut(numbers, piece):
    with in_chunks_of(piece), pytest.raises(InvalidArgumentError, match="not valid JSON"):
        json_text.parse_call(f'{{"inputs": [{{"data": [{numbers}]}}]}}'.ljust(5000).encode())


@pytest.mark.parametrize("call", [{"inputs": ["a: [1, 2, 3]"]}, {"inputs": [{"shape": [1, 2, 3]}]}, {"inputs": [1, 2]}])
def test_a_long_list_that_is_not_data_stays_as_it_is(call):
    with in_chunks_of(2):
        assert json_text.parse_call(json.dumps(call).ljust(5000).encode()) == call


@settings(max_examples=400)
@given(data=DATA, dtype=st.sampled_from(["float32", "int64", "int32"]), extra=st.sampled_from([0, 0, 0, 1, -2]))
def test_the_shortcut_takes_nothing_that_the_general_decoder_would_read_otherwise(data, dtype, extra):
    shape = [len(data) + extra] if isinstance(data, list) else []
    body = json.dumps({"inputs": [{"tag": "Tensor", "dtype": dtype, "shape": shape, "data": data}]}).encode()
    if (inputs := decode_small_call(body, META, is_oip=False)) is not None:
        [found], [wanted] = inputs, decode_request(body, META).inputs
        assert (found.dtype, found.shape, found.tobytes()) == (wanted.dtype, wanted.shape, wanted.tobytes())


@pytest.mark.parametrize("padding", [0, 5000])
@pytest.mark.parametrize("text", ['{"inputs": [], "inputs": []}', '{"inputs": [1, {"data": [1], "d\\u0061ta": [2]}]}'])
@pytest.mark.parametrize("variant", [nullcontext, without_simdjson])
def test_a_repeated_key_is_refused_at_any_size(text, padding, variant):
    with variant(), pytest.raises(InvalidArgumentError, match="twice"):
        json_text.parse_call(text.encode() + b" " * padding)


@pytest.mark.skipif(sys.version_info >= (3, 14), reason="pysimdjson has no wheel for this Python")
def test_a_large_tensor_is_read_straight_into_an_array():
    rows = np.arange(6000).reshape(2, 3, 1000) / 4
    assert np.array_equal(
        json_text.parse_call(json.dumps({"inputs": [rows.tolist()]}).encode())["inputs"][0].array, rows
    )


@pytest.fixture(scope="module")
def server():
    with ready("--demo", "--model-root", FIXTURES) as (process, client):
        upload(client, "/v1/modules/mlp", "mlp-pt2")
        yield client
        assert "Traceback" not in process.log()


def seeds():
    tensor = tagged_calls("mlp-pt2")[0]["inputs"][0]
    raw, shape = np.array(tensor["data"], np.float32).tobytes(), tensor["shape"]
    oip = {"name": "x", "datatype": "FP32", "shape": shape}
    for path, value, tail in [
        ("/v1/modules/mlp/forward", tensor, b""),
        ("/v1/modules/mlp/forward", {"dtype": "float32", "shape": shape, "nbytes": len(raw)}, raw),
        ("/v2/models/mlp/infer", oip | {"data": tensor["data"]}, b""),
        ("/v2/models/mlp/infer", oip | {"parameters": {"binary_data_size": len(raw)}}, raw),
    ]:
        yield from ((path, json.dumps({"inputs": [value]}).encode() + b" " * pad, tail) for pad in (0, 5000))


@settings(max_examples=400)
@given(
    seed=st.sampled_from(list(seeds())),
    edits=st.lists(st.tuples(st.integers(0, 150), st.integers(0, 6), st.sampled_from(list(b'[]{}",:-.e09\\\xff\0')))),
)
def test_a_mutated_call_is_answered_or_refused(server, seed, edits):
    path, text, tail = seed
    for at, length, byte in edits[:3]:
        text = text[:at] + bytes([byte]) + text[at + length :]
    headers = {"Inference-Header-Content-Length": str(len(text))} if tail else {}
    assert server.post(path, content=text + tail, headers=headers).status_code in (200, 400)


def test_schemathesis_finds_no_server_error_and_no_undocumented_answer(server, tmp_path):
    (tmp_path / "schemathesis.toml").write_text('[parameters]\n"path.method" = "forward"\n')
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = ["--seed=0", "--max-examples=12", "--phases=examples,coverage,fuzzing", "--generation-database=none"]
    command = [BIN / "schemathesis", "run", str(server.base_url.join("/openapi.json")), f"--checks={checks}", *options]
    ended = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, env={"NO_PROXY": "127.0.0.1"})
    assert ended.returncode == 0, ended.stdout[-6000:]
    upload(server, "/v1/modules/mlp", "mlp-pt2")  # it deletes handles that it has seen in answers
    assert_answers_as(server, "/v1/modules/mlp", "mlp-pt2")
