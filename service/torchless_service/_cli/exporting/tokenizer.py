"""Saves a tokenizer in the form that the server reads."""

from pathlib import Path
from typing import Any

import tokenizers

from torchless_service._cli.exporting import prose
from torchless_service._cli.exporting.recipe import ExportError


def save_tokenizer(tokenizer: Any, folder: Path) -> None:
    """Writes what transformers has built, since it may have had only a vocabulary, or have amended the model's file."""
    kind = type(tokenizer).__name__
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ExportError(f"{kind} is written in Python, and cannot be saved as a tokenizer.json")
    if len(tokenizer) <= len(tokenizer.all_special_ids):  # transformers makes an empty one when the files are missing
        raise ExportError("the model has no tokenizer.json or vocabulary; save its tokenizer in the same folder")
    tokenizer.backend_tokenizer.no_padding()
    tokenizer.backend_tokenizer.no_truncation()
    tokenizer.save_pretrained(folder)

    saved = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    for text in prose.TEXTS:
        if saved.encode(text).ids != tokenizer(text)["input_ids"]:
            raise ExportError(f"{kind} and the tokenizer.json that it saves give different tokens for {text!r}")
