"""Spells a graph so that the CUDA provider takes it. Each node left to the CPU costs two copies between devices."""

from pathlib import Path

from msgspec.structs import replace

from torchless._compiler import editing
from torchless._compiler.tuning.cuda.dtypes import keep_float16, widen_integers
from torchless._compiler.tuning.cuda.spellings import spell_out
from torchless._core.manifest import Graph
from torchless._trace.kernel_table import OPSET


def adapt(graph: Graph, folder: Path) -> Graph:
    """The graph in a new file, or the same one if it needs no change."""
    path = folder / str(graph.file)
    model = editing.editable(editing.read_typed(path), folder)
    steps = [keep_float16, widen_integers] if editing.opset_of(model) == OPSET else []  # the tables are for that one
    changes = [step(model) for step in (*steps, spell_out)]
    if not any(changes):
        return graph
    adapted = path.with_suffix(".cuda.onnx")
    editing.write(model, adapted)
    return replace(graph, file=adapted.name)
