"""Causal language models, with transformers' static KV cache."""

import itertools
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.export import Dim
from transformers.integrations.executorch import TorchExportableModuleForDecoderOnlyLM

from torchless_service._cli.exporting import prose
from torchless_service._cli.exporting.checkpoint import Checkpoint
from torchless_service._cli.exporting.recipe import Case, Recipe, Tensors
from torchless_service._cli.exporting.tokenizer import save_tokenizer

_DEFAULT_CONTEXT = 2048
_SAMPLE_LENGTH = 128


def decoder(checkpoint: Checkpoint, folder: Path) -> Recipe:
    model = checkpoint.model(transformers.AutoModelForCausalLM)
    tokenizer = checkpoint.tokenizer()
    save_tokenizer(tokenizer, folder)
    model.config.save_pretrained(folder)
    model.generation_config.to_json_file(folder / "generation_config.json")

    positions = _num_positions(model.config.get_text_config())
    context = checkpoint.max_length(positions, default=min(positions or _DEFAULT_CONTEXT, _DEFAULT_CONTEXT))
    notes = []
    if positions and context < positions and not checkpoint.requested_length:
        notes.append(f"a conversation can have {context} tokens; --max-length raises that, up to {positions}")

    length = min(_SAMPLE_LENGTH, context - 1)
    texts = [tokenizer(text, return_tensors="pt")["input_ids"][:, :length] for text in _texts(tokenizer)]
    checks = [*_conversation(model, texts[0]), *_conversation(model, texts[1][:, :8])]
    samples = [Case(_inputs(ids, 0, ids.shape[1])) for ids in texts]  # their logits would take tens of megabytes

    model.config.get_text_config().use_cache = True  # training often leaves it off
    model.generation_config = transformers.GenerationConfig(use_cache=True, cache_implementation="static")
    cached = TorchExportableModuleForDecoderOnlyLM(model, batch_size=1, max_cache_len=context).model
    tokens = Dim("tokens", max=context - 1)
    return Recipe(cached, {"input_ids": {1: tokens}, "cache_position": {0: tokens}}, samples, checks, notes)


def _num_positions(config: Any) -> int | None:
    """A static cache cannot slide, so a model that attends to a window is right only for that many tokens."""
    limits = [getattr(config, name, None) for name in ("max_position_embeddings", "sliding_window")]
    return min(filter(None, limits), default=None)


def _texts(tokenizer: Any) -> list[str]:
    texts = list(prose.PARAGRAPHS[:4])
    if tokenizer.chat_template:
        roles = [{"role": "user", "content": prose.QUESTION}, {"role": "assistant", "content": prose.ANSWER}]
        texts[-1] = tokenizer.apply_chat_template(roles, tokenize=False)
    return texts


def _conversation(model: Any, ids: Any) -> list[Case]:
    """A prompt in two parts and then single tokens, which must give the logits of one pass with no cache."""
    logits = model(input_ids=ids, use_cache=False).logits
    length = ids.shape[1]
    cuts = [0, length // 2, length - 2, length - 1, length]
    return [Case(_inputs(ids, start, end), {"logits": logits[:, start:end]}) for start, end in itertools.pairwise(cuts)]


def _inputs(ids: Any, start: int, end: int) -> Tensors:
    return {"input_ids": ids[:, start:end], "cache_position": torch.arange(start, end)}
