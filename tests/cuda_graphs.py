"""The graph that the CUDA provider would get, made on a machine that cannot run it."""

import shutil

from msgspec.structs import replace

import torchless
from torchless._compiler.tuning.adapting import adapted
from torchless._core.machine import CUDA


def graphs_for_cuda(path, folder):
    """Compiles the program into `folder`, and gives its graph as it was traced and as it is adapted."""
    executable = torchless.load(path)._executable
    shutil.copytree(executable.folder, folder, dirs_exist_ok=True)
    graph = executable.manifest.methods["forward"].graph
    traced = replace(graph, file=graph.unrepaired_file or graph.file)
    return traced, adapted(traced, folder, (CUDA,))
