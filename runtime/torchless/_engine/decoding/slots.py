"""Where the KV caches of conversations lie.

The attention kernel takes the caches of a batch as one tensor, so those in use have a slot each in one block. The block
takes memory only where it has been written. A cache that loses its slot to another keeps a copy of its rows.
"""

from __future__ import annotations

import itertools
import mmap
import weakref
from collections.abc import Sequence

import numpy as np

from torchless._core.dtypes import FLOAT32, Array
from torchless._core.errors import OutOfMemoryError

_LEAST_CAPACITY = 1024
_MOST_SPARE_SLOTS = 16


class Block:
    """`tensors` has each cache of the model, as `[slots, heads, capacity, width]`."""

    def __init__(self, caches: Sequence[tuple[int, int]], num_slots: int, capacity: int) -> None:
        self.num_slots = num_slots
        self.capacity = capacity
        self.free = set(range(num_slots))
        sizes = [num_slots * heads * capacity * width * FLOAT32.itemsize for heads, width in caches]
        try:
            # numpy would ask for huge pages, and a first token would then take megabytes in every head.
            self._memory = mmap.mmap(-1, sum(sizes), mmap.MAP_PRIVATE)
        except OSError as error:
            raise OutOfMemoryError(f"there is no room for the caches of {num_slots} conversations") from error
        if hasattr(mmap, "MADV_NOHUGEPAGE"):
            self._memory.madvise(mmap.MADV_NOHUGEPAGE)
        self._offsets = [0, *itertools.accumulate(sizes[:-1])]
        self.tensors: list[Array] = [
            np.ndarray((num_slots, heads, capacity, width), FLOAT32, self._memory, offset)
            for (heads, width), offset in zip(caches, self._offsets, strict=True)
        ]

    def discard(self, slot: int, length: int) -> None:
        """Gives the pages of a slot's rows from `length` on back to the system."""
        for tensor, offset in zip(self.tensors, self._offsets, strict=True):
            slot_bytes, head_bytes, row_bytes, _ = tensor.strides
            for head in range(offset + slot * slot_bytes, offset + (slot + 1) * slot_bytes, head_bytes):
                first = -(-(head + length * row_bytes) // mmap.PAGESIZE)
                last = (head + head_bytes) // mmap.PAGESIZE
                if first < last:
                    self._memory.madvise(mmap.MADV_DONTNEED, first * mmap.PAGESIZE, (last - first) * mmap.PAGESIZE)


class Slot:
    """A place in a block, which is free again once this is dropped, on whichever thread."""

    def __init__(self, block: Block) -> None:
        self.block = block
        self.index = min(block.free.copy())
        block.free.remove(self.index)

    def __del__(self) -> None:
        self.block.discard(self.index, 0)
        self.block.free.add(self.index)


class History:
    """One conversation's keys and values: in a slot, or else as `saved` rows."""

    def __init__(self, saved: Sequence[Array] = ()) -> None:
        self.saved = saved
        self.slot: Slot | None = None
        self.length = saved[0].shape[1] if saved else 0
        self.last_used = 0

    def copy_rows(self, length: int) -> list[Array]:
        tensors = [tensor[self.slot.index] for tensor in self.slot.block.tensors] if self.slot else self.saved
        return [tensor[:, :length].copy() for tensor in tensors]

    def truncate(self, length: int) -> None:
        if length < self.length:
            self.length = length
            if self.slot:
                self.slot.block.discard(self.slot.index, length)
            else:
                self.saved = self.copy_rows(length)

    def move_out(self) -> None:
        self.saved = self.copy_rows(self.length)
        self.slot = None

    def move_in(self, block: Block) -> None:
        slot = Slot(block)
        for tensor, rows in zip(block.tensors, self.saved, strict=False):
            tensor[slot.index, :, : self.length] = rows
        self.slot = slot
        self.saved = ()


class Slots:
    """Keeps a block that is large enough. Slots that no step needs yet may span `spare_bytes` of address space."""

    def __init__(self, caches: Sequence[tuple[int, int]], context_length: int, spare_bytes: int) -> None:
        self._caches = caches
        self._context_length = context_length
        self._spare_bytes = spare_bytes
        self._block: Block | None = None
        self._residents: weakref.WeakSet[History] = weakref.WeakSet()
        self._clock = itertools.count(1)

    def bytes_for(self, length: int) -> int:
        """The rows of each head take whole pages."""
        pages = (heads * -(-length * width * FLOAT32.itemsize // mmap.PAGESIZE) for heads, width in self._caches)
        return sum(pages) * mmap.PAGESIZE

    def seat(self, histories: Sequence[History], length: int) -> Block:
        """Gives each history a slot with room for `length` tokens, all in the block that is returned."""
        block = self._block
        if block is None or block.capacity < length or block.num_slots < len(histories):
            block = self._grow(len(histories), length)
        now = next(self._clock)
        for history in histories:
            history.last_used = now
        for history in histories:
            if history.slot is None:
                self._make_room(block, now)
                if not block.free:  # another thread is still freeing the slot of a cache that it has dropped
                    self._block = None
                    return self.seat(histories, length)
                history.move_in(block)
                self._residents.add(history)
        return block

    def _make_room(self, block: Block, now: int) -> None:
        idle = [] if block.free else [history for history in self._residents if history.last_used < now]
        if idle:
            self._evict(min(idle, key=lambda history: history.last_used))

    def _evict(self, history: History) -> None:
        history.move_out()
        self._residents.discard(history)

    def _grow(self, count: int, length: int) -> Block:
        for history in list(self._residents):
            self._evict(history)
        capacity = min(max(_LEAST_CAPACITY, _power_of_two(length)), self._context_length)
        spare_slots = min(self._spare_bytes // self.bytes_for(capacity), _MOST_SPARE_SLOTS)
        self._block = Block(self._caches, max(_power_of_two(count), spare_slots), capacity)
        return self._block


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()
