"""Prints `_trace/kernels.txt`. Run it on the `onnxruntime` release that the OpenVINO build follows."""

import os
from collections import defaultdict

os.environ["ORT_DISABLE_TELEMETRY"] = "1"

import onnxruntime

from torchless._trace.kernel_table import listed

DTYPES = "bool uint4 int4 uint8 uint16 uint32 uint64 int8 int16 int32 int64 float16 bfloat16 float double".split()


def main() -> None:
    groups = defaultdict(list)
    for operator, variables in sorted(listed().items()):
        for variable, types in sorted(variables.items()):
            groups[" ".join(dtype for dtype in DTYPES if f"tensor({dtype})" in types)].append(f"{operator}.{variable}")
    print(f"The CPU kernels of onnxruntime {onnxruntime.__version__}, written by scripts/list_kernels.py")
    for dtypes, names in sorted(groups.items()):
        print(f"{dtypes}: {' '.join(names)}")


if __name__ == "__main__":
    main()
