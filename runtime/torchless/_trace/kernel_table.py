"""The types that onnxruntime's CPU kernels take, by operator and type variable."""

import functools
from collections import defaultdict
from pathlib import Path
from typing import TypeAlias

import onnxruntime
from onnxruntime.capi import _pybind_state as onnxruntime_internals

OPSET = 23

Table: TypeAlias = dict[str, dict[str, set[str]]]


@functools.cache
def cpu_kernels() -> Table:
    # Asking the OpenVINO build for its kernels ends the process with a segmentation fault (1.24).
    return _stored() if "OpenVINOExecutionProvider" in onnxruntime.get_available_providers() else listed()


def listed() -> Table:
    table: Table = defaultdict(lambda: defaultdict(set))
    for kernel in onnxruntime_internals.get_all_opkernel_def():
        first, last = kernel.version_range
        if kernel.provider == "CPUExecutionProvider" and not kernel.domain and first <= OPSET <= last:
            for variable, types in kernel.type_constraints.items():
                table[kernel.op_name][variable].update(types)
    return table


def _stored() -> Table:
    table: Table = defaultdict(dict)
    for line in Path(__file__).with_name("kernels.txt").read_text().splitlines()[1:]:
        dtypes, names = line.split(":")
        for name in names.split():
            operator, variable = name.split(".")
            table[operator][variable] = {f"tensor({dtype})" for dtype in dtypes.split()}
    return table
