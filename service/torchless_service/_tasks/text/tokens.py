"""From texts, or pairs of them, to the token ids that transformers would give."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import msgspec

from torchless_service._host.assets import AssetError, Assets
from torchless_service._tasks.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from tokenizers import Encoding

_MIN_CHARACTERS = 8192
_MARGIN_TOKENS = 256
"""Cutting a text changes its tokens only near the cut. This is more than the longest word of WordPiece has."""


class Tokens(NamedTuple):
    ids: list[int]
    type_ids: list[int]


class _Settings(msgspec.Struct):
    model_max_length: float | None = None
    truncation_side: Literal["left", "right"] = "right"
    model_input_names: list[str] | None = None
    pad_token: str | dict[str, Any] | None = None


class _Template:
    """Where the special tokens go around one text or two, as learnt from an example."""

    def __init__(self, example: Encoding, has_types: bool) -> None:
        self._pieces: list[tuple[int | None, int, int]] = []
        """Which text goes here, or None for a special token; that token's id; and the type id."""
        for text, token, type_id in zip(example.sequence_ids, example.ids, example.type_ids, strict=True):
            if text is None or not self._pieces or self._pieces[-1][0] != text:
                self._pieces.append((text, token, type_id if has_types else 0))
        self.num_special = example.sequence_ids.count(None)
        self.num_leading = example.sequence_ids.index(0)
        self.uses_types = any(type_id for _, _, type_id in self._pieces)

    def fill(self, *texts: list[int]) -> Tokens:
        tokens = Tokens([], [])
        for text, token, type_id in self._pieces:
            ids = [token] if text is None else texts[text]
            tokens.ids.extend(ids)
            tokens.type_ids.extend([type_id] * len(ids))
        return tokens


class TextTokenizer:
    """Thread-safe. It cuts texts itself, since the library would build every piece that overflows, and each pairing."""

    def __init__(self, assets: Assets, lowercase: bool) -> None:
        self._tokenizer = load_tokenizer(assets)
        if lowercase:
            self._add_lowercasing()
        settings = assets.json("tokenizer_config.json", _Settings)
        self._keeps_end = settings.truncation_side == "left"
        # transformers writes 1e30 for "no limit".
        limit = settings.model_max_length
        self.max_tokens = int(limit) if limit and 0 < limit < 2**31 else None
        self.vocabulary_size = max(self._tokenizer.get_vocab().values(), default=0) + 1
        self.base_vocabulary_size: int = self._tokenizer.get_vocab_size(with_added_tokens=False)
        pad_token = settings.pad_token or assets.json("special_tokens_map.json", _Settings).pad_token
        pad_text = pad_token.get("content") if isinstance(pad_token, dict) else pad_token
        self.pad_id: int | None = self._tokenizer.token_to_id(pad_text) if isinstance(pad_text, str) else None
        has_types = "token_type_ids" in (settings.model_input_names or ["token_type_ids"])
        self.single = _Template(self._example("one 1"), has_types)
        self.pair = _Template(self._example("one 1", "two 2"), has_types)

    def words(self, text: str, enough: int) -> list[int]:
        """The ids, with no special tokens. Of a long text, only as much is read as gives more than `enough`."""
        size = max(_MIN_CHARACTERS, 8 * enough)
        while True:
            part = text[-size:] if self._keeps_end else text[:size]
            [encoding] = self._tokenizer.encode_batch_fast([part], add_special_tokens=False)  # it releases the GIL
            if size >= len(text) or len(encoding) > enough + _MARGIN_TOKENS:
                return list(encoding.ids)
            size *= 4

    def cut(self, words: list[int], count: int) -> list[int]:
        return words[max(len(words) - count, 0) :] if self._keeps_end else words[:count]

    def join(self, first: list[int], second: list[int], max_tokens: int) -> Tokens:
        """A pair, cut as transformers' `longest_first` does: the shorter text keeps up to half of the room."""
        room = max_tokens - self.pair.num_special
        if len(first) <= len(second):
            first = self.cut(first, room // 2)
            second = self.cut(second, room - len(first))
        else:
            second = self.cut(second, room // 2)
            first = self.cut(first, room - len(second))
        return self.pair.fill(first, second)

    def _example(self, *texts: str) -> Encoding:
        try:
            example: Encoding = self._tokenizer.encode(texts[0], texts[1] if len(texts) > 1 else None)
        except BaseException as error:  # the library raises bare Exceptions, and its panics are not even those
            raise AssetError(f"tokenizer.json cannot encode text: {str(error)[:200]}") from error
        if set(example.sequence_ids) - {None} != set(range(len(texts))):
            raise AssetError("tokenizer.json gives no tokens for plain words and digits")
        return example

    def _add_lowercasing(self) -> None:
        from tokenizers import normalizers

        steps: Sequence[Any] = [normalizers.Lowercase(), self._tokenizer.normalizer]
        self._tokenizer.normalizer = normalizers.Sequence([step for step in steps if step is not None])
