"""Runs conversations one after another, through the program's own `forward`."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from torchless._core.dtypes import DTYPES, FLOAT32, Array
from torchless._core.errors import InvalidArgumentError
from torchless._core.signature import Value
from torchless._engine.decoding.backend import Segment
from torchless._engine.decoding.convention import METHOD, Convention
from torchless._engine.executable import Executable, Instance
from torchless._engine.jobs import JobRunner

_MAX_CHUNK = 128  # a call computes logits for all its tokens, which for a long prompt would take gigabytes
_MIN_TOKENS = 2  # an export's varying size often starts here
_MAX_PADDING = 128


@dataclass
class State:
    instance: Instance | None = None
    length: int = 0
    """How many of the conversation's tokens the instance has. The next step feeds it those that it lacks."""


class Turns:
    """A `Backend` that gives each conversation state of its own.

    With `can_rewind`, feeding a position again replaces it. Other state, such as a ring buffer's, is made anew.
    """

    def __init__(self, executable: Executable, jobs: JobRunner, convention: Convention, can_rewind: bool) -> None:
        self._executable = executable
        self._jobs = jobs
        self._convention = convention
        self._can_rewind = can_rewind

    def new_memory(self) -> State:
        return State()

    def copy(self, memory: State, length: int) -> State:
        return State()

    def truncate(self, memory: State, length: int) -> None:
        if length >= memory.length:
            return
        if self._can_rewind and length:
            memory.length = length
        else:
            memory.instance = None
            memory.length = 0

    def bytes_for(self, length: int) -> int:
        state = self._executable.manifest.state if length else ()
        return sum(math.prod(stored.shape) * DTYPES[stored.dtype].itemsize for stored in state)

    def run(self, segments: Sequence[Segment[State]], options: Any) -> list[Array]:
        return [self._run(segment, options) for segment in segments]

    def _run(self, segment: Segment[State], options: Any) -> Array:
        convention = self._convention
        state = segment.memory
        state.instance = state.instance or self._executable.instantiate(self._jobs)
        text = [*segment.past, *segment.tokens]
        first_wanted = len(text) - segment.num_logits
        rows = [np.empty((0, convention.vocabulary_size or 0), FLOAT32)]
        while state.length < len(text):
            start = state.length
            stop = min(len(text), start + min(convention.max_tokens or _MAX_CHUNK, _MAX_CHUNK))
            if convention.gives_last_logits_only:
                stop = min(stop, max(first_wanted, start) + 1)
            logits = _logits(state.instance.run(METHOD, convention.arguments(text[start:stop], start), options))
            state.length = stop
            if stop > first_wanted:
                rows.append(logits[max(first_wanted, start) - stop :])
        return np.concatenate(rows[1:] or rows)


class Uncached:
    """A `Backend` for a model with no cache, which reads the whole text for every token."""

    def __init__(self, instance: Instance, convention: Convention) -> None:
        self._instance = instance
        self._convention = convention

    def new_memory(self) -> None:
        return None

    def copy(self, memory: None, length: int) -> None:
        return None

    def truncate(self, memory: None, length: int) -> None:
        pass

    def bytes_for(self, length: int) -> int:
        return 0

    def run(self, segments: Sequence[Segment[None]], options: Any) -> list[Array]:
        return [self._run([*segment.past, *segment.tokens], segment.num_logits, options) for segment in segments]

    def _run(self, text: Sequence[int], num_logits: int, options: Any) -> Array:
        convention = self._convention
        if not num_logits:
            return np.empty((0, convention.vocabulary_size or 0), FLOAT32)
        if convention.gives_last_logits_only and num_logits > 1:
            lengths = range(len(text) - num_logits + 1, len(text) + 1)
            return np.concatenate([self._run(text[:length], 1, options) for length in lengths])
        padding = self._padded_length(len(text)) - len(text)
        logits = _logits(self._instance.run(METHOD, convention.arguments(text, 0, padding), options))
        stop = len(logits) - padding
        if stop < num_logits:
            raise InvalidArgumentError(f"{METHOD} gave logits for {len(logits)} of {len(text) + padding} tokens")
        return logits[stop - num_logits : stop].copy()

    def _padded_length(self, length: int) -> int:
        """The shortest call that holds `length` tokens and that the export allows."""
        convention = self._convention
        if convention.fixed_tokens or convention.gives_last_logits_only:
            return convention.fixed_tokens or length
        least = max(length, _MIN_TOKENS)
        return next(filter(convention.allows, range(least, least + _MAX_PADDING)), least)


def _logits(outputs: Sequence[Value]) -> Array:
    """The first output, with a row for each token that it covers."""
    logits = outputs[0] if outputs else None
    if not isinstance(logits, np.ndarray) or logits.ndim < 2:
        raise InvalidArgumentError(f"the first output of {METHOD} is not logits")
    return logits.reshape(-1, logits.shape[-1]).astype(FLOAT32, copy=False)
