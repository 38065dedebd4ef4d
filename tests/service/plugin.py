"""The handlers that test_handlers.py serves."""

import os
import queue
import threading

import numpy as np
from starlette.responses import Response

from torchless import Error, InvalidArgumentError
from torchless_service import handler

started = threading.Semaphore(0)
may_go_on = threading.Event()
late_outcomes = queue.SimpleQueue()

ANSWERS = {
    "bytes": b"\xff\x00",
    "text": "déjà",
    "numbers": {np.int64(3): (np.float32(0.5), np.array([[np.nan, 1], [2, 3]]).T), "none": None},
    "response": Response(b"a,b", 201, {"X-Rows": "1"}, "text/csv"),
    "unknown": {1, 2},
}
FAILURES = {
    "refusal": InvalidArgumentError("too quiet"),
    "bug": KeyError("a secret"),
    "exit": SystemExit(3),
    "exhausted": StopIteration(),
}


@handler("mlp")
def forward(request):
    return request.run("mlp", np.array(request.json(), np.float32))[0]


@handler
def chain(request):
    left, right = np.array(request.json())
    total, _ = request.run("pair", right=right, left=left)
    return request.run("pair", total, right=right)[0]


@handler
def misnamed(request):
    return request.run("pair", left=np.ones(2), rite=np.ones(2))


@handler
def echo(request):
    if "language" in request.form:
        return {name: content.decode() for name, content in request.form.items()}
    return {"body": request.body.hex(), "query": request.query, "tag": request.headers.get("x-tag"), "pid": os.getpid()}


@handler
def answer(request):
    return ANSWERS[request.query["with"]]


@handler
def fail(request):
    raise FAILURES[request.query["with"]]


@handler
def linger(request):
    started.release()
    may_go_on.wait(60)
    try:
        outcome = forward(request)
    except Error as error:
        outcome = error
    late_outcomes.put(outcome)
    return outcome


@handler
def hang(request):
    threading.Event().wait()


@handler
def with_tasks(request):
    body = request.json()
    return {
        "vectors": request.embed("embedder", body["texts"]),
        "scores": request.rerank("reranker", body["query"], body["documents"]),
        "labels": request.classify("text-classifier", body["texts"][0]),
    }
