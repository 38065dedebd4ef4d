"""onnxruntime sessions, on the providers that were asked for and no others."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import onnxruntime

from torchless._dtypes import Array
from torchless._engine.target import CPU, Target
from torchless._errors import InvalidArgumentError, UnsupportedError
from torchless._machine import IS_OLD_ONNXRUNTIME

_UNSOUND_OPTIMIZERS = [
    "DivMulFusion",  # 1.32 turns `1 / a * b` into `b / a` for integers too
    "FuseReluClip",  # 1.32 fails the load when the bounds are float64 or int32
    "LayerNormFusionL1",  # 1.32 takes any power for the square; most of the pattern still fuses, as an RMS norm
    "LayerNormFusionL2",
    "NoopElimination",  # 1.32 reads constants as float32, so it drops a float64 `x + 1e-60` or `x * (1 + 1e-9)`
    # In 1.24 the first takes any power for the square too, and the second makes float64 nodes that have no kernel.
    *(["SimplifiedLayerNormFusion", "MatmulTransposeFusion"] if IS_OLD_ONNXRUNTIME else []),
]
_SLOW_ON_CPU = ["SkipLayerNormFusion"]  # its kernel is slower than the Add and the norm that it replaces


@dataclass(frozen=True)
class Binding:
    """Tells a session which of its outputs to write into the memory of which inputs."""

    bound: Any
    outputs: Sequence[str]
    """The others, which a run returns."""


class Session:
    """One compiled graph. `run` is thread-safe, and releases the GIL.

    One that is `brief` will hardly run, so it is neither optimised nor given packed copies of its weights.
    """

    def __init__(self, model: Path, target: Target, brief: bool = False) -> None:
        options, levels = target.session_options(), onnxruntime.GraphOptimizationLevel
        options.graph_optimization_level = levels.ORT_DISABLE_ALL if brief else levels.ORT_ENABLE_ALL
        options.add_session_config_entry("session.disable_prepacking", str(int(brief)))
        options.log_severity_level = 4  # failures are raised, and would be printed as well
        names = list(target.names)
        if names != [CPU]:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        disabled = _UNSOUND_OPTIMIZERS + (_SLOW_ON_CPU if names == [CPU] else [])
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
