"""Real architectures at a length that runs in blocks: PyTorch's answers, with no tensor of all the scores."""

import numpy as np
import onnx_ir as ir
import pytest
import torch

import torchless
from scripts.make_attention_fixtures import export, inputs, tiny_model
from tests.compiled import operator_counts

_TOKENS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 1, "cls_token_id": 1, "sep_token_id": 1}
CASES = [
    ("bert", ".pte", {}),
    ("bert", ".onnx", {}),
    ("bert", ".pt2", {"attn_implementation": "eager"}),
    ("distilbert", ".pt2", {"hidden_dim": 16}),
    ("xlm-roberta", ".pt2", {}),
    ("modernbert", ".pt2", _TOKENS),
    ("t5", ".pt2", {"d_kv": 4, "d_ff": 16}),
    ("llama", ".pte", {"num_key_value_heads": 2}),
    ("llama", ".pt2", {"num_key_value_heads": 1, "attn_implementation": "eager"}),
]


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize(("name", "suffix", "options"), CASES)
def test_long_attention_runs_in_blocks(name, suffix, options, tmp_path):
    model = tiny_model(name, **options)
    export(model, tmp_path / f"model{suffix}")
    with torchless.load(tmp_path / f"model{suffix}") as module:
        for length in (9, 1201):
            given = inputs(3, length)
            with torch.no_grad():
                expected = model(*given).numpy()
            np.testing.assert_allclose(module.forward(*map(np.asarray, given))[0], expected, rtol=1e-3, atol=2e-4)
        assert not module.method_meta().get("warnings")
        executable = module._executable
        graph = ir.load(executable.folder / executable.manifest.methods["forward"].graph.file).graph
    assert not {"Attention", "Softmax"} & {node.op_type for node in graph}
    assert [node.op_type for node in graph.all_nodes()].count("Loop") == 2


@pytest.mark.filterwarnings("ignore")
def test_int8_layers_surround_the_blocks(tmp_path):
    model = tiny_model("bert", hidden_size=64, intermediate_size=64, initializer_range=0.05)
    export(model, tmp_path / "model.pt2")
    given = inputs(3, 1201)
    with torch.no_grad():
        expected = model(*given).numpy()
    with torchless.load(tmp_path / "model.pt2", precision="int8") as module:
        counts = operator_counts(module)
        np.testing.assert_allclose(module.forward(*map(np.asarray, given))[0], expected, atol=0.05)
    assert (counts["Loop"], counts["MatMulIntegerToFloat"] > 0) == (2, True)
