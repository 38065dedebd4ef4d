"""What calls have compiled, on a real server."""

import json
import os

import psutil

from tests.programs import FIXTURES, program, tagged_calls
from tests.service.process import begin, children, eventually, finish, ready, upload

MOBILE = "/v1/modules/methods/forward"


def test_a_call_that_is_stopped_ends_its_compiling_and_holds_up_no_other(empty_cache):
    def call_with(size):
        return begin(client, MOBILE, json.dumps({"inputs": [[1.0] * size]}))

    def new_run():
        inputs = tagged_calls("mlp-pt2")[0]["inputs"]
        run = client.post("/v1/modules/model/methods/forward/runs", json={"inputs": inputs}).json()["run"]
        return f"/v1/modules/model/runs/{run}/step"

    with ready(program("mlp-pt2"), FIXTURES / "mobile/methods.ptl") as (process, client):
        assert finish(call_with(2))[0] == 200
        # The job that cuts a method into steps begins by reading the manifest, and never ends if that is a pipe.
        (manifest,) = [path for path in empty_cache.glob("*/manifest") if (path.parent / "method-0.onnx").exists()]
        kept = manifest.rename(manifest.with_name("kept"))
        os.mkfifo(manifest)
        workers = children(process, "_compiler.worker")
        stepping = begin(client, new_run())
        with manifest.open("wb"):  # which waits for the job to begin
            assert finish(call_with(3))[1]["outputs"][0]["data"] == [2, 2, 2]
            assert upload(client, "/v1/modules/other", "logarithm-pt2").status_code == 201
            stepping.close()
            eventually(lambda: not all(psutil.pid_exists(worker.pid) for worker in workers))
        kept.replace(manifest)
        assert client.post(new_run()).json()["steps_taken"] == 1


def test_a_deadline_ends_a_first_step_and_spares_a_child_that_is_still_starting(empty_cache):
    with ready(program("mlp-pt2"), "--call-timeout=0.5") as (process, client):
        inputs = tagged_calls("mlp-pt2")[0]["inputs"]
        run = client.post("/v1/modules/model/methods/forward/runs", json={"inputs": inputs}).json()["run"]
        step = f"/v1/modules/model/runs/{run}/step"
        (for_loads,) = children(process, "_compiler.worker")
        waiting = begin(client, step)
        (child,) = eventually(lambda: set(children(process, "_compiler.worker")) - {for_loads})
        child.suspend()
        try:
            assert finish(waiting)[0] == 504
        finally:
            child.resume()
        eventually(lambda: client.delete(step.removesuffix("/step")).status_code == 204)
        assert child.is_running()
