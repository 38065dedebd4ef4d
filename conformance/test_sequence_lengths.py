"""Recurrent layers export with a varying sequence length only under PyTorch's while_loop decompositions."""

import pytest
import torch
from torch import nn
from torch.export import Dim, _patches

import torchless
from conformance.case import floats
from conformance.exporting import assert_same, eager, export, save_pt2


@pytest.mark.parametrize(("kind", "options"), [("lstm", {}), ("lstm", {"proj_size": 3}), ("gru", {})])
def test_any_length_but_0_runs(kind, options, tmp_path):
    layer = getattr(nn, kind.upper())(5, 20, bidirectional=True, **options).eval()
    dispatch_cache = getattr(torch.ops.aten, kind).input._dispatch_cache  # it outlives a change of decomposition
    dispatch_cache.clear()
    with getattr(_patches, f"register_{kind}_while_loop_decomposition")():
        program = export(layer, (floats(4, 2, 5),), [{0: Dim.DYNAMIC}])
    dispatch_cache.clear()
    module = torchless.load(save_pt2(program, tmp_path / "model.pt2"), threads=1)
    for length in (1, 9):
        x = floats(length, 2, 5)
        assert_same(module.forward(x.numpy()), eager(layer, [x]))
    with pytest.raises(torchless.InvalidArgumentError):
        module.forward(floats(0, 2, 5).numpy())
