"""onnxruntime sessions, on the providers that were asked for and no others."""

import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import onnxruntime

from torchless._dtypes import Array
from torchless._engine.target import CPU, Target
from torchless._errors import InvalidArgumentError, UnsupportedError

_UNSOUND_OPTIMIZERS = [
    "DivMulFusion",  # 1.32 turns `1 / a * b` into `b / a` for integers too
    "FuseReluClip",  # 1.32 fails the load when the bounds are float64 or int32
    "LayerNormFusionL1",  # 1.32 takes any power for the square; most of the pattern still fuses, as an RMS norm
    "LayerNormFusionL2",
    "NoopElimination",  # 1.32 reads constants as float32, so it drops a float64 `x + 1e-60` or `x * (1 + 1e-9)`
]
_SLOW_ON_CPU = ["SkipLayerNormFusion"]  # its kernel is slower than the Add and the norm that it replaces


class Session:
    """One compiled graph. `run` is thread-safe, and releases the GIL."""

    def __init__(self, model: Path, target: Target) -> None:
        options = target.session_options()
        options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_ENABLE_ALL
        options.log_severity_level = 4  # failures are raised, and would be printed as well
        names = [name for name, _ in target.providers]
        if names != [CPU]:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        providers = [(name, dict(settings)) for name, settings in target.providers]
        disabled = _UNSOUND_OPTIMIZERS + (_SLOW_ON_CPU if names == [CPU] else [])
        try:
            self._session = onnxruntime.InferenceSession(
                model, options, providers, enable_fallback=False, disabled_optimizers=disabled
            )
        except Exception as error:  # onnxruntime's errors have no common base
            raise UnsupportedError(f"onnxruntime cannot load the graph: {_reason(error, model)}") from error
        self.providers = names if names == [CPU] else self._active(names)

    def run(self, outputs: Sequence[str], feed: Mapping[str, Array], options: Any = None) -> list[Array]:
        try:
            results: list[Array] = self._session.run(outputs, feed, options)
        except Exception as error:
            raise InvalidArgumentError(f"the method cannot run on these inputs: {_reason(error)}") from error
        return results

    def _active(self, wanted: list[str]) -> list[str]:
        """The providers that were given part of the graph. onnxruntime falls back to the CPU with only a warning."""
        assigned = {part.ep_name for part in self._session.get_provider_graph_assignment_info()}
        registered = self._session.get_providers()
        if assigned and (idle := [n for n in wanted if n not in registered or (n == wanted[0] and n not in assigned)]):
            raise UnsupportedError(
                f"{', '.join(idle)} was asked for, but is not active: it would run none of the graph"
            )
        return [name for name in registered if name in assigned]


def _reason(error: Exception, model: Path | None = None) -> str:
    """onnxruntime's message without its status prefix, source locations and C++ signatures."""
    text = str(error).replace(f"Load model from {model} failed:", "")
    text = re.sub(
        r"^\[ONNXRuntimeError\] : \d+ : \w+ : |Non-zero status code returned | Name:'[^']*' Status Message", "", text
    )
    text = re.sub(r"\S+\.(cc|h|cpp):\d+ (.*?\)( const)?( \[with .*?\])? (?=.* was false)|\S+ )", "", text)
    return " ".join(text.split())[:500]
