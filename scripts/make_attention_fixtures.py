"""Exports tiny models that take long inputs, and stores PyTorch's answers for some positions of one.

    python -m scripts.make_attention_fixtures

Each file under `tests/fixtures/attention` is named for its model, whose inputs and answers are in `MODEL.npz`.
"""

from pathlib import Path

import numpy as np
import onnx
import torch
from executorch.exir import to_edge
from torch.export import Dim
from torch.nn.functional import scaled_dot_product_attention
from transformers import AutoConfig, AutoModel, T5EncoderModel

from scripts.make_decoder_fixtures import save

FOLDER = Path(__file__).parents[1] / "tests/fixtures/attention"
LONGEST = 8192
VOCABULARY = 50
_SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 16,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "intermediate_size": 16,
    "max_position_embeddings": LONGEST,
    "initializer_range": 0.5,  # large enough for each query to prefer some keys
    "use_cache": False,
}


class Encoder(torch.nn.Module):
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model.eval()

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask).last_hidden_state


class Causal(torch.nn.Module):
    """Four heads of queries share two of keys and values."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding = torch.nn.Embedding(VOCABULARY, 32)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        heads = (self.embedding(input_ids) + attention_mask[..., None]).unflatten(2, (8, 4)).transpose(1, 2)
        query, key, value = heads.split([4, 2, 2], 1)
        is_grouped = not torch.onnx.is_in_onnx_export()  # that exporter refuses `enable_gqa`
        if not is_grouped:
            key, value = (tensor.repeat_interleave(2, 1) for tensor in (key, value))
        result = scaled_dot_product_attention(query, key, value, is_causal=True, enable_gqa=is_grouped)
        return result.transpose(1, 2).flatten(2)


def tiny_model(name: str, **options: object) -> torch.nn.Module:
    """`name` is `causal`, or a `model_type` of transformers."""
    torch.manual_seed(0)
    if name == "causal":
        return Causal().eval()
    config = AutoConfig.for_model(name, **_SIZES | options)
    model = T5EncoderModel(config) if name == "t5" else AutoModel.from_config(config)
    positions = getattr(getattr(model, "embeddings", None), "position_embeddings", None)
    if positions is not None:  # a table that repeats is small once it is compressed
        positions.weight.data = positions.weight.data[torch.arange(positions.num_embeddings) % 7]
    return Encoder(model).eval()


def inputs(batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """The first row is padded on the right and the second on the left. The third is nothing but padding."""
    mask = torch.ones(batch, length, dtype=torch.int64)
    mask[:1, length * 3 // 4 :] = 0
    mask[1:2, : length // 3] = 0
    mask[2:3] = 0
    return torch.randint(2, VOCABULARY, (batch, length), generator=torch.Generator().manual_seed(0)), mask


def export(model: torch.nn.Module, path: Path) -> None:
    """A `.pt2`, `.pte` or `.onnx`. The sizes vary, unless the name has `fixed` in it."""
    example = inputs(2, 12)
    if "fixed" in path.name:
        save(torch.export.export(model, inputs(1, LONGEST)), path)
    elif path.suffix == ".pt2":
        save(torch.export.export(model, example, dynamic_shapes=[{0: Dim.AUTO, 1: Dim.AUTO}] * 2), path)
    elif path.suffix == ".pte":
        sizes = {1: Dim("length", max=LONGEST // 4)}
        program = torch.export.export(model, inputs(3, 12), dynamic_shapes=[sizes] * 2)
        path.write_bytes(to_edge(program).to_executorch().buffer)
    else:
        names = ["input_ids", "attention_mask"]
        axes = {name: {0: "batch", 1: "length"} for name in names}
        torch.onnx.export(model, example, path, input_names=names, dynamic_axes=axes, dynamo=False, opset_version=14)
        exported = onnx.load(path)
        for node in exported.graph.node:
            node.ClearField("doc_string")  # which names this machine's paths
        onnx.save(exported, path)


def main() -> None:
    FOLDER.mkdir(exist_ok=True)
    files = {
        "bert": ["bert.pt2", "bert.fixed.pt2"],
        "llama": ["llama.pt2", "llama.onnx"],
        "causal": ["causal.pt2", "causal.pte", "causal.onnx"],
    }
    for name, names in files.items():
        model = tiny_model(name, **{"num_key_value_heads": 2} if name == "llama" else {})
        stored = {}
        for batch, length in ((3, 20), (3, 1201), (1, LONGEST)):
            input_ids, attention_mask = inputs(batch, length)
            positions = np.linspace(0, length - 1, 20).astype(int)
            with torch.no_grad():
                expected = model(input_ids, attention_mask)[:, positions]
            arrays = {"ids": input_ids, "mask": attention_mask, "positions": positions, "expected": expected}
            stored |= {f"{key}{length}": np.asarray(array) for key, array in arrays.items()}
        np.savez_compressed(FOLDER / f"{name}.npz", **stored)
        for file in names:
            export(model, FOLDER / file)


if __name__ == "__main__":
    main()
