"""Runs a module on the inputs that its program carries, or on made-up ones, and compares what can be compared."""

import math
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any, TypeAlias

import numpy as np

from torchless._core.dtypes import DTYPES, HALVES, Array
from torchless._core.errors import Error, InvalidArgumentError
from torchless._core.signature import Bundle, Signature, Value
from torchless._engine.arena import ArenaFullError
from torchless._engine.executable import Executable
from torchless._engine.inputs import described, example_inputs, example_shape
from torchless._engine.jobs import JobRunner
from torchless._engine.stop import Stop

Report: TypeAlias = dict[str, Any]
Run: TypeAlias = Callable[[str, Sequence[Value], Any], list[Value]]
"""Takes a method's name, its inputs, and onnxruntime's RunOptions or None."""

HOW_TO_BUNDLE = {
    "pt2": "torch.export.save stores `example_inputs` if they are tensors in plain lists, tuples and dicts",
    "pte": "wrap it in `executorch.devtools.BundledProgram` with a MethodTestSuite for each method, and save a .bpte",
    "torchscript": "call `torch.utils.bundled_inputs.augment_model_with_bundled_inputs(module, inputs)` before saving",
    "ptl": "call `torch.utils.bundled_inputs.augment_model_with_bundled_inputs(module, inputs)` before saving it",
    "onnx": "an .onnx file cannot hold any, so give `verify` your own inputs and expected outputs",
}

# As (rtol, atol). Kernels that add in another order differ by this much after a few dozen layers.
_TOLERANCE = (1e-3, 1e-4)
_HALF_TOLERANCE = (3e-2, 3e-2)
# Ones are a guess: they may send a loop round for ever, and an upper bound may be far beyond real use.
_ONES_TIMEOUT_S = 10.0
_ONES_MAX_BYTES = 2**30


def verify(
    executable: Executable,
    jobs: JobRunner,
    supplied: Mapping[str, Sequence[Bundle]] | None = None,
    rtol: float | None = None,
    atol: float | None = None,
    stop: Stop | None = None,
) -> Report:
    """As `Module.verify` describes it."""
    signatures = {name: method.signature for name, method in executable.manifest.methods.items()}
    bundled = executable.bundled_inputs()
    supplied = supplied or {}
    stop = stop or Stop()
    if not all(tolerance is None or 0 <= tolerance < math.inf for tolerance in (rtol, atol)):
        raise InvalidArgumentError(f"rtol and atol must be finite and not negative, but are {rtol} and {atol}")
    results = []
    for source, sets in (("bundled", bundled), ("supplied", supplied)):
        run = executable.instantiate(jobs).run
        for method, bundles in sets.items():
            for index, bundle in enumerate(bundles):
                outcome = _attempt(run, signatures[method], bundle, rtol, atol, stop)
                results.append({"method": method, "source": source, "index": index} | outcome)
    run = executable.instantiate(jobs).run
    for method, signature in signatures.items():
        if not (bundled.get(method) or supplied.get(method) or signature.is_helper or stop.is_set()):
            source = "ones" if signature.inputs else "no arguments"
            results.append({"method": method, "source": source, "index": 0} | _attempt_ones(run, signature))
    if stop.is_set():
        raise InvalidArgumentError("verifying was stopped")
    report: Report = {"ok": all(result["status"] != "failed" for result in results), "results": results}
    if not bundled and not supplied:
        report["advice"] = f"The program has no bundled inputs; {HOW_TO_BUNDLE[executable.manifest.format]}."
    return report


