"""Prints one of `_trace/kernel_tables/`, from the installed onnxruntime.

Usage: python -m scripts.list_kernels cpu|cuda

The GPU build needs NVIDIA's libraries for this, or the stand-ins of deploy/checks/idle_cuda.py. The OpenVINO build
cannot list its kernels, so use the plain build of the same release.
"""

import os
import sys
from collections import defaultdict

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

from torchless._engine.providers import resolve
from torchless._trace.kernel_table import listed

DTYPES = "bool uint4 int4 uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float double".split()


def main(provider: str) -> None:
    groups = defaultdict(list)
    for operator, variables in sorted(listed(resolve(provider)).items()):
        for variable, types in sorted(variables.items()):
            groups[" ".join(dtype for dtype in DTYPES if f"tensor({dtype})" in types)].append(f"{operator}.{variable}")
    print(
        f"The {provider.upper()} kernels of onnxruntime {onnxruntime.__version__}, written by scripts/list_kernels.py"
    )
    for dtypes, names in sorted(groups.items()):
        print(f"{dtypes}: {' '.join(names)}")


if __name__ == "__main__":
    main(sys.argv[1])
