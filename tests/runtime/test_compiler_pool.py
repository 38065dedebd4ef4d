"""How the children that compile for calls are shared out."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

import torchless
from tests.service.process import eventually
from torchless._core import machine
from torchless._engine import compiler_pool
from torchless._engine.compiler_pool import MAX_CHILDREN, CompilerPool


class Child:
    """Its jobs are events, and each lasts until it is set."""

    is_ready = True
    is_closed = False

    def run(self, job, options):
        job.wait(60)

    def close(self):
        self.is_closed = True


@pytest.mark.parametrize(
    ("programs", "headroom", "expected"),
    [("aaaaaa", None, 1), ("aaabbb", 10**9, 2), ("abcdef", None, MAX_CHILDREN), ("abcdef", 10**8, 1)],
)
def test_each_program_has_one_child_up_to_a_limit_and_spare_ones_exit(programs, headroom, expected, monkeypatch):
    monkeypatch.setattr(machine, "memory_headroom", lambda: headroom)
    monkeypatch.setattr(compiler_pool, "_PATIENCE_S", 0)
    monkeypatch.setattr(compiler_pool, "_IDLE_S", 0.05)
    made = []
    pool = CompilerPool(lambda: made.append(Child()) or made[-1])
    job = threading.Event()
    stop = torchless.Stop()
    with ThreadPoolExecutor(len(programs)) as threads:
        runs = [threads.submit(pool.run, job, program, stop._options) for program in programs]
        eventually(lambda: len(made) >= expected)
        stop.set()
        eventually(lambda: sum(run.done() for run in runs) == len(programs) - expected)
        job.set()
    assert [run.exception() for run in runs].count(None) == len(made) == expected
    eventually(lambda: [child.is_closed for child in made].count(False) == 1)
