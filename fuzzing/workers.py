"""Runs PyTorch and torchless in a child process, so that a crash or a hang is an outcome like any other."""

import gc
import multiprocessing
import os
import tempfile
import traceback
import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from fuzzing.outcomes import Outcome, Verdict
from fuzzing.program import Program

_TIMEOUT_S = 300
_EXIT_TIMEOUT_S = 5
_REQUESTS_PER_PROCESS = 2000
"""The exporters leak memory, so a process is replaced after this many."""

_EXPORTER_DIED = Outcome(Verdict.NOT_EXPORTED)

# New processes are forked from one that has imported PyTorch already, which saves many seconds after each crash.
_CONTEXT = multiprocessing.get_context("forkserver")
_CONTEXT.set_forkserver_preload(["fuzzing.checking", "fuzzing.generating", "torch._dynamo"])


class Worker:
    """One child process at a time. It is for one thread, which must close it."""

    def __init__(self) -> None:
        self._start()

    def generate(self, seed: int) -> Program:
        program = self._request("generate", seed)
        if not isinstance(program, Program):
            raise RuntimeError(f"the program of seed {seed} could not be made: {program.detail}")
        return program

    def check(self, program: Program, format: str) -> Outcome:
        with tempfile.TemporaryDirectory(prefix="torchless-fuzzing-") as folder:
            outcome: Outcome = self._request("check", program, format, Path(folder))
        return outcome

    def close(self) -> None:
        self._connection.close()
        self._process.join(_EXIT_TIMEOUT_S)
        self._process.kill()
        self._process.join()

    def _start(self) -> None:
        self._connection, theirs = _CONTEXT.Pipe()
        self._process = _CONTEXT.Process(target=_serve, args=(theirs,), daemon=True)
        self._process.start()
        theirs.close()
        self._requests = 0

    def _request(self, *request: object) -> Any:
        if self._requests == _REQUESTS_PER_PROCESS:
            self.close()
            self._start()
        self._requests += 1
        self._connection.send(request)
        if_it_dies = _EXPORTER_DIED
        try:
            while self._connection.poll(_TIMEOUT_S):
                kind, message = self._connection.recv()
                if kind == "reply":
                    return message
                if kind == "error":
                    raise RuntimeError("the fuzzer itself failed") from message
                if_it_dies = message
            reason = f"no answer in {_TIMEOUT_S} s"
        except EOFError:
            self._process.join()
            reason = f"the process ended with code {self._process.exitcode}"
        self.close()
        self._start()
        return replace(if_it_dies, detail=f"{reason} {if_it_dies.detail}".strip())


def _serve(connection: Connection) -> None:
    # These are imported here so that the parent process does not load PyTorch.
    import torch

    from fuzzing.checking import check
    from fuzzing.generating import generate

    @contextmanager
    def watch(outcome: Outcome) -> Iterator[None]:
        connection.send(("watch", outcome))
        try:
            yield
        finally:
            connection.send(("watch", _EXPORTER_DIED))

    # The exporters print whole graphs when they fail, from C++ as well as from Python.
    silence = os.open(os.devnull, os.O_WRONLY)
    os.dup2(silence, 1)
    os.dup2(silence, 2)
    warnings.simplefilter("ignore")
    torch.set_num_threads(1)
    while True:
        try:
            kind, *arguments = connection.recv()
        except EOFError:
            return
        try:
            connection.send(("reply", generate(*arguments) if kind == "generate" else check(*arguments, watch)))
        except Exception as error:
            error.add_note(traceback.format_exc())
            connection.send(("error", error))
        # Without this, the collector's passes over PyTorch's millions of objects take much of the time.
        gc.collect()
        gc.freeze()
