import gzip
import io

import numpy as np
import pytest

from tests.programs import FIXTURES, program

IMAGES = FIXTURES / "tasks/images"


def npz(save):
    file = io.BytesIO()
    save(file, x=np.ones((1, 3), np.float32))
    return file.getvalue()


BODIES = {
    "jpeg": ({"content": (IMAGES / "wide.jpg").read_bytes()}, "a JPEG image", "/predictions/"),
    "png": ({"content": (IMAGES / "tall.png").read_bytes()}, "a PNG image", "/predictions/"),
    "webp": ({"content": (IMAGES / "wide.webp").read_bytes()}, "a WebP image", "/predictions/"),
    "npz": ({"content": npz(np.savez)}, ".npz", "safetensors"),
    "compressed npz": ({"content": npz(np.savez_compressed)}, ".npz", "safetensors"),
    "npz labelled npy": ({"content": npz(np.savez), "headers": {"Content-Type": "application/x-npy"}}, ".npz", ".npy"),
    "program": ({"content": program("mlp-pt2").read_bytes()}, "a zip archive", "/v1/modules"),
    "upload": ({"files": {"data": ("cat.jpg", (IMAGES / "wide.jpg").read_bytes())}}, "a form upload", "--data-binary"),
    "fields": ({"data": {"inputs": "[[1, 2, 3]]"}}, "a form", "--data-binary"),
    "gzip": ({"content": gzip.compress(b'{"inputs": [[[1, 2, 3]]]}')}, "gzip", "Content-Encoding: gzip"),
    "raw floats": ({"content": np.full(3, 0.3, np.float32).tobytes()}, "binary data", "JSON"),
}


def test_a_body_of_another_kind_is_named_with_where_it_should_go(client, served):
    url = served("mlp-pt2")
    for route in (f"{url}/forward", f"/v2/models/{url.rpartition('/')[2]}/infer"):
        for name, (request, kind, advice) in BODIES.items():
            answer = client.post(route, **request)
            assert answer.status_code == 400, name
            assert kind in answer.json()["error"], name
            assert advice in answer.json()["error"], name
            assert "codec" not in answer.text, name


@pytest.mark.parametrize("header_length", [0x8B1F, 0x3D61])
def test_safetensors_whose_length_looks_like_another_kind_are_still_read(client, served, header_length):
    header = b'{"x": {"dtype": "F32", "shape": [1, 3], "data_offsets": [0, 12]}}'.ljust(header_length)
    body = header_length.to_bytes(8, "little") + header + bytes(12)
    assert client.post(f"{served('mlp-pt2')}/forward", content=body).status_code == 200
