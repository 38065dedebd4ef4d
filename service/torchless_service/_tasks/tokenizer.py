"""A model's `tokenizer.json`."""

from __future__ import annotations

import os
from typing import TYPE_CHECKING

import msgspec

from torchless_service._host.assets import AssetError, Assets

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class _BertSettings(msgspec.Struct):
    do_lower_case: bool | None = None
    strip_accents: bool | None = None
    tokenize_chinese_chars: bool | None = None


def load_tokenizer(assets: Assets) -> Tokenizer:
    """A tokenizer that neither pads nor truncates, whatever its file says. Raises AssetError."""
    text = assets.text("tokenizer.json")
    os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")  # its threads would compete with the model's
    from tokenizers import Tokenizer, normalizers

    try:
        tokenizer: Tokenizer = Tokenizer.from_str(text)
    except BaseException as error:  # the library raises bare Exceptions, and its panics are not even those
        raise AssetError(f"tokenizer.json is damaged: {str(error)[:200]}") from error
    tokenizer.no_padding()
    tokenizer.no_truncation()
    normalizer = tokenizer.normalizer
    if isinstance(normalizer, normalizers.BertNormalizer):  # as in transformers, these outrank tokenizer.json
        settings = assets.json("tokenizer_config.json", _BertSettings)
        if settings.do_lower_case is not None:
            normalizer.lowercase = settings.do_lower_case
        if settings.strip_accents is not None:
            normalizer.strip_accents = settings.strip_accents
        if settings.tokenize_chinese_chars is not None:
            normalizer.handle_chinese_chars = settings.tokenize_chinese_chars
    return tokenizer
