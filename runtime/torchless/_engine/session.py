"""onnxruntime sessions, on the providers that were asked for and no others."""

import re
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime

from torchless._dtypes import Array
from torchless._engine import optimizers
from torchless._engine.target import CPU, Target
from torchless._errors import InvalidArgumentError, UnsupportedError


@dataclass(frozen=True)
class Binding:
    """Tells a session which of its outputs to write into the memory of which inputs."""

    bound: Any
    outputs: Sequence[str]
    """The others, which a run returns."""


class Session:
    """One compiled graph. `run` is thread-safe, and releases the GIL.

    `turned_off` names the optimisers that this graph must do without, beyond those that are always off.
    """

    def __init__(self, model: Path, target: Target, turned_off: Collection[str] = ()) -> None:
        options = target.session_options()
        options.log_severity_level = 4  # failures are raised, and would be printed as well
        names = list(target.names)
        if names != [CPU]:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        disabled = optimizers.configure(options, names, turned_off)
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, target.attach(options), enable_fallback=False, disabled_optimizers=disabled
            )
        except Exception as error:  # onnxruntime's errors have no common base
            raise UnsupportedError(f"onnxruntime cannot load the graph: {_reason(error, model)}") from error
        self.providers = names if names == [CPU] else self._active(names)

    def run(self, outputs: Sequence[str], feed: Mapping[str, Array], options: Any = None) -> list[Array]:
        try:
            # The public method first checks in Python what this checks again, in a third of a small model's time.
            results: list[Array] = self._session._sess.run(outputs, feed, options)
        except Exception as error:
            raise _failure(error) from error
        return results

    def bind(self, outputs: Sequence[str], buffers: Mapping[tuple[str, str], Array]) -> Binding:
        """`buffers` has the memory for each pair of an input and an output. The caller keeps it alive."""
        bound = self._session.io_binding()
        for name in outputs:
            bound.bind_output(name)
        for (input, output), array in buffers.items():
            bound.bind_input(input, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
            bound.bind_output(output, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        return Binding(bound, outputs)

    def run_bound(self, binding: Binding, feed: Mapping[str, Array], options: Any = None) -> list[Array]:
        """Runs of one binding must take turns."""
        bound = binding.bound
        try:
            for name, array in feed.items():
                bound.bind_cpu_input(name, array)
            for name in binding.outputs:
                bound.bind_output(name)  # or the last run's result would be written over
            self._session.run_with_iobinding(bound, options)
        except Exception as error:
            raise _failure(error) from error
        results = bound.get_outputs_as_ortvaluevector()
        return [results[index].numpy() for index in range(len(binding.outputs))]

    def _active(self, wanted: list[str]) -> list[str]:
        """The providers that were given part of the graph. onnxruntime falls back to the CPU with only a warning."""
        assigned = {part.ep_name for part in self._session.get_provider_graph_assignment_info()}
        registered = self._session.get_providers()
        if idle := [name for name in wanted if name not in registered]:
            raise UnsupportedError(f"{', '.join(idle)} was asked for, but is not active; check its driver and options")
        return [name for name in registered if name in assigned]


def _failure(error: Exception) -> InvalidArgumentError:
    return InvalidArgumentError(f"the method cannot run on these inputs: {_reason(error)}")


def _reason(error: Exception, model: Path | None = None) -> str:
    """onnxruntime's message without its status prefix, source locations and C++ signatures."""
    if guard := re.search(r"guard \d+: ([^';]*)", str(error)):
        return guard[1]  # the name of a node that `onnx_guards` added says why it failed
    text = str(error).rpartition("[OpenVINO-EP]")[2].replace(f"Load model from {model} failed:", "")
    text = re.sub(
        r"\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned | Name:'[^']*' Status Message", "", text
    )
    of_check, of_method = (
        r".*?\)( const)?( \[with .*?\])? (?=.* was false)",
        r"(\S+ ){0,2}?\S+::\w+\([^()]*\)( const)? ",
    )
    text = re.sub(rf"\S+\.(cc|h|cpp):\d+ ({of_check}|{of_method}|\S+ )", "", text)
    return " ".join(text.split())[:500]
