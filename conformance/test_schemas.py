"""No file stores an operator's signature, so a lowering's own must be PyTorch's: names, order and defaults."""

import inspect

import pytest
import torch

from torchless._ops import LOWERINGS
from torchless._ops.support.registry import PLACEMENT


def schema_of(name):
    _, packet, overload = name.split(".")
    for spelling in (packet, f"{packet}_"):
        if hasattr(torch.ops.aten, spelling) and overload in getattr(torch.ops.aten, spelling).overloads():
            return getattr(getattr(torch.ops.aten, spelling), overload)._schema
    pytest.fail(f"PyTorch has no {name}")


def plain(default):
    """A default in a form that compares: `int[2] stride=1` is [1, 1] to torch, and may be 1 or (1,) to us."""
    if isinstance(default, list | tuple):
        return default[0] if len(set(default)) == 1 else tuple(default)
    return {"int64": 4}.get(str(default), default)


@pytest.mark.parametrize("name", [name for name in LOWERINGS if name.startswith("aten.")])
def test_signature_is_the_schema(name):
    lowering, arguments = LOWERINGS[name], list(schema_of(name).arguments)
    while lowering.takes_placement and len(arguments) > len(lowering.parameters) and arguments[-1].name in PLACEMENT:
        arguments.pop()
    assert list(lowering.parameters)[: len(arguments)] == [argument.name for argument in arguments]
    for argument in arguments:
        if argument.has_default_value() and argument.name not in PLACEMENT:
            assert plain(lowering.parameters[argument.name].default) == plain(argument.default_value), argument.name
    # A function that serves several overloads may have more parameters than this one.
    extra = list(lowering.parameters.values())[len(arguments) :]
    assert all(parameter.default is not inspect.Parameter.empty for parameter in extra)
