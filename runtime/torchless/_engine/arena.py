"""One bounded arena for the memory that onnxruntime allocates on the CPU, in place of an unbounded one a session."""

import ctypes
import mmap
import re
import threading
from contextlib import suppress
from typing import Any

import numpy as np
import onnxruntime

from torchless._core.errors import Error, InvalidArgumentError, OutOfMemoryError
from torchless._engine.target import Target

_CPU_ARENA = onnxruntime.OrtMemoryInfo(
    "Cpu", onnxruntime.OrtAllocatorType.ORT_ARENA_ALLOCATOR, 0, onnxruntime.OrtMemType.DEFAULT
)
# An arena does not check its limit when it is asked for weights, and once it has passed the limit it enforces none.
# Sessions take their weights from a read-only allocator if there is one, and Python has no name for that type.
_READ_ONLY_ALLOCATOR = onnxruntime.OrtAllocatorType(2)
_WEIGHTS = onnxruntime.OrtMemoryInfo.create_v2(
    "Weights",
    onnxruntime.OrtMemoryInfoDeviceType.CPU,
    0,
    0,
    onnxruntime.OrtDeviceMemoryType.DEFAULT,
    0,
    _READ_ONLY_ALLOCATOR,
)
# The arena has no statistics in Python, but it says how full it is when it refuses an allocation.
_REFUSAL = re.compile(r"Available memory of (?P<available>\d+) is smaller than requested bytes of (?P<requested>\d+)")
_IMPOSSIBLE_BYTES = 2**60
_MIN_REGION_BYTES = 2**20
_MAX_REGION_BYTES = 2**25
_IDENTITY_MODEL = (  # y = Identity(x) for a float tensor of any shape, in ONNX's encoding
    b'\x08\x08:+\n\x10\n\x01x\x12\x01y"\x08Identity\x12\x01g'
    b"Z\t\n\x01x\x12\x04\n\x02\x08\x01b\t\n\x01y\x12\x04\n\x02\x08\x01B\x02\x10\r"
)

_max_bytes: int | None = None


class ArenaFullError(OutOfMemoryError):
    is_temporary = True

    def __init__(self, requested_bytes: int) -> None:
        super().__init__(f"there is not enough memory for a tensor of {requested_bytes:,} bytes")
        self.requested_bytes = requested_bytes


class Arena:
    """Bounds the tensors of this process's running calls on the CPU.

    Make it once, before the first load and after `share_threads`. It cannot be undone. A call that would pass
    `max_bytes` fails before it allocates, with the code `MemoryAllocationFailed`. Modules then load asleep, so that
    their size can be read before they take it. Weights and state lie outside the arena, and `trim` can make them
    count against it. Thread-safe.
    """

    def __init__(self, max_bytes: int) -> None:
        global _max_bytes
        if max_bytes < 1:
            raise InvalidArgumentError(f"max_bytes must be at least 1, not {max_bytes}")
        self._max_bytes = max_bytes
        # Regions grow in powers of two, so with a size that is one too, each piece of ballast fills a region.
        self._region_bytes = min(max(2 ** (max_bytes // 64).bit_length(), _MIN_REGION_BYTES), _MAX_REGION_BYTES)
        self._ballast: list[Any] = []
        """Allocations that are never written to, and so take the arena's room but not the machine's."""
        self._lock = threading.Lock()
        sizes = {
            "max_mem": max_bytes,
            "initial_chunk_size_bytes": _MIN_REGION_BYTES,
            "initial_growth_chunk_size_bytes": self._region_bytes,
            "max_power_of_two_extend_bytes": self._region_bytes,
        }
        onnxruntime.create_and_register_allocator(_CPU_ARENA, onnxruntime.OrtArenaCfg(sizes))
        onnxruntime.create_and_register_allocator(_WEIGHTS, None)  # second, or `_allocate` would find it first
        _max_bytes = max_bytes
        _allocate(1)  # the first region is never given back, so it must be a small one
        options = Target.of(None, 1).session_options()
        attach(options)
        self._shrinker = onnxruntime.InferenceSession(_IDENTITY_MODEL, options, ["CPUExecutionProvider"])

    @staticmethod
    def requested_bytes(error: Error) -> int | None:
        """The size of the allocation that the arena refused, if that is why a call failed."""
        return error.requested_bytes if isinstance(error, ArenaFullError) else None

    def taken_bytes(self) -> int:
        """What the arena has taken from the system, in use or kept for reuse."""
        with self._lock:
            return self._max_bytes - _available_bytes() - len(self._ballast) * self._region_bytes

    def trim(self, set_aside: int = 0) -> None:
        """Gives back what no call is using, and lowers the bound by about `set_aside` bytes until the next trim."""
        pieces = min(set_aside, self._max_bytes) // self._region_bytes
        with self._lock:
            del self._ballast[pieces:]  # the rest stays, or a running call could take its room meanwhile
            options = onnxruntime.RunOptions()  # only the end of a run can shrink an arena
            options.add_run_config_entry("memory.enable_memory_arena_shrinkage", "cpu:0")
            self._shrinker.run(None, {"x": np.zeros(0, np.float32)}, options)  # a full arena has room for no more
            with suppress(RuntimeError):  # running calls have the rest
                self._add_ballast(pieces)

    def _add_ballast(self, pieces: int) -> None:
        """A piece is kept only if it has a new region to itself. In a call's region, it would keep all of that."""
        passed_over = []
        while len(self._ballast) < pieces:
            available = _available_bytes()
            piece = _allocate(self._region_bytes)
            if available - _available_bytes() == self._region_bytes:
                _drop_pages(piece.data_ptr(), self._region_bytes)
                self._ballast.append(piece)
            else:
                passed_over.append(piece)


def is_shared() -> bool:
    return _max_bytes is not None


def attach(options: Any) -> None:
    """Has a session on the CPU provider use the shared arena."""
    options.add_session_config_entry("session.use_env_allocators", "1")
    # Each weight gets a block of its own, which is freed once the weight has been repacked.
    options.add_session_config_entry("session.use_device_allocator_for_initializers", "1")


def require_possible(nbytes: int) -> None:
    """Refuses a tensor that the arena could never hold."""
    if _max_bytes is not None and nbytes > _max_bytes:
        raise ArenaFullError(nbytes)


def refusal_in(error: Exception) -> ArenaFullError | None:
    found = _REFUSAL.search(str(error))
    return ArenaFullError(int(found["requested"])) if found and is_shared() else None


def _allocate(nbytes: int) -> Any:
    value_type = onnxruntime.capi._pybind_state.OrtValue
    return value_type.ortvalue_from_shape_and_type_for_memory_info([nbytes], np.uint8, _CPU_ARENA)


def _drop_pages(address: int, nbytes: int) -> None:
    """`malloc` may give out pages that have been written to before."""
    start = address + -address % mmap.PAGESIZE
    length = nbytes - mmap.PAGESIZE
    ctypes.CDLL(None).madvise(ctypes.c_void_p(start), ctypes.c_size_t(length), mmap.MADV_DONTNEED)


def _available_bytes() -> int:
    try:
        _allocate(_IMPOSSIBLE_BYTES)
    except RuntimeError as error:
        found = _REFUSAL.search(str(error))
        if found:
            return int(found["available"])
    return 0
