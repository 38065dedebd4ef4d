"""Spells a graph as its execution provider needs it."""

from pathlib import Path

from torchless._compiler.tuning import cuda, openvino
from torchless._core.machine import CUDA, OPENVINO
from torchless._core.manifest import Graph


def adapted(graph: Graph, folder: Path, providers: tuple[str, ...]) -> Graph:
    """The graph as the providers need it, which for one that they would get wrong is on the CPU provider."""
    if graph.file and OPENVINO in providers:
        return openvino.adapt(graph, folder)
    if graph.file and providers[0] == CUDA:  # TensorRT, when it comes first, has kernels and types of its own
        return cuda.adapt(graph, folder)
    return graph
