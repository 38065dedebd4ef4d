"""Which of onnxruntime's graph optimisers a session runs."""

from collections.abc import Collection, Sequence
from typing import Any

import onnxruntime

from torchless._engine.providers import CPU
from torchless._machine import IS_OLD_ONNXRUNTIME

ALL_OPTIMIZERS = "all optimisers"
PREPACKING = "weight prepacking"
PLAIN = (ALL_OPTIMIZERS, PREPACKING)
"""What to turn off for a session that runs the graph just as it is written."""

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


def configure(options: Any, providers: Sequence[str], turned_off: Collection[str]) -> list[str]:
    """Sets the session options' level of optimisation. Returns the names for `disabled_optimizers`."""
    levels = onnxruntime.GraphOptimizationLevel
    options.graph_optimization_level = levels.ORT_DISABLE_ALL if ALL_OPTIMIZERS in turned_off else levels.ORT_ENABLE_ALL
    options.add_session_config_entry("session.disable_prepacking", str(int(PREPACKING in turned_off)))
    slow = _SLOW_ON_CPU if list(providers) == [CPU] else []
    return [*_UNSOUND_OPTIMIZERS, *slow, *turned_off]
