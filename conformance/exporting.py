"""Exports with the real exporters, and compares torchless with what PyTorch computes."""

import os
from importlib.util import find_spec
from pathlib import Path

import ml_dtypes
import torch
from torch.utils import _pytree as pytree

from tests.operators.comparing import assert_same as assert_same

# ExecuTorch's exporter runs the flatc that ships inside its wheel.
os.environ["PATH"] += os.pathsep + str(Path(find_spec("executorch").submodule_search_locations[0]) / "data/bin")


class Function(torch.nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *args):
        # torch.export.save cannot name the result types of `max`, `sort` and the like.
        is_named = pytree.is_structseq_instance
        return pytree.tree_map(lambda x: tuple(x) if is_named(x) else x, self.function(*args), is_leaf=is_named)


def export(function, inputs, dynamic=None):
    return torch.export.export(Function(function), copied(inputs), dynamic_shapes=dynamic and (tuple(dynamic),))


def save_pt2(program, path):
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)  # it names paths of the machine that exported
    torch.export.save(program, path)
    return path


def save_pte(programs, path, partitioner=None, constant_methods=None, **config):
    from executorch import exir

    edge = exir.to_edge_transform_and_lower(
        programs,
        partitioner=[partitioner] if partitioner else None,
        constant_methods=constant_methods,
        compile_config=exir.EdgeCompileConfig(_check_ir_validity=False),
    )
    manager = edge.to_executorch(exir.ExecutorchBackendConfig(**config))
    path.write_bytes(manager.buffer)
    manager.write_tensor_data_to_file(str(path.parent))
    return path


def copied(tree):
    return pytree.tree_map_only(torch.Tensor, lambda tensor: tensor.detach().clone(), tree)


def to_values(tree):
    """The leaves as torchless takes and gives them."""
    return [to_numpy(leaf) if torch.is_tensor(leaf) else leaf for leaf in pytree.tree_leaves(tree)]


def to_numpy(tensor):
    tensor = tensor.detach().resolve_neg().resolve_conj().clone(memory_format=torch.contiguous_format)
    return tensor.float().numpy().astype(ml_dtypes.bfloat16) if tensor.dtype == torch.bfloat16 else tensor.numpy()


def eager(function, inputs):
    with torch.no_grad():
        return to_values(function(*copied(inputs)))
