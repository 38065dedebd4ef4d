"""What this machine's processors and its onnxruntime can do."""

import math
import os
from collections.abc import Iterator
from pathlib import Path

import onnxruntime

CPU = "CPUExecutionProvider"
CUDA = "CUDAExecutionProvider"
TENSORRT = "TensorrtExecutionProvider"
OPENVINO = "OpenVINOExecutionProvider"

IS_OLD_ONNXRUNTIME = [int(part) for part in onnxruntime.__version__.split(".")[:2]] < [1, 32]
"""As the OpenVINO build is. Its faults are worked around wherever this is read."""


def available_providers() -> list[str]:
    """The short names of the providers in this build of onnxruntime, such as `cpu` and `cuda`."""
    names = map(short_name, onnxruntime.get_available_providers())
    return [name for name in names if name != "azure"]  # that one runs no graph


def short_name(name: str) -> str:
    """`cuda` for `CUDAExecutionProvider`."""
    return name.lower().removesuffix("executionprovider")


def available_cpus(root: Path = Path("/")) -> int:
    """The CPUs that this process may run on, capped by its cgroup's quota. onnxruntime would count the host's."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return max(1, min([allowed, *(math.floor(quota) for quota in _quotas(root))]))


def int8_products_saturate() -> bool:
    """On x86 without VNNI, onnxruntime multiplies uint8 by int8 with an instruction that clips sums to 16 bits.

    Every x86 is taken for one, so that a compiled graph is right wherever it is moved. With VNNI, products of two
    uint8 matrices run on the same kernel.
    """
    return os.uname().machine in ("x86_64", "amd64")


def has_bfloat16() -> bool:
    return "bf16" in _text(Path("/proc/cpuinfo"))  # avx512_bf16, amx_bf16, or Arm's bf16


def _quotas(root: Path) -> Iterator[float]:
    """The CPU quota of this process's cgroup and of each one above it, in both versions of the interface."""
    mount = root / "sys/fs/cgroup"
    for line in _text(root / "proc/self/cgroup").splitlines():
        _, controllers, path = line.split(":", 2)
        group = Path(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                limit = _text(mount / folder / "cpu.max").split()
            elif "cpu" in controllers.split(","):
                limit = [_text(mount / "cpu" / folder / f"cpu.cfs_{part}_us").strip() for part in ("quota", "period")]
            else:
                break
            if len(limit) == 2 and limit[0].isdigit():  # "max" and "-1" mean no limit
                yield int(limit[0]) / int(limit[1])


def _text(path: Path) -> str:
    return path.read_text() if path.is_file() else ""
