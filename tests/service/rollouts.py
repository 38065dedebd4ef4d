"""Versions of one model that can be told apart by their answers: version N adds N to its input."""

import numpy as np

from tests.programs import counting_program

CALL = {"inputs": [1, 0.0]}


def write_version(folder, number, step=None):
    (folder / str(number)).mkdir(parents=True, exist_ok=True)
    return counting_program(folder / str(number) / "model.onnx", step or number)


def put_version(client, tmp_path, number, handle="clf", **headers):
    path = write_version(tmp_path / "sent", number)
    files = {"program": (path.name, path.read_bytes())}
    return client.put(f"/v1/modules/{handle}/versions/{number}", files=files, headers=headers)


def answering(client, query="", handle="clf"):
    """The version that computed the answer. The header must agree."""
    answer = client.post(f"/v1/modules/{handle}/forward{query}", json=CALL)
    assert answer.status_code == 200, answer.text
    number = answer.json()["outputs"][0]["data"][0]
    assert answer.headers["torchless-version"] == f"{number:g}"
    return int(number)


def through_triton(protocol, client, version=""):
    """The same through `tritonclient.http` or `tritonclient.grpc`."""
    count = protocol.InferInput("count", [], "INT64").set_data_from_numpy(np.array(1))
    x = protocol.InferInput("x", [], "FP32").set_data_from_numpy(np.array(0, np.float32))
    result = client.infer("clf", [count, x], version)
    response = result.get_response()
    named = response["model_version"] if isinstance(response, dict) else response.model_version
    assert named == f"{result.as_numpy('y').item():g}"
    assert version in ("", named)
    return int(named)


def index(client, handle="clf"):
    rows = client.post("/v2/repository/index").json()
    return {int(row["version"]): (row["state"], row.get("reason")) for row in rows if row["name"] == handle}


def ready_versions(client, handle="clf"):
    return [number for number, (state, _) in index(client, handle).items() if state == "READY"]
