"""Exports SmolLM2-135M with ExecuTorch's own recipe: a KV cache, its attention operator, XNNPACK and dynamic prefill.

    python examples/export_llm.py smollm2.pte [--quantize] [--context 1024]

It needs `executorch` and `huggingface_hub`, takes over ten minutes, and puts the tokenizer beside the program.
"""

import argparse
import json
import os
import shutil
import tempfile
from pathlib import Path
from typing import Any

import executorch
import torch
from executorch.examples.models.llama.export_llama_lib import export_llama
from executorch.extension.llm.export.config.llm_config import LlmConfig, ModelType
from huggingface_hub import hf_hub_download
from safetensors.torch import load_file

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
LONGEST_PREFILL = 128
ASSETS = ("tokenizer.json", "tokenizer_config.json", "config.json", "generation_config.json")

# From Hugging Face's names to ExecuTorch's, whose own converter needs torchtune.
RENAMED = {
    "model.": "",
    "embed_tokens": "tok_embeddings",
    "input_layernorm": "attention_norm",
    "post_attention_layernorm": "ffn_norm",
    "mlp.gate_proj": "feed_forward.w1",
    "mlp.down_proj": "feed_forward.w2",
    "mlp.up_proj": "feed_forward.w3",
    **{f"self_attn.{letter}_proj": f"attention.w{letter}" for letter in "qkvo"},
}


def checkpoint(weights: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    weights = {name: weight for name, weight in weights.items() if name != "lm_head.weight"}
    for old, new in RENAMED.items():
        weights = {name.replace(old, new): weight for name, weight in weights.items()}
    return weights | {"output.weight": weights["tok_embeddings.weight"]}


def architecture(config: dict[str, Any]) -> dict[str, Any]:
    return {
        "dim": config["hidden_size"],
        "hidden_dim": config["intermediate_size"],
        "n_layers": config["num_hidden_layers"],
        "n_heads": config["num_attention_heads"],
        "n_kv_heads": config["num_key_value_heads"],
        "norm_eps": config["rms_norm_eps"],
        "rope_theta": config.get("rope_parameters", config)["rope_theta"],
        "head_dim": config.get("head_dim"),
        "vocab_size": config["vocab_size"],
        "use_hf_rope": True,
    }


def recipe_for(
    config: dict[str, Any], weights: dict[str, torch.Tensor], output: Path, context: int, scratch: Path
) -> LlmConfig:
    # The exporter runs the flatc that ships inside its wheel.
    os.environ["PATH"] += os.pathsep + str(Path(executorch.__path__[0]) / "data/bin")
    torch.save(checkpoint(weights), scratch / "weights.pth")
    (scratch / "params.json").write_text(json.dumps(architecture(config)))

    recipe = LlmConfig()
    recipe.base.model_class = ModelType.smollm2
    recipe.base.checkpoint = str(scratch / "weights.pth")
    recipe.base.params = str(scratch / "params.json")
    recipe.base.metadata = json.dumps({"get_bos_id": config["bos_token_id"], "get_eos_ids": [config["eos_token_id"]]})
    recipe.model.use_kv_cache = recipe.model.use_sdpa_with_kv_cache = recipe.model.enable_dynamic_shape = True
    recipe.backend.xnnpack.enabled = recipe.backend.xnnpack.extended_ops = True
    recipe.export.max_seq_length = min(LONGEST_PREFILL, context)
    recipe.export.max_context_length = context
    recipe.export.output_name = str(output)
    return recipe


def export(output: Path, quantize: bool, context: int, scratch: Path) -> None:
    config = json.loads(Path(hf_hub_download(MODEL, "config.json")).read_text())
    recipe = recipe_for(config, load_file(hf_hub_download(MODEL, "model.safetensors")), output, context, scratch)
    if quantize:
        recipe.quantization.qmode = "8da4w"
        recipe.quantization.group_size = 32
        recipe.quantization.embedding_quantize = "8,0"
    export_llama(recipe)
    for name in ASSETS:
        shutil.copyfile(hf_hub_download(MODEL, name), output.with_name(name))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("output", type=Path, help="the .pte file to write")
    parser.add_argument("--quantize", action="store_true", help="8da4w: 8-bit activations and 4-bit weights")
    parser.add_argument("--context", type=int, default=1024, help="how many tokens the KV cache holds")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        export(arguments.output.resolve(), arguments.quantize, arguments.context, Path(scratch))


if __name__ == "__main__":
    main()
