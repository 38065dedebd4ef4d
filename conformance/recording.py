"""Stores the table of cases, exported and with PyTorch's answers, for `make test` to replay.

`python -m conformance.recording` stores the families that have changed, and with names after it, those families.
"""

import importlib
import sys
import tempfile
import warnings
from collections.abc import Callable
from pathlib import Path

import torch

from conformance.case import Case, reseed
from conformance.exporting import Function, copied, eager, export, save_pt2, save_pte, to_values
from tests.operators import store
from tests.operators.store import Call, Recording, packed

REJECTIONS = (RuntimeError, IndexError, ValueError, ZeroDivisionError)
"""What PyTorch raises for inputs that it does not take."""


def cases_of(family: str) -> list[Case]:
    reseed()
    return importlib.import_module(f"conformance.cases.{family}").CASES


def saved(program: torch.export.ExportedProgram, kind: str) -> bytes:
    """The program's file, which is the same on every run."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder) / f"model.{kind}"
        if kind == "pte":
            return save_pte(program, path).read_bytes()
        if kind == "xnnpack.pte":
            from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner

            return save_pte(program, path, XnnpackPartitioner()).read_bytes()
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                node.meta.pop("from_node", None)  # it holds the addresses of Python objects
        return save_pt2(program, path).read_bytes()


def traced(function: Callable, inputs: tuple) -> bytes:
    """The function as a `.ptl`."""
    return torch.jit.trace(Function(function), copied(inputs), check_trace=False)._save_to_buffer_for_lite_interpreter()


def record(case: Case, kind: str) -> Recording:
    torch.manual_seed(0)
    name = f"{case.name}.{kind}"
    program = saved(export(case.function, case.inputs, case.dynamic), kind)
    if case.refused:
        return Recording(name, program, [], case.refused)
    calls = [_rejected_call(case, inputs) for inputs in case.invalid]
    for inputs in (case.inputs, *case.also):
        calls.append(Call(packed(to_values(inputs)), packed(eager(case.function, inputs))))
    return Recording(name, program, calls)


def _rejected_call(case: Case, inputs: tuple) -> Call:
    try:
        eager(case.function, inputs)
    except REJECTIONS:
        return Call(packed(to_values(inputs)), None)
    raise AssertionError(f"PyTorch takes inputs that {case.name} calls invalid")


def main(families: list[str]) -> None:
    torch.set_num_threads(1)
    warnings.simplefilter("ignore")  # the exporters warn freely
    for family in families or store.stale_families():
        if family in store.families():
            store.write(family, [record(case, kind) for case in cases_of(family) for kind in case.kinds])
            print(f"stored {family}", flush=True)
        else:
            store.remove(family)
            print(f"removed {family}", flush=True)


if __name__ == "__main__":
    main(sys.argv[1:])
