"""What this machine's processors, its memory and its onnxruntime can do."""

import math
import os
import platform
from collections.abc import Iterator
from pathlib import Path

import onnxruntime

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
OPENVINO = "OpenVINOExecutionProvider"

IS_OLD_ONNXRUNTIME = [int(part) for part in onnxruntime.__version__.split(".")[:2]] < [1, 32]
"""As the OpenVINO build is. Its faults are worked around wherever this is read."""

_ROOT = Path("/")
_KIND = ("vendor_id", "cpu family", "model", "flags", "CPU implementer", "CPU part", "Features", "Model")


def available_providers() -> list[str]:
    """The short names of the providers in this build of onnxruntime, such as `cpu` and `cuda`."""
    names = map(short_name, onnxruntime.get_available_providers())
    return [name for name in names if name != "azure"]  # that one runs no graph


def short_name(name: str) -> str:
    """`cuda` for `CUDAExecutionProvider`."""
    return name.lower().removesuffix("executionprovider")


def available_cpus(root: Path = _ROOT) -> int:
    """The CPUs that this process may run on, capped by its cgroup's quota. onnxruntime would count the host's."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *(math.floor(quota) for quota in _quotas(root))]))


def available_memory() -> int:
    """The bytes that this process and its children may use in all: its cgroup's limit, or else the machine's memory."""
    return min([_physical_memory(), *(limit for limit, _, _ in _memory_limits())])


def memory_headroom() -> int | None:
    """The bytes that its cgroup can still take before the kernel kills in it, or None if it has no limit."""
    rooms = [limit - _unreclaimable_bytes(folder, is_v2) for limit, folder, is_v2 in _memory_limits()]
    return min(rooms, default=None)


def int8_products_saturate() -> bool:
    """On x86 without VNNI, onnxruntime multiplies uint8 by int8 with an instruction that clips sums to 16 bits.

    Every x86 is taken for one, so that a compiled graph is right wherever it is moved. With VNNI, products of two
    uint8 matrices run on the same kernel.
    """
    return os.uname().machine in ("x86_64", "amd64")


def has_bfloat16() -> bool:
    return "bf16" in _text(Path("/proc/cpuinfo"))  # avx512_bf16, amx_bf16, or Arm's bf16


def processor_kind() -> list[str]:
    """It is the same on machines whose processors and GPUs run the same kernels."""
    first_cpu = _text(Path("/proc/cpuinfo")).partition("\n\n")[0]
    gpus = [_text(path) for path in sorted(Path("/proc/driver/nvidia/gpus").glob("*/information"))]
    lines = [line for text in (first_cpu, *gpus) for line in text.splitlines()]
    return [line for line in lines if line.partition(":")[0].strip() in _KIND] or [platform.platform()]


def _cgroups(root: Path, controller: str) -> Iterator[tuple[Path, bool]]:
    """The folder of this process's cgroup and of each one above it, with whether it has version 2's interface."""
    mount = root / "sys/fs/cgroup"
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield mount / folder, True
            elif controller in controllers.split(","):
                yield mount / controller / folder, False


def _quotas(root: Path) -> Iterator[float]:
    for folder, is_v2 in _cgroups(root, "cpu"):
        if is_v2:
            limit = _text(folder / "cpu.max").split()
        else:
            limit = [_text(folder / f"cpu.cfs_{part}_us").strip() for part in ("quota", "period")]
        if len(limit) == 2 and limit[0].isdigit():  # "max" and "-1" mean no limit
            yield int(limit[0]) / int(limit[1])


def _memory_limits() -> Iterator[tuple[int, Path, bool]]:
    """Each limit that is below the machine's memory, with what `_cgroups` gives for its cgroup."""
    for folder, is_v2 in _cgroups(_ROOT, "memory"):
        limit = _text(folder / ("memory.max" if is_v2 else "memory.limit_in_bytes")).strip()
        if limit.isdigit() and int(limit) < _physical_memory():
            yield int(limit), folder, is_v2


def _unreclaimable_bytes(folder: Path, is_v2: bool) -> int:
    """What a cgroup uses, less the cached files that the kernel would drop before it killed anything."""
    usage = _text(folder / ("memory.current" if is_v2 else "memory.usage_in_bytes"))
    statistics = dict(line.split() for line in _text(folder / "memory.stat").splitlines())
    prefix = "" if is_v2 else "total_"
    return int(usage or 0) - sum(int(statistics.get(prefix + name, 0)) for name in ("active_file", "inactive_file"))


def _physical_memory() -> int:
    return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")


def _text(path: Path) -> str:
    return path.read_text() if path.is_file() else ""
