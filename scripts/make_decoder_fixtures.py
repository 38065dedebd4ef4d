"""Exports tiny language models with transformers' own exporter, and stores transformers' logits beside each.

    python -m scripts.make_decoder_fixtures [NAME...]

Each folder under `tests/fixtures/decoders` has a program and `expected.npz`, with `tokens` and the `logits` at
`positions`. The weights are random and seeded, so `tiny_model` gives another script the very same model.
"""

import functools
import sys
import tempfile
import zipfile
from pathlib import Path

import numpy as np
import torch
from torch.export import Dim, ExportedProgram
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedModel
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

FOLDER = Path(__file__).parents[1] / "tests/fixtures/decoders"
VOCABULARY = 512
CONTEXT = 256
POSITIONS = [*range(12), 39, 130, CONTEXT - 1]

_COMMON = {
    "vocab_size": VOCABULARY,
    "max_position_embeddings": CONTEXT,
    "hidden_size": 32,
    "num_hidden_layers": 2,
    "initializer_range": 0.2,  # large enough for the context to matter, and for the likeliest token to stand out
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": None,
    "tie_word_embeddings": True,
}
_GROUPED = {"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 16, "intermediate_size": 64}
ARCHITECTURES = {
    "llama": _GROUPED,
    "gpt2": {"num_attention_heads": 2},
    "qwen2": _GROUPED,
    "qwen3": _GROUPED,
    "gemma": _GROUPED,
    "gemma2": _GROUPED | {"sliding_window": CONTEXT},
    "gemma3_text": _GROUPED | {"sliding_window": 16, "layer_types": ["sliding_attention", "full_attention"]},
    "mistral": _GROUPED | {"sliding_window": None},
    "phi": {"num_attention_heads": 2, "intermediate_size": 64},
    "phi3": {"num_attention_heads": 2, "intermediate_size": 64},
    "gpt_neox": {"num_attention_heads": 2, "intermediate_size": 64},
}


def tiny_model(architecture: str, **settings: object) -> PreTrainedModel:
    torch.manual_seed(0)
    config = AutoConfig.for_model(architecture, **_COMMON | ARCHITECTURES[architecture] | settings)
    model = AutoModelForCausalLM.from_config(config).eval()
    with torch.no_grad():
        for weight in model.parameters():
            if weight.ndim == 1:  # biases and gains start at 0 and 1, which would hide a lost one
                weight += 0.1 * torch.randn_like(weight)
    return model


def with_static_cache(model: PreTrainedModel, context: int = CONTEXT, one_token: bool = False) -> ExportedProgram:
    model.generation_config.update(use_cache=True, cache_implementation="static")
    exportable = TorchExportableModuleForDecoderOnlyLM(model, batch_size=1, max_cache_len=context)
    count = 1 if one_token else 3
    tokens = Dim("tokens", max=context - 1)
    sizes = None if one_token else {"input_ids": {1: tokens}, "cache_position": {0: tokens}}
    example = torch.ones(1, count, dtype=torch.int64)
    return exportable.export(example, cache_position=torch.arange(count), dynamic_shapes=sizes, strict=False)


class Uncached(torch.nn.Module):
    def __init__(self, model: PreTrainedModel) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.model(input_ids=input_ids, attention_mask=attention_mask, use_cache=False).logits


def without_cache(model: PreTrainedModel) -> ExportedProgram:
    example = tuple(torch.ones(1, 3, dtype=torch.int64) for _ in range(2))
    sizes = ({1: Dim("tokens", max=CONTEXT)},) * 2
    return torch.export.export(Uncached(model), example, dynamic_shapes=sizes)


def save(program: ExportedProgram, path: Path) -> None:
    """Leaves out the stack traces, which name this machine's paths, and compresses the rest."""
    for module in program.graph_module.modules():
        for node in module.graph.nodes if isinstance(module, torch.fx.GraphModule) else ():
            node.meta.pop("stack_trace", None)
    with tempfile.TemporaryDirectory() as scratch:
        plain = Path(scratch, path.name)
        torch.export.save(program, plain)
        with zipfile.ZipFile(plain) as source, zipfile.ZipFile(path, "w", zipfile.ZIP_DEFLATED) as target:
            for name in source.namelist():
                target.writestr(name, source.read(name))


def save_expected(model: PreTrainedModel, folder: Path) -> None:
    tokens = np.random.default_rng(0).integers(VOCABULARY, size=(3, CONTEXT))
    with torch.no_grad():
        logits = model(torch.from_numpy(tokens), use_cache=False).logits[:, POSITIONS].numpy()
    folder.mkdir(parents=True, exist_ok=True)
    np.savez_compressed(folder / "expected.npz", tokens=tokens, positions=POSITIONS, logits=logits)


def with_executorch(model: PreTrainedModel, path: Path, one_token: bool = False) -> None:
    """With `one_token`, it is the recipe at its plainest: fixed shapes, no custom operator and no delegate."""
    from examples import export_llm  # ExecuTorch is slow to import, and few need it

    with tempfile.TemporaryDirectory() as scratch:
        recipe = export_llm.recipe_for(model.config.to_dict(), model.state_dict(), path, CONTEXT, Path(scratch))
        if one_token:
            recipe.model.use_sdpa_with_kv_cache = False
            recipe.model.enable_dynamic_shape = False
            recipe.backend.xnnpack.enabled = False
        export_llm.export_llama(recipe)


def main() -> None:
    llama = functools.partial(tiny_model, "llama")
    fixtures = {
        "llama": (llama, with_static_cache),
        "gpt2": (functools.partial(tiny_model, "gpt2"), with_static_cache),
        "gemma3": (functools.partial(tiny_model, "gemma3_text"), with_static_cache),
        "uncached": (llama, without_cache),
        "executorch": (llama, None),
        "executorch-one-token": (llama, None),
    }
    for name in sys.argv[1:] or fixtures:
        make, export = fixtures[name]
        model = make()
        save_expected(model, FOLDER / name)
        if export:
            save(export(model), FOLDER / name / "model.pt2")
        else:
            with_executorch(model, FOLDER / name / "model.pte", one_token=name.endswith("one-token"))


if __name__ == "__main__":
    main()
