"""An answer in OpenAI's form, whole or as server-sent events. It is encoded on the thread that generates it."""

import secrets
import time
from collections import deque
from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from torchless_service._tasks.generation.requests import ChatRequest, GenerationRequest


class Candidate(NamedTuple):
    content: bytes
    logprob: float

    @property
    def text(self) -> str:
        return self.content.decode(errors="backslashreplace")


class ScoredToken(NamedTuple):
    chosen: Candidate
    alternatives: Sequence[Candidate]
    start: int
    """Where its characters start in the answer's text."""
    end: int


class Usage(NamedTuple):
    prompt_tokens: int
    cached_tokens: int
    completion_tokens: int


def event(data: bytes) -> bytes:
    return b"data: %b\n\n" % data


class Answer:
    def __init__(self, request: GenerationRequest) -> None:
        self.is_streamed = request.stream
        self.chunks: deque[bytes] = deque()
        """What is ready to be sent. It grows no longer than the answer, so generation never waits for its reader."""
        self._is_chat = isinstance(request, ChatRequest)
        self._has_logprobs = request.alternatives is not None
        self._streams_usage = request.stream and request.stream_options.include_usage
        self._has_begun = False
        self._texts: list[str] = []
        self._scored: list[ScoredToken] = []
        kind = "chat.completion.chunk" if request.stream else "chat.completion"
        self._head: dict[str, Any] = {
            "id": f"{'chatcmpl' if self._is_chat else 'cmpl'}-{secrets.token_hex(12)}",
            "object": kind if self._is_chat else "text_completion",
            "created": int(time.time()),
            "model": request.model,
        }
        if self._streams_usage:
            self._head["usage"] = None

    def add(self, text: str, scored: Sequence[ScoredToken]) -> None:
        if not self.is_streamed:
            self._texts.append(text)
            self._scored += scored
            return
        if self._is_chat and not self._has_begun:
            self._emit(choices=[self._choice("", ()) | {"delta": {"role": "assistant", "content": ""}}])
        self._has_begun = True
        if text or scored:
            self._emit(choices=[self._choice(text, scored)])

    def finish(self, reason: str, usage: Usage) -> None:
        counts = {
            "prompt_tokens": usage.prompt_tokens,
            "completion_tokens": usage.completion_tokens,
            "total_tokens": usage.prompt_tokens + usage.completion_tokens,
            "prompt_tokens_details": {"cached_tokens": usage.cached_tokens},
        }
        if not self.is_streamed:
            self._emit(choices=[self._choice("".join(self._texts), self._scored, reason)], usage=counts)
            return
        self._emit(choices=[self._choice("", (), reason)])
        if self._streams_usage:
            self._emit(choices=[], usage=counts)
        self.chunks.append(event(b"[DONE]"))

    def take(self) -> bytes:
        return b"".join([self.chunks.popleft() for _ in range(len(self.chunks))])

    def _emit(self, **fields: Any) -> None:
        data = msgspec.json.encode(self._head | fields)
        self.chunks.append(event(_on_one_line(data)) if self.is_streamed else data)

    def _choice(self, text: str, scored: Sequence[ScoredToken], reason: str | None = None) -> dict[str, Any]:
        choice: dict[str, Any] = {"index": 0, "logprobs": None, "finish_reason": reason}
        if scored or (self._has_logprobs and not self.is_streamed):
            choice["logprobs"] = _chat_logprobs(scored) if self._is_chat else _completion_logprobs(scored)
        if not self._is_chat:
            return choice | {"text": text}
        if self.is_streamed:
            return choice | {"delta": {} if reason else {"content": text}}
        return choice | {"message": {"role": "assistant", "content": text, "refusal": None}}


def _on_one_line(data: bytes) -> bytes:
    """JSON leaves these three characters as they are, and a client that uses `str.splitlines` would break at them."""
    if not data.isascii():
        for character in "\x85\u2028\u2029":
            data = data.replace(character.encode(), b"\\u%04x" % ord(character))
    return data


def _chat_logprobs(scored: Sequence[ScoredToken]) -> dict[str, Any]:
    def describe(candidate: Candidate) -> dict[str, Any]:
        return {"token": candidate.text, "logprob": candidate.logprob, "bytes": list(candidate.content)}

    content = [describe(token.chosen) | {"top_logprobs": [*map(describe, token.alternatives)]} for token in scored]
    return {"content": content, "refusal": None}


def _completion_logprobs(scored: Sequence[ScoredToken]) -> dict[str, Any]:
    return {
        "tokens": [token.chosen.text for token in scored],
        "token_logprobs": [token.chosen.logprob for token in scored],
        "top_logprobs": [{one.text: one.logprob for one in (*token.alternatives, token.chosen)} for token in scored],
        "text_offset": [token.start for token in scored],
    }
