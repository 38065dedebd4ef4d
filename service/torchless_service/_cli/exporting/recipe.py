"""What each task hands over to be exported and checked."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import safetensors.numpy
import torch

import torchless

Tensors: TypeAlias = Mapping[str, torch.Tensor]


class ExportError(torchless.Error):
    """The model cannot be exported, or its program does not give the model's answers."""

    code = "NotSupported"


@dataclass(frozen=True)
class Case:
    """One call, with the model's own outputs if they are known."""

    inputs: Tensors
    outputs: Tensors | None = None

    def save(self, path: Path) -> None:
        tensors = {**self.inputs, **(self.outputs or {})}
        path.write_bytes(safetensors.numpy.save({name: value.contiguous().numpy() for name, value in tensors.items()}))


@dataclass(frozen=True)
class Recipe:
    model: torch.nn.Module
    """Takes its inputs by name."""
    dynamic_shapes: Mapping[str, Mapping[int, Any]]
    samples: Sequence[Case]
    """Saved beside the program, for measuring reduced precisions. The first is also the export's example."""
    checks: Sequence[Case]
    """The program must give these outputs, on these calls in order."""
    notes: Sequence[str] = ()

    def save(self, path: Path) -> None:
        example = {name: value.clone() for name, value in self.samples[0].inputs.items()}
        program = torch.export.export(self.model, (), example, dynamic_shapes=self.dynamic_shapes, strict=False)
        for module in program.graph_module.modules():
            for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
                node.meta.pop("stack_trace", None)  # it names paths of the machine that exported
        torch.export.save(program, path)

        samples = path.with_suffix(".samples")
        samples.mkdir()
        for number, case in enumerate(self.samples):
            case.save(samples / f"forward.{number:02}.safetensors")


def answered(model: torch.nn.Module, calls: Sequence[Tensors]) -> list[Case]:
    return [Case(inputs, model(**inputs)) for inputs in calls]
