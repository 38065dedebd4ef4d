"""Steers a finished graph around the known faults of onnxruntime's CPU kernels and optimisers.

It works on ONNX, so it serves a user's `.onnx` file and the graphs that we compile alike. A fault is dealt with here
when a sample may not show it, or when the unoptimised graph has it too.
"""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import onnx_ir as ir
from msgspec.structs import replace

from torchless._compiler import editing
from torchless._compiler.repairs import (
    attention,
    convolutions,
    hazards,
    norms,
    pools,
    quantization,
    saturation,
    scatters,
    sums,
)
from torchless._core.manifest import Graph
from torchless._core.signature import Spec


@dataclass(frozen=True)
class _Pass:
    operators: Collection[str]
    """A graph with none of these needs no such change, and need not be parsed."""
    apply: Callable[[ir.Model], bool]
    """Returns whether it changed anything."""
    fusion: str | None = None
    """Its name, if it only stands in for an unsound optimiser, and the answers are right without it."""
    is_for_cpu_only: bool = False


_FIRST_OPSET = 7  # the nodes that the passes add had other attributes before it

_PASSES = (
    _Pass({"Conv"}, convolutions.spell_out_padding),
    _Pass({"ReduceMean"}, norms.fuse_norms, fusion="norms", is_for_cpu_only=True),
    _Pass({"DequantizeLinear"}, quantization.dequantize_odd_biases),
    _Pass({"QuantizeLinear"}, quantization.quantize_biases, fusion="int32 biases", is_for_cpu_only=True),
    _Pass({"QuantizeLinear"}, quantization.keep_in_float),
    _Pass({"QuantizeLinear"}, quantization.hide_scales_by_channel),
    _Pass({"QuantizeLinear"}, quantization.keep_outputs_unrounded),
    _Pass(saturation.OPERATORS, saturation.make_weights_unsigned, is_for_cpu_only=True),
    _Pass(attention.OPERATORS, attention.attend_in_blocks, is_for_cpu_only=True),
    _Pass(sums.OPERATORS, sums.make_long_sums_precise, is_for_cpu_only=True),
    _Pass({"ScatterND"}, scatters.scatter_in_order),
    _Pass(pools.OPERATORS, pools.hide_sizes),  # last, because it erases the shapes that the others read
)
FUSIONS = frozenset(step.fusion for step in _PASSES if step.fusion)


@dataclass(frozen=True)
class Repaired:
    graph: Graph
    fusions: frozenset[str]
    """Those of `FUSIONS` that it has."""
    operators: frozenset[str]
    """The operators that the graph had before."""
    size_names: Mapping[str, Sequence[str]]
    """What each input calls its sizes, with "" for one that has no name."""


def for_cpu(
    graph: Graph, folder: Path, without: Collection[str] = (), suffix: str = ".cpu.onnx", inputs: Sequence[Spec] = ()
) -> Repaired:
    """The graph for the CPU provider, in a new file if it had to change. `without` names fusions to leave out.

    The bounds of the method's `inputs` spare it the repairs that only larger sizes need.
    """
    return _repaired(graph, folder, [step for step in _PASSES if step.fusion not in without], suffix, inputs)


def for_other_providers(graph: Graph, folder: Path) -> Graph:
    """Takes the CPU provider's graph. What is repaired here is for the nodes that a provider leaves to the CPU."""
    original = replace(graph, file=graph.unrepaired_file or graph.file, unrepaired_file=None)
    return _repaired(original, folder, [step for step in _PASSES if not step.is_for_cpu_only], ".portable.onnx").graph


def _repaired(
    graph: Graph, folder: Path, passes: Sequence[_Pass], suffix: str, inputs: Sequence[Spec] = ()
) -> Repaired:
    if graph.file is None:
        return Repaired(graph, frozenset(), frozenset(), {})
    path = folder / graph.file
    proto = editing.read_typed(path)
    operators = frozenset(node.op_type for node in editing.nodes_in(proto))
    graph = replace(graph, turned_off=(*graph.turned_off, *hazards.unsafe_optimizers(proto)))
    shapes = {value.name: value.type.tensor_type.shape for value in proto.graph.input}
    size_names = {name: [size.dim_param for size in shape.dim] for name, shape in shapes.items()}

    steps = [step for step in passes if not operators.isdisjoint(step.operators)]
    if steps:
        model = editing.editable(proto, folder)
        model.meta[attention.BOUNDS] = {
            size: bound
            for name, spec in zip(graph.inputs, inputs, strict=False)
            for size, bound in zip(size_names.get(name or "", ()), spec.max_shape or (), strict=False)
            if bound is not None
        }
        steps = [step for step in steps if editing.opset_of(model) >= _FIRST_OPSET and step.apply(model)]
    if steps:
        new_path = path.with_suffix(suffix)
        editing.write(model, new_path)
        graph = replace(graph, file=new_path.name, unrepaired_file=graph.file)
    return Repaired(graph, frozenset(step.fusion for step in steps if step.fusion), operators, size_names)
