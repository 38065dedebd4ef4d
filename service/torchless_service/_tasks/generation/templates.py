"""A model's chat template, which turns messages into a prompt as transformers' `apply_chat_template` does."""

import json
import signal
import subprocess
import sys
import threading
import weakref
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

import torchless
from torchless_service._host.settings import MB

_WORKER = Path(__file__).with_name("template_worker.py")
_MAX_BYTES = 512 * MB
_MAX_CPU_S = 2.0


class TemplateError(torchless.LoadError):
    """The template is at fault, and not the chat."""

    code = "InvalidProgram"


class ChatTemplate:
    """Renders one chat at a time, from any thread, in a process of its own. A process that has died is replaced."""

    def __init__(self, source: str, special_tokens: Mapping[str, str]) -> None:
        """Raises TemplateError if the template does not compile."""
        self._source = source
        self._special_tokens = special_tokens
        self._lock = threading.Lock()
        self._worker = _Worker(source)
        self._ask({})

    def render(self, messages: list[dict[str, str]], extra: Mapping[str, Any], max_characters: int) -> str:
        """A prompt that is too long is cut one character past `max_characters`."""
        fixed = {"messages": messages, "tools": None, "documents": None, "add_generation_prompt": True}
        for name in fixed.keys() & extra.keys():
            raise torchless.InvalidArgumentError(f"'chat_template_kwargs' may not set {name!r}")
        text = self._ask({"variables": {**self._special_tokens, **extra, **fixed}, "max_characters": max_characters})
        if not text:
            raise TemplateError("the chat template failed: it gave no text for these messages")
        return text

    def _ask(self, job: dict[str, Any]) -> str:
        with self._lock:
            if self._worker.has_ended():
                self._worker = _Worker(self._source)
            answer = self._worker.ask(job)
        if "refusal" in answer:
            raise torchless.InvalidArgumentError(f"the chat template refuses these messages: {answer['refusal']}")
        if "failure" in answer:
            raise TemplateError(f"the chat template failed: {answer['failure']}")
        return answer["text"]


class _Worker:
    """The process ends when this is collected, or when the server dies."""

    def __init__(self, source: str) -> None:
        # -P keeps this folder's modules from hiding libraries. Its own session keeps a terminal's Ctrl-C from it.
        command = [sys.executable, "-P", str(_WORKER), str(_MAX_BYTES), str(_MAX_CPU_S)]
        self._process = subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, start_new_session=True)
        weakref.finalize(self, _end, self._process)
        self._send(source)

    def has_ended(self) -> bool:
        return self._process.poll() is not None

    def ask(self, job: dict[str, Any]) -> dict[str, str]:
        self._send(job)
        line = cast("IO[bytes]", self._process.stdout).readline()
        if line.endswith(b"\n"):
            return cast("dict[str, str]", json.loads(line))
        status = self._process.wait()
        if status == -signal.SIGPROF:
            return {"failure": f"it ran for over {_MAX_CPU_S:g} s"}
        return {"failure": f"its process ended with the status {status}"}

    def _send(self, value: object) -> None:
        pipe = cast("IO[bytes]", self._process.stdin)
        with suppress(BrokenPipeError):  # the missing answer reports it
            pipe.write(json.dumps(value).encode() + b"\n")
            pipe.flush()


def _end(process: "subprocess.Popen[bytes]") -> None:
    with suppress(BrokenPipeError), process:
        process.kill()
