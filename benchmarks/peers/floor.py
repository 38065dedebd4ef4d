"""The least that a Python server can do: raw ASGI, no validation, and the model on the event loop."""

import os
import sys

import numpy as np
import onnxruntime
import orjson
import simdjson
import uvicorn

options = onnxruntime.SessionOptions()
options.intra_op_num_threads = 1
session = onnxruntime.InferenceSession(os.environ["ONNX_MODEL"], options, ["CPUExecutionProvider"])
parser = simdjson.Parser()


def infer(body: bytes, json_length: int) -> bytes:
    tensor = parser.parse(body[:json_length] if json_length else body)["inputs"][0]
    if json_length:
        array = np.frombuffer(body, np.float32, offset=json_length)
    else:
        array = np.frombuffer(tensor["data"].as_buffer(of_type="d")).astype(np.float32)
    (output,) = session.run(None, {"input": array.reshape(tensor["shape"].as_list())})
    answer = {"outputs": [{"name": "output", "datatype": "FP32", "shape": output.shape, "data": output.ravel()}]}
    return orjson.dumps(answer, option=orjson.OPT_SERIALIZE_NUMPY)


async def app(scope, receive, send) -> None:
    answer = b""
    if scope["method"] == "POST":
        messages = [await receive()]
        while messages[-1].get("more_body"):
            messages.append(await receive())
        if messages[-1]["type"] == "http.disconnect":
            return
        json_length = int(dict(scope["headers"]).get(b"inference-header-content-length", 0))
        answer = infer(b"".join(message["body"] for message in messages), json_length)
    await send({"type": "http.response.start", "status": 200, "headers": [(b"content-length", b"%d" % len(answer))]})
    await send({"type": "http.response.body", "body": answer})


uvicorn.run(app, host=sys.argv[1], port=int(sys.argv[2]), access_log=False, lifespan="off", proxy_headers=False)
