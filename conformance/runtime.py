"""Runs a program on ExecuTorch's own runtime and on torchless, both whole and step by step."""

import executorch.kernels.quantized  # noqa: F401 - registers its kernels
import numpy as np
import torch
from executorch.extension.pybindings.portable_lib import _load_for_executorch

import torchless
from conformance.exporting import assert_same, copied, to_values


class Model(torch.nn.Module):
    """`function(self, *inputs)`, with layers and buffers of its own."""

    def __init__(self, function, **members):
        super().__init__()
        self.function = function
        for name, member in members.items():
            (self.register_buffer if torch.is_tensor(member) else self.add_module)(name, member)
        self.eval()

    def forward(self, *inputs):
        return self.function(self, *inputs)


def each(*layers):
    """A model that gives its input to every layer."""
    return Model(lambda self, x: [layer(x) for layer in self.layers], layers=torch.nn.ModuleList(layers))


def on_executorch(path, data=None):
    """A function that calls the program's `forward`, keeping its state."""
    module = _load_for_executorch(str(path), data and str(data))
    return lambda *inputs: copied(module.forward(inputs))


def stepped(module, name, inputs):
    method = module.method(name)
    method.set_inputs(inputs)
    while method.step():
        pass
    return method.get_outputs()


def assert_runs_like(oracle, path, calls, data=(), compare=assert_same):
    """Makes each call in turn, so state carries over. Returns the module."""
    module = torchless.load(path, data, threads=1)
    stepping = module.clone()
    for inputs in calls:
        with torch.no_grad():
            want = to_values(oracle(*copied(inputs)))
        compare(module.forward(*to_values(inputs)), want)
        compare(stepped(stepping, "forward", to_values(inputs)), want)
    return module


def within_steps(steps):
    """Compares quantised results, each of which may round to the level next to the oracle's, though few do."""

    def compare(got, want):
        for found, wanted, step in zip(got, want, steps, strict=True):
            assert (found.dtype, found.shape) == (wanted.dtype, wanted.shape)
            levels = np.abs(found.astype(float) - wanted.astype(float)) / step
            assert levels.max() < 1.01
            assert (levels > 0.01).mean() < 0.1

    return compare
