"""Answers that are encoded in pieces must be what one pass would have given."""

import io
import json

import ml_dtypes
import numpy as np
import orjson
import pytest
import safetensors.numpy

from torchless_service._wire import long_lists, responses, values
from torchless_service._wire.requests import NPY, SAFETENSORS

SIZE = 2 * values.PIECE_ELEMENTS + 1


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int64", "float16", ml_dtypes.bfloat16, "float32", "float64"])
def test_json_has_every_element(dtype):
    tensor = (np.arange(SIZE) % 201 / 2).astype(dtype)
    outputs = json.loads(responses.encode_json([tensor, "\0", tensor[::-1]]).content)["outputs"]
    assert outputs[1]["value"] == "\0"
    np.testing.assert_array_equal(np.array(outputs[0]["data"], dtype), tensor)
    np.testing.assert_array_equal(np.array(outputs[2]["data"], dtype), tensor[::-1])


def test_json_spells_what_is_not_finite_in_any_piece():
    tensor = np.zeros(SIZE, np.float32)
    tensor[[0, -1]] = -np.inf, np.nan
    data = json.loads(responses.encode_json([tensor]).content)["outputs"][0]["data"]
    assert data == ["-Infinity", *[0.0] * (SIZE - 2), "NaN"]


def test_no_call_that_holds_the_gil_writes_more_than_a_piece(monkeypatch):
    lengths = []
    dumps = orjson.dumps

    def measured(*arguments, **options):
        text = dumps(*arguments, **options)
        lengths.append(len(text))
        return text

    monkeypatch.setattr(orjson, "dumps", measured)
    responses.encode_json([np.zeros(10 * values.PIECE_ELEMENTS, np.int64)])
    assert max(lengths) == len("0,") * values.PIECE_ELEMENTS + 1


def test_the_size_of_json_is_known_before_it_is_written():
    tensors = [np.arange(10**6), np.random.default_rng(0).normal(size=(300, 1000)).astype(np.float32).T]
    assert long_lists.json_bytes(tensors) == pytest.approx(len(responses.encode_json(tensors).content), rel=0.02)


def test_binary_forms_have_every_byte(monkeypatch):
    monkeypatch.setattr(responses, "_PIECE_BYTES", 10)
    tensors = {"odd": np.arange(7, dtype=np.uint8), "wide": np.arange(60.0).reshape(6, 10).T, "none": np.ones((0, 2))}
    np.testing.assert_equal(safetensors.numpy.load(responses.encode_outputs(tensors, SAFETENSORS).content), tensors)
    npy = responses.encode_outputs({"wide": tensors["wide"]}, NPY).content
    np.testing.assert_array_equal(np.load(io.BytesIO(npy)), tensors["wide"])
