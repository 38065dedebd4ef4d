"""Tries one program in one format."""

import functools
import os
import re
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path
from typing import TypeAlias

import numpy as np

import torchless
from conformance.exporting import to_values
from fuzzing.conditioning import Oracle
from fuzzing.exporting import Exported, Subject, export
from fuzzing.outcomes import Outcome, Verdict
from fuzzing.program import Program

Watch: TypeAlias = Callable[[Outcome], AbstractContextManager[None]]
"""Within `watch(outcome)`, that is the outcome if the process dies or hangs."""

_DOCUMENTED_REFUSALS = [
    # An `.onnx` runs on onnxruntime's kernels as they are. Those lack many dtypes, and refuse a few arguments.
    ("onnx", r"Could not find an implementation for"),
    ("onnx", r"Type 'tensor\(bfloat16\)' of input parameter .* is invalid"),
    ("onnx", r"Cannot apply CumSum operator on a scalar"),
    ("onnx", r"output_padding \(\d+\) may be too large for stride"),
    ("onnx", r"data type is not supported with Scatter"),
    # The partitioner writes uint8 zero points into int8 tensors, and ExecuTorch refuses those files too.
    ("pte-xnnpack", r"zero point"),
    # After a quantised operator that it leaves out, it may give a delegate an input that is not marked as one.
    ("pte-xnnpack", r"is read before any node writes it"),
    # PyTorch pads a dimension that it has cropped to nothing with memory that it never wrote.
    ("pt", r"wraps around more than once|aten\.pad\.default \(would give \w+\[[\d, ]*\b0\b"),
    ("ptl", r"share memory"),
]
"""The start of a format's name, and a part of the message."""

_CRASH = Outcome(Verdict.CRASHED)
_RUNTIME_CRASH = Outcome(Verdict.EXPORTER_WRONG, "the exporter's own runtime crashed on the file")


def check(program: Program, format: str, folder: Path, watch: Watch) -> Outcome:
    """Everything is written under `folder`, the cache of compiled programs too."""
    try:
        subject, oracle = _prepared(program)
        exported = export(subject, format, folder)
    except Exception as error:
        return Outcome(Verdict.NOT_EXPORTED, _described(error))
    os.environ["TORCHLESS_CACHE_DIR"] = str(folder / "cache")
    try:
        with watch(_CRASH):
            module = torchless.load(exported.path, threads=2)
    except torchless.LoadError as error:
        outcome = _failure(format, "the load", error, calls=0)
        if error.code == "Internal" or not outcome.verdict.is_finding:
            return outcome
        with watch(_RUNTIME_CRASH):
            return _fault_of_the_exporter(subject, oracle, exported, 0, None) or outcome
    except Exception as error:
        return _failure(format, "the load", error, calls=0)
    try:
        outcome = _compare(module, subject, oracle, exported, format, watch)
        warnings = module.method_meta().get("warnings", ())
    finally:
        with watch(_CRASH):
            module.close()
    turned_off = [warning for warning in warnings if re.search("(is|are) turned off", warning)]
    if turned_off and not outcome.verdict.is_finding:
        return Outcome(Verdict.TURNED_OFF, "; ".join(turned_off), outcome.calls)
    return outcome


@functools.lru_cache(maxsize=1)
def _prepared(program: Program) -> tuple[Subject, Oracle]:
    subject = Subject(program)
    return subject, Oracle(subject.model, subject.calls)


def _compare(
    module: torchless.Module, subject: Subject, oracle: Oracle, exported: Exported, format: str, watch: Watch
) -> Outcome:
    for call, inputs in enumerate(subject.calls):
        found = None
        try:
            with watch(_CRASH):
                found = module.forward(*to_values(inputs))
        except torchless.InvalidArgumentError as error:
            outcome = _failure(format, f"call {call}", error, call)
        except Exception as error:
            return _failure(format, f"call {call}", error, call)
        else:
            differences = oracle.differences(call, found)
            if not differences:
                continue
            outcome = Outcome(Verdict.WRONG, f"call {call}: {'; '.join(differences.values())}", call)
        with watch(_RUNTIME_CRASH):
            excuse = _fault_of_the_exporter(subject, oracle, exported, call, found)
        return excuse or outcome
    return Outcome(Verdict.AGREES, calls=len(subject.calls))


def _fault_of_the_exporter(
    subject: Subject, oracle: Oracle, exported: Exported, call: int, found: list[np.ndarray] | None
) -> Outcome | None:
    """The outcome if the file differs from eager PyTorch in the same way without torchless.

    `found` is None if torchless refused the call.
    """
    for witness in exported.witnesses:
        answers = []
        try:
            run = witness()
            for inputs in subject.calls[: call + 1]:
                answers.append(run(inputs))
        except NotImplementedError:
            continue  # a witness that lacks a kernel says nothing about the file
        except Exception as error:
            if len(answers) == call and call > 0:
                return Outcome(Verdict.NARROWED, f"call {call}: {_described(error)}", call)
            # A trace stores a Python float as a float64, with which the lite interpreter may refuse what we run.
            refuses_float64 = exported.path.suffix == ".ptl" and "double" in str(error).lower()
            if call == 0 and (found is None or refuses_float64):
                return Outcome(Verdict.EXPORTER_WRONG, f"the file fails on its own sample: {_described(error)}")
            continue
        differences = oracle.differences(call, answers[call])
        if differences and (found is None or _is_explained(oracle, call, found, answers[call])):
            return Outcome(Verdict.EXPORTER_WRONG, f"call {call}: {'; '.join(differences.values())}", call)
    return None


def _is_explained(oracle: Oracle, call: int, found: list[np.ndarray], witnessed: list[np.ndarray]) -> bool:
    """Whether each output is PyTorch's or the witness's. A witness may have faults of its own in other outputs."""
    return not oracle.differences(call, found).keys() & oracle.differences(call, found, instead=witnessed).keys()


def _failure(format: str, stage: str, error: Exception, calls: int) -> Outcome:
    is_documented = isinstance(error, torchless.Error) and any(
        format.startswith(prefix) and re.search(words, str(error)) for prefix, words in _DOCUMENTED_REFUSALS
    )
    return Outcome(Verdict.REFUSED if is_documented else Verdict.FAILED, f"{stage}: {_described(error)}", calls)


def _described(error: Exception) -> str:
    return f"{type(error).__name__}: {' '.join(str(error).split())[:500]}"
