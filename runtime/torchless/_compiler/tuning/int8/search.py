"""Chooses a form for each layer, by measuring what it does to the answers."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path

import onnx_ir as ir
from msgspec.structs import replace

from torchless._compiler.tuning.gaps import Gap
from torchless._compiler.tuning.int8.calibration import Calibration
from torchless._compiler.tuning.int8.layers import Layer
from torchless._compiler.tuning.int8.rewriting import SWITCHES, Form, Rewriter
from torchless._compiler.tuning.int8.worth import not_worth_it, work_of
from torchless._compiler.tuning.sensitivity import sensitive_layers
from torchless._compiler.tuning.trials import Trial
from torchless._core.dtypes import Array
from torchless._core.manifest import Graph
from torchless._engine.runner import Runner
from torchless._engine.target import Target

# Real inputs differ from the samples, which may therefore use only a share of the allowed loss.
_SHARE_FOR_WORST_SAMPLE = 0.5
_SHARE_FOR_ALL_SAMPLES = 0.9
_MAX_FLOAT_SHARE = 0.5  # of the work; past this, int8 would be float32 under another name
_ERROR_FOR_SPEED = 1.3
"""A product's fixed scale saves only a part of its time, so such scales may multiply the error by no more than this."""
_NEGLIGIBLE_ERROR = 0.02


class Search:
    """`file` always has the variant that was measured last."""

    def __init__(
        self,
        graph: Graph,
        folder: Path,
        layers: Sequence[Layer],
        calibration: Calibration,
        trial: Trial,
        target: Target,
    ) -> None:
        self._path = folder / str(graph.file)
        self.file = self._path.with_suffix(".int8.onnx")
        self._graph = replace(graph, file=self.file.name)
        self._layers = layers
        self._rewriter = Rewriter(self._path, layers, calibration)
        self._channels = calibration.channels
        self._trial = trial
        self._target = target

    def run(self, min_similarity: float) -> tuple[dict[Layer, Form], Gap]:
        """First finds the layers that must stay in float32, and then the products that can do with a fixed scale.

        If sparing half of the work is not enough, all the convolutions are spared.
        """
        goal = math.sqrt(2 * (1 - min_similarity))  # 1 - cosine = error^2 / 2
        forms = {layer: Form.CALIBRATED if layer.is_convolution else Form.BY_ROW for layer in self._layers}
        forms, gap = self._meeting(goal, forms, dict.fromkeys(forms, Form.FLOAT), _MAX_FLOAT_SHARE)
        if max(gap.relative_error, gap.centered_error) > goal and any(layer.is_convolution for layer in forms):
            products = [layer for layer in forms if not layer.is_convolution]
            forms = dict.fromkeys(forms, Form.FLOAT) | dict.fromkeys(products, Form.BY_ROW)
            forms, gap = self._meeting(goal, forms, dict.fromkeys(products, Form.FLOAT), _MAX_FLOAT_SHARE)
        by_row = {
            layer: form for layer, form in forms.items() if form is Form.BY_ROW and layer.source in self._channels
        }
        has_held_out_calls = len(self._trial.calibration_calls) < len(self._trial.calls)
        if by_row and has_held_out_calls and _error_with_margin(gap) <= goal:
            goal = min(goal, max(_ERROR_FOR_SPEED * _error_with_margin(gap), _NEGLIGIBLE_ERROR))
            forms, gap = self._meeting(goal, forms | dict.fromkeys(by_row, Form.CALIBRATED), by_row, max_share=1)
        return forms, gap

    def _meeting(
        self, goal: float, forms: dict[Layer, Form], safer: Mapping[Layer, Form], max_share: float
    ) -> tuple[dict[Layer, Form], Gap]:
        """The forms, with as few as will meet the goal changed to their `safer` ones, and the gap that they leave."""
        gap = self._trial.gap(self._runner(forms, {}))
        if _error_with_margin(gap) <= goal or not safer:
            return forms, gap
        layers = list(safer)
        forms = forms | {
            layers[index]: safer[layers[index]] for index in self._sensitive(goal, forms, safer, max_share)
        }
        convolutions = [layer for layer, form in forms.items() if layer.is_convolution and form is not Form.FLOAT]
        forms |= dict.fromkeys(not_worth_it(ir.load(self._path).graph, convolutions, self._channels), Form.FLOAT)
        return forms, self._trial.gap(self._runner(forms, {}))

    def _sensitive(
        self, goal: float, forms: Mapping[Layer, Form], safer: Mapping[Layer, Form], max_share: float
    ) -> list[int]:
        switchable = self._runner(forms, safer)

        def error_of(switches: Array, num_calls: int | None) -> float:
            return _error_with_margin(self._trial.gap(switchable, switches, num_calls=num_calls))

        return sensitive_layers([work_of(layer, self._channels) for layer in safer], error_of, goal, max_share)

    def _runner(self, forms: Mapping[Layer, Form], second: Mapping[Layer, Form]) -> Runner:
        self._rewriter.write(self.file, forms, second)
        inputs = (*self._graph.inputs, SWITCHES) if second else self._graph.inputs
        return Runner(replace(self._graph, inputs=inputs), self.file.parent, self._target)


def _error_with_margin(gap: Gap) -> float:
    return max(
        gap.relative_error / math.sqrt(_SHARE_FOR_WORST_SAMPLE),
        gap.centered_error / math.sqrt(_SHARE_FOR_ALL_SAMPLES),
    )
