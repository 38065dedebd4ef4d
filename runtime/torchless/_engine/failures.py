"""Whose fault a failure of onnxruntime is: the inputs', the file's, the machine's or ours."""

import re
from collections.abc import Sequence
from pathlib import Path

from torchless._core.errors import (
    Error,
    InvalidArgumentError,
    OutOfMemoryError,
    UnavailableError,
    UnsupportedError,
    internal_error,
)
from torchless._core.machine import CPU
from torchless._engine import arena

_OUT_OF_MEMORY = re.compile(
    r"failed to allocate|bad_alloc|out of memory|Available memory of|_ALLOC_FAILED", re.IGNORECASE
)
_NO_DESCRIPTOR_OR_THREAD = re.compile(r"(system error number|SystemError :) 2[34]\b|pthread_create failed")
_STOPPED = "Exiting due to terminate flag"
_IN_A_KERNEL = "Non-zero status code returned while running"
_DEVICE_FAILED = re.compile(r"\b(CUDA|CUBLAS|CUDNN|CUFFT) (failure|error)|TensorRT EP")
# The statuses with which a kernel refuses its operands. NotImplemented, EPFail and the rest say nothing about those.
_REFUSALS = ("Fail", "InvalidArgument", "RuntimeException")
# A model's `producer_name` in protobuf's encoding. It follows the IR version, and a user's file has it removed.
_MADE_BY_US = b"\x12\x09torchless"


def load_failure(error: Exception, model: Path, providers: Sequence[str]) -> Error:
    """For a session that could not be made. Any provider but the CPU may lack its driver, or dislike its options."""
    reason = _reason(error, model)
    if _is_out_of_memory(error):
        return arena.refusal_in(error) or OutOfMemoryError(f"there is not enough memory to load the program: {reason}")
    if _NO_DESCRIPTOR_OR_THREAD.search(str(error)):
        return UnavailableError(f"the process cannot open another file or start another thread: {reason}")
    if list(providers) == [CPU] and _is_ours(model):
        return internal_error("loading the compiled graph", error, reason)
    return UnsupportedError(f"onnxruntime cannot load the graph: {reason}")


def run_failure(error: Exception, model: Path) -> Error:
    """For a run that failed. Its inputs have been checked against the signature, so only a kernel can fault them."""
    reason = _reason(error)
    text = str(error)
    status = type(error).__name__
    if _is_out_of_memory(error):
        return arena.refusal_in(error) or OutOfMemoryError(f"there is not enough memory to run the method: {reason}")
    if _STOPPED in text:
        return InvalidArgumentError(f"the method was stopped: {reason}")
    if _DEVICE_FAILED.search(text):
        return internal_error("running the method", error, reason)
    # A run with bound memory reports every status as a RuntimeError.
    is_refusal = status in _REFUSALS or status == "RuntimeError"
    if is_refusal and _IN_A_KERNEL in text:
        return InvalidArgumentError(f"the method cannot run on these inputs: {reason}")
    if (is_refusal or status == "NotImplemented") and not _is_ours(model):
        return InvalidArgumentError(f"onnxruntime cannot run the file's graph: {reason}", "NotSupported")
    return internal_error("running the method", error, reason)


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError) or _OUT_OF_MEMORY.search(str(error)) is not None


def _is_ours(model: Path) -> bool:
    """Whether torchless compiled the graph. One that has been deleted from the cache is no longer anyone's."""
    try:
        with model.open("rb") as file:
            return file.read(2 + len(_MADE_BY_US)).endswith(_MADE_BY_US)
    except FileNotFoundError:
        return False


def _reason(error: Exception, model: Path | None = None) -> str:
    """onnxruntime's message without its status prefix, source locations and C++ signatures."""
    guard = re.search(r"guard \d+: ([^';]*)", str(error))
    if guard:
        return guard[1]  # the name of a node that `onnx_guards` added says why it failed
    text = str(error).rpartition("[OpenVINO-EP]")[2].replace(f"Load model from {model} failed:", "")
    text = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned | Name:'[^']*' Status Message", "", text
    )
    of_check = r".*?\)( const)?( \[with .*?\])? (?=.* was false)"
    of_method = r"(\S+ ){0,2}?\S+::\w+\([^()]*\)( const)? "
    text = re.sub(rf"\S+\.(cc|h|cpp):\d+ ({of_check}|{of_method}|\S+ )", "", text)
    return " ".join(text.split())[:500]
