"""The compiler's child process, whatever a file makes it do."""

import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import psutil
import pytest

import torchless
from tests.programs import load
from torchless._compiler import worker
from torchless._engine.jobs import Job

linux = pytest.mark.skipif(sys.platform != "linux", reason="only Linux has these means")


@linux
def test_it_is_the_first_to_be_killed_when_memory_runs_out(empty_cache):
    before = set(psutil.Process().children())
    with torchless.Compiler() as compiler:
        load("logarithm-pt2", compiler=compiler)
        (child,) = set(psutil.Process().children()) - before
        assert Path(f"/proc/{child.pid}/oom_score_adj").read_text() == "1000\n"


@linux
def test_it_dies_with_its_parent_in_the_middle_of_a_job(tmp_path):
    """The job reads a manifest that is a named pipe, and so never ends."""
    os.mkfifo(pipe := tmp_path / "manifest")
    code = f"""
import pathlib, torchless
from torchless._api.compilers import job_runner
from torchless._engine.jobs import TryOut
job_runner(torchless.Compiler()).run(TryOut(pathlib.Path({str(tmp_path)!r}), None))
"""
    parent = subprocess.Popen([sys.executable, "-c", code], stdout=subprocess.PIPE)
    with parent, pipe.open("wb"):  # which waits for the job to begin
        parent.kill()
        assert parent.communicate(timeout=30) == (b"", None)  # the child has the same standard output


@pytest.mark.parametrize(("error", "code"), [(MemoryError, "OutOfResources"), (AssertionError, "Internal")])
def test_any_failure_is_a_load_error(error, code, monkeypatch):
    def fail(_):
        raise error

    monkeypatch.setattr(worker, "perform", fail)
    outcome = worker._outcome(Job())
    assert isinstance(outcome, torchless.LoadError)
    assert outcome.code == code


@linux
def test_a_job_cannot_allocate_far_past_its_limit(monkeypatch):
    monkeypatch.setattr(worker, "perform", lambda _: np.empty(2**31, np.uint8).size)
    limited = Job()
    limited.max_bytes = 2**20
    assert worker._outcome(limited).code == "OutOfResources"
    assert worker._outcome(Job()) == 2**31
