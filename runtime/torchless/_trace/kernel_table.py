"""The types that onnxruntime's kernels take, by operator and type variable."""

import functools
from collections import defaultdict
from pathlib import Path
from typing import TypeAlias

import onnx
from onnxruntime.capi import _pybind_state as onnxruntime_internals

from torchless._core.machine import CPU, IS_OLD_ONNXRUNTIME, available_providers

OPSET = 23

Table: TypeAlias = dict[str, dict[str, set[str]]]

_OPEN_ENDED = 2**31 - 1


@functools.cache
def cpu_kernels() -> Table:
    # To list its kernels, onnxruntime starts every provider of its build, and dies if one of them cannot start.
    if available_providers() == ["cpu"]:
        return listed(CPU)
    return stored("cpu-1.24" if IS_OLD_ONNXRUNTIME else "cpu-1.32")


def cuda_kernels() -> Table:
    return stored("cuda-1.32")


def listed(provider: str) -> Table:
    """Asks the installed onnxruntime, which ends the process unless all of its providers can start."""
    table: Table = defaultdict(lambda: defaultdict(set))
    for kernel in onnxruntime_internals.get_all_opkernel_def():
        if kernel.provider == provider and not kernel.domain and _serves(kernel.op_name, *kernel.version_range):
            for variable, types in kernel.type_constraints.items():
                table[kernel.op_name][variable].update(types)
    return table


@functools.cache
def stored(name: str) -> Table:
    """One of the tables that scripts/list_kernels.py has written."""
    table: Table = defaultdict(dict)
    for line in (Path(__file__).parent / f"kernel_tables/{name}.txt").read_text().splitlines()[1:]:
        dtypes, names = line.split(":")
        for entry in names.split():
            operator, variable = entry.split(".")
            table[operator][variable] = {f"tensor({dtype})" for dtype in dtypes.split()}
    return table


def _serves(operator: str, first: int, last: int) -> bool:
    """A kernel whose range of opsets has no end still serves only the operator's version that it was written for."""
    if not onnx.defs.has(operator, OPSET):
        return False
    version = onnx.defs.get_schema(operator, OPSET).since_version
    return first == version or first < version <= last < _OPEN_ENDED
