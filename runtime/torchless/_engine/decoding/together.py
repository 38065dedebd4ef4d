"""Runs the tokens of many conversations in one pass over the weights.

All but attention takes the tokens as one list. Attention takes them as `[slots, most tokens of a slot]`, with padding.
"""

import weakref
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from torchless._core.dtypes import INT32, INT64, Array
from torchless._core.errors import InvalidArgumentError
from torchless._core.manifest import FAILURE, SharedPass
from torchless._engine.decoding.backend import Segment
from torchless._engine.decoding.slots import Block, History, Slots
from torchless._engine.session import Binding, Session
from torchless._engine.target import Target

TOKENS = "tokens"
POSITIONS = "positions"
SELECTED = "selected"
"""The indices of the tokens whose logits are wanted."""
PADDED = "padded"
"""For each slot, the indices of its tokens."""
UNPADDED = "unpadded"
"""For each token, its index among the elements of `PADDED`."""
COUNTS = "counts"
"""How many tokens each slot has. The kernel leaves alone a slot that has none."""
LAST_POSITIONS = "last_positions"
LONGEST = "longest"
"""How many tokens the longest conversation has after the pass."""
LOGITS = "logits"

_MAX_TOKENS = 256  # in one pass; more would be no faster, and would take more memory
_MAX_PADDING = 256  # copying more rows than this in each layer takes longer than a second pass


def past(number: int) -> str:
    return f"past_{number}"


def present(number: int) -> str:
    return f"present_{number}"


def session_of(shared: SharedPass, folder: Path, target: Target) -> Session:
    """It is opened by its first run."""
    return Session(folder / str(shared.graph.file), target, shared.graph.turned_off, asleep=True)


@dataclass(frozen=True)
class _Piece:
    """As much of a segment as one pass takes."""

    slot: int
    start: int
    tokens: Sequence[int]
    num_logits: int
    results: list[Array]
    """The segment's logits so far."""


class Together:
    """A `Backend`. It keeps the caches of its conversations in slots."""

    def __init__(
        self,
        shared: SharedPass,
        context_length: int,
        session: Session,
        spare_bytes: int = 2**30,
    ) -> None:
        self._session = session
        self._checks = shared.graph.checks
        self._slots = Slots(shared.caches, context_length, spare_bytes)
        self._bindings: weakref.WeakKeyDictionary[Block, dict[tuple[int, int], Binding]] = weakref.WeakKeyDictionary()

    def new_memory(self) -> History:
        return History()

    def copy(self, memory: History, length: int) -> History:
        return History(memory.copy_rows(length))

    def truncate(self, memory: History, length: int) -> None:
        memory.truncate(length)

    def bytes_for(self, length: int) -> int:
        return self._slots.bytes_for(length)

    def run(self, segments: Sequence[Segment[History]], options: Any) -> list[Array]:
        lengths = [len(segment.past) + len(segment.tokens) for segment in segments]
        block = self._slots.seat([segment.memory for segment in segments], max(lengths))
        for segment, length in zip(segments, lengths, strict=True):
            segment.memory.length = length
        results: list[list[Array]] = [[] for _ in segments]
        for offset in range(0, max(len(segment.tokens) for segment in segments), _MAX_TOKENS):
            pairs = zip(segments, results, strict=True)
            pieces = [_piece(segment, offset, rows) for segment, rows in pairs if offset < len(segment.tokens)]
            for group in _passes(pieces, block.capacity):
                self._run_pass(block, group, options)
        return [rows[0] if len(rows) == 1 else np.concatenate(rows) for rows in results]

    def _run_pass(self, block: Block, pieces: Sequence[_Piece], options: Any) -> None:
        first = min(piece.slot for piece in pieces)
        stop = max(piece.slot for piece in pieces) + 1
        feed = _inputs(pieces, first, stop - first)
        logits, *failures = self._session.run_bound(self._binding(block, first, stop), feed, options)
        if failures and failures[0].min() < len(self._checks):
            raise InvalidArgumentError(self._checks[failures[0].min()])
        row = 0
        for piece in pieces:
            piece.results.append(logits[row : row + piece.num_logits])
            row += piece.num_logits

    def _binding(self, block: Block, first: int, stop: int) -> Binding:
        bindings = self._bindings.setdefault(block, {})
        if (first, stop) not in bindings:
            if len(bindings) >= 2 * block.num_slots:
                bindings.clear()
            buffers = {(past(n), present(n)): tensor[first:stop] for n, tensor in enumerate(block.tensors)}
            bindings[first, stop] = self._session.bind([LOGITS, FAILURE] if self._checks else [LOGITS], buffers)
        return bindings[first, stop]


def _piece(segment: Segment[History], offset: int, results: list[Array]) -> _Piece:
    assert segment.memory.slot is not None
    tokens = segment.tokens[offset : offset + _MAX_TOKENS]
    num_later = len(segment.tokens) - offset - len(tokens)
    num_logits = min(max(segment.num_logits - num_later, 0), len(tokens))
    return _Piece(segment.memory.slot.index, len(segment.past) + offset, tokens, num_logits, results)


def _passes(pieces: Sequence[_Piece], capacity: int) -> Iterator[list[_Piece]]:
    """Groups pieces of similar lengths. Usually all of them make one group."""
    group: list[_Piece] = []
    for piece in sorted(pieces, key=lambda piece: len(piece.tokens)):
        if group and len(piece.tokens) > 1:
            slots = [member.slot for member in (*group, piece)]
            count = sum(len(member.tokens) for member in (*group, piece))
            padding = (max(slots) + 1 - min(slots)) * len(piece.tokens) - count
            # The kernel writes a slot's padding into its cache too.
            overflows = any(member.start + len(piece.tokens) > capacity for member in group)
            if overflows or padding > _MAX_PADDING or count > _MAX_TOKENS:
                yield group
                group = []
        group.append(piece)
    yield group


def _inputs(pieces: Sequence[_Piece], first_slot: int, num_slots: int) -> dict[str, Array]:
    width = max(len(piece.tokens) for piece in pieces)
    lists: dict[str, list[int]] = {TOKENS: [], POSITIONS: [], SELECTED: [], UNPADDED: []}
    counts = np.zeros(num_slots, INT32)
    last_positions = np.zeros(num_slots, INT32)
    for piece in pieces:
        slot = piece.slot - first_slot
        count = len(piece.tokens)
        lists[TOKENS] += piece.tokens
        lists[POSITIONS] += range(piece.start, piece.start + count)
        lists[SELECTED] += range(len(lists[TOKENS]) - piece.num_logits, len(lists[TOKENS]))
        lists[UNPADDED] += range(slot * width, slot * width + count)
        counts[slot] = count
        last_positions[slot] = piece.start + count - 1
    feed = {name: np.array(values, INT64) for name, values in lists.items()}
    padded = np.zeros(num_slots * width, INT64)
    padded[feed[UNPADDED]] = np.arange(len(lists[TOKENS]))
    feed[PADDED] = padded.reshape(num_slots, width)
    feed[COUNTS] = counts
    feed[LAST_POSITIONS] = last_positions
    feed[LONGEST] = np.array(max(lists[POSITIONS]) + 1, INT32)
    return feed