def _attempt(
    run: Run, signature: Signature, bundle: Bundle, rtol: float | None, atol: float | None, stop: Stop
) -> Report:
    try:
        outputs = run(signature.name, bundle.inputs, stop._options)
    except Error as error:
        if error.is_temporary:  # which says nothing about the program
            raise
        return {"status": "failed", "error": str(error)}
    if bundle.expected is None:
        return {"status": "ran"}
    if len(outputs) != len(bundle.expected):
        return {"status": "failed", "error": f"got {len(outputs)} outputs, expected {len(bundle.expected)}"}
    names = [spec.name for spec in signature.outputs]
    differences = []
    for index, (got, expected) in enumerate(zip(outputs, bundle.expected, strict=True)):
        if expected is ...:
            continue
        where = f"output {index}" + (f" ({names[index]})" if index < len(names) else "")
        if _kind(got) != _kind(expected):
            return {"status": "failed", "error": f"{where}: got {described(got)}, expected {described(expected)}"}
        difference = _largest_difference(got, expected, rtol, atol)
        if difference:
            differences.append((*difference, index, where))
    if not differences:
        return {"status": "passed"}
    count, largest, index, where = max(differences, key=lambda item: (item[0] > 0, item[1]["error"]))
    outcome = {"status": "failed" if count else "passed", "largest_error": {"output": index} | largest}
    message = "{count} of its values differ, most at {at}: got {got}, expected {expected}"
    return outcome | ({"error": f"{where}: {message.format(count=count, **largest)}"} if count else {})


def _attempt_ones(run: Run, signature: Signature) -> Report:
    if signature.uncallable:
        return {"status": "skipped", "error": signature.uncallable}
    tensors = [spec for spec in signature.inputs if spec.tag == "Tensor" and not spec.nullable]
    unknown = [spec.name for spec in tensors if spec.dtype is None or spec.shape is None]
    if unknown:
        return {"status": "skipped", "error": f"the file does not say what dtype and shape {unknown[0]} has"}
    if sum(math.prod(example_shape(s)) * DTYPES[str(s.dtype)].itemsize for s in tensors) > _ONES_MAX_BYTES:
        return {"status": "skipped", "error": "inputs at their upper bounds would take more than 1 GiB"}
    with deadline(_ONES_TIMEOUT_S) as stop:
        try:
            run(signature.name, example_inputs(signature), stop._options)
        except ArenaFullError as error:
            return {"status": "skipped", "error": str(error)}
        except Error as error:
            if error.is_temporary:
                raise
            if stop.is_set():
                return {"status": "skipped", "error": f"it was stopped after {_ONES_TIMEOUT_S:g} s"}
            return {"status": "failed", "error": str(error)}
    return {"status": "ran"}


@contextmanager
def deadline(seconds: float) -> Iterator[Stop]:
    stop = Stop()
    timer = threading.Timer(seconds, stop.set)
    timer.start()
    try:
        yield stop
    finally:
        timer.cancel()


def _kind(value: Value) -> object:
    """What must be equal before values are compared. For text, that is all of it."""
    if isinstance(value, np.ndarray):
        return value.dtype, value.shape
    return value if isinstance(value, str) else type(value)


def _largest_difference(
    got: Value, expected: Value, rtol: float | None, atol: float | None
) -> tuple[int, Report] | None:
    """How many elements are out of tolerance, and the worst of those, or if there are none, of all."""
    found = np.asarray(got)
    wanted = np.asarray(expected)
    if got is None or isinstance(got, str) or not found.size:
        return None
    wide = np.complex128 if found.dtype.kind == "c" else np.float64
    is_exact = found.dtype.kind in "biu"
    if is_exact:
        close = same = found == wanted
    else:
        relative, absolute = _HALF_TOLERANCE if found.dtype in HALVES else _TOLERANCE
        found = found.astype(wide)
        wanted = wanted.astype(wide)
        same = (found == wanted) | (np.isnan(found) & np.isnan(wanted))
        close = same | np.isclose(found, wanted, relative if rtol is None else rtol, absolute if atol is None else atol)
    with np.errstate(all="ignore"):
        gap = np.nan_to_num(np.abs(found.astype(wide) - wanted.astype(wide)), nan=math.inf, posinf=math.inf)
    gap = np.where(same, 0.0, np.maximum(gap, 1.0) if is_exact else gap)
    at = np.unravel_index(np.argmax(gap if close.all() else np.where(close, -1.0, gap)), found.shape)
    largest = {"error": float(gap[at]), "at": [*map(int, at)], "got": _plain(found[at]), "expected": _plain(wanted[at])}
    return int(np.count_nonzero(~close)), largest


def _plain(element: Array) -> object:
    """A number for a report, in which a complex one is a pair."""
    number = element.item()
    return [number.real, number.imag] if isinstance(number, complex) else number
