"""Embedders, rerankers and text classifiers."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import transformers
from torch.export import Dim

from torchless_service._cli.exporting import prose
from torchless_service._cli.exporting.checkpoint import NO_CODE, Checkpoint
from torchless_service._cli.exporting.recipe import ExportError, Recipe, Tensors, answered
from torchless_service._cli.exporting.tokenizer import save_tokenizer

_INPUTS = ("input_ids", "attention_mask", "token_type_ids")
_SENTENCE_FILES = ("modules.json", "1_Pooling/config.json", "config_sentence_transformers.json")
_ROWS_IN_A_SAMPLE = 8
_LONGEST_CHECK = 1024
_NO_LIMIT = 10**9  # transformers gives 1e30 as the limit of a tokenizer that has none


class _Scorer(torch.nn.Module):  # type: ignore[misc]
    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: Any, attention_mask: Any, token_type_ids: Any = None) -> Tensors:
        inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
        if token_type_ids is not None:
            inputs["token_type_ids"] = token_type_ids
        return self._outputs(inputs)

    def _outputs(self, inputs: Tensors) -> Tensors:
        return {"logits": self.model(**inputs).logits}


class _Embedder(_Scorer):
    """Pools inside the program, so that int8 is measured on the very vectors that callers get."""

    def _outputs(self, inputs: Tensors) -> Tensors:
        return {"sentence_embedding": self.model(inputs)["sentence_embedding"]}


def embedder(checkpoint: Checkpoint, folder: Path) -> Recipe:
    from sentence_transformers import SentenceTransformer  # here, since it takes seconds

    settings = checkpoint.json("config_sentence_transformers.json") or {}
    if settings.get("model_type", "SentenceTransformer") != "SentenceTransformer":
        raise ExportError(f"{checkpoint.name} is a {settings['model_type']}, which gives no single vector for a text")
    model = SentenceTransformer(checkpoint.name, device="cpu", model_kwargs={"dtype": torch.float32}, **NO_CODE)
    # sentence-transformers does not tell of weights that are missing.
    checkpoint.model(type(model.transformers_model), unused=("pooler.",))
    has_prompt = bool(model.prompts.get(model.default_prompt_name))
    if has_prompt and not all(getattr(module, "include_prompt", True) for module in model):
        raise ExportError(
            f"{checkpoint.name} leaves its default prompt out of the pooling, which torch.export cannot trace. Export "
            "its transformer alone into the model's own folder, and the server will do the pooling."
        )
    for file in _SENTENCE_FILES:
        checkpoint.copy(file, folder)
    max_length = _save_assets(checkpoint, model.transformers_model, model.tokenizer, folder)
    limits = checkpoint.json("sentence_bert_config.json")
    if limits:
        (folder / "sentence_bert_config.json").write_text(json.dumps(limits | {"max_seq_length": max_length}))
    return _recipe(_Embedder(model), model.tokenizer, max_length, prose.TEXTS)


def reranker(checkpoint: Checkpoint, folder: Path) -> Recipe:
    model = checkpoint.model(transformers.AutoModelForSequenceClassification)
    if model.config.num_labels != 1:
        raise ExportError(f"a reranker gives one score, but {checkpoint.name} gives {model.config.num_labels}")
    tokenizer = checkpoint.tokenizer()
    max_length = _save_assets(checkpoint, model, tokenizer, folder)
    return _recipe(_Scorer(model), tokenizer, max_length, prose.QUERIES_WITH_DOCUMENTS)


def classifier(checkpoint: Checkpoint, folder: Path) -> Recipe:
    model = checkpoint.model(transformers.AutoModelForSequenceClassification)
    tokenizer = checkpoint.tokenizer()
    max_length = _save_assets(checkpoint, model, tokenizer, folder)
    return _recipe(_Scorer(model), tokenizer, max_length, prose.TEXTS)


def _save_assets(checkpoint: Checkpoint, model: Any, tokenizer: Any, folder: Path) -> int:
    """Returns the most tokens that the program is to take."""
    positions = _num_positions(model)
    limits = [limit for limit in (positions, tokenizer.model_max_length) if limit and limit < _NO_LIMIT]
    tokenizer.model_max_length = checkpoint.max_length(positions, default=min(limits, default=None))
    tokenizer.padding_side = "right"  # as the server pads
    save_tokenizer(tokenizer, folder)
    model.config.save_pretrained(folder)
    model.config.use_cache = False  # a decoder's cache is no tensor
    return int(tokenizer.model_max_length)


def _num_positions(model: Any) -> int | None:
    count = int(getattr(model.config, "max_position_embeddings", -1))
    if count < 0:
        return None
    # RoBERTa and its kin number their positions from the one after the padding's.
    table = getattr(getattr(model.base_model, "embeddings", None), "position_embeddings", None)
    padding = getattr(table, "padding_idx", None)
    return count if padding is None else count - int(padding) - 1


def _recipe(model: _Scorer, tokenizer: Any, max_length: int, texts: Sequence[str | tuple[str, str]]) -> Recipe:
    def tokens(rows: Sequence[str | tuple[str, str]], length: int = max_length) -> Tensors:
        options = {"padding": True, "truncation": True, "return_attention_mask": True, "return_tensors": "pt"}
        batch = tokenizer(list(rows), max_length=length, **options)
        return {name: batch[name] for name in _INPUTS if name in batch}

    model.eval()
    ordered = sorted(texts, key=lambda text: len("".join(text)))
    batches = [ordered[start : start + _ROWS_IN_A_SAMPLE] for start in range(0, len(ordered), _ROWS_IN_A_SAMPLE)]
    samples = answered(model, [tokens(batch) for batch in batches])
    shortest = tokens([""] if tokenizer.num_special_tokens_to_add() else ["a"])
    longest = tokens([" ".join(prose.PARAGRAPHS) * 4], min(max_length, _LONGEST_CHECK))
    sizes = {0: Dim("batch"), 1: Dim("length", max=max_length)}
    checks = [*samples, *answered(model, [shortest, longest])]
    return Recipe(model, dict.fromkeys(shortest, sizes), samples, checks)
