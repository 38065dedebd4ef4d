"""From tokens to text as they come, without splitting a character or letting out part of a stop string."""

from __future__ import annotations

import codecs
import re
from collections.abc import Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_REPLACEMENT = "\N{REPLACEMENT CHARACTER}"
_FALLBACK_BYTE = re.compile(r"<0x([0-9A-Fa-f]{2})>")

# A byte-level vocabulary spells a printable byte as itself, and the others with the characters from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(0x100) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {chr(0x100 + n): byte for n, byte in enumerate(_UNPRINTABLE)}


class Detokenizer:
    """Gives the text of one conversation's tokens. Special tokens have none."""

    def __init__(self, tokenizer: Tokenizer, continued: Sequence[int] = ()) -> None:
        """`continued` is the text that the tokens go on from. Some tokenizers drop a space at the start of a text."""
        self._tokenizer = tokenizer
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._previous = next(([token] for token in reversed(continued) if self._has_text(token)), [])

    def add(self, token: int) -> str:
        """Returns the characters that the token completes."""
        if not self._has_text(token):
            return ""
        text = self._utf8.decode(self.bytes_of(token))
        self._previous = [token]
        return text

    def flush(self) -> str:
        """Returns a replacement character if the last one was never completed."""
        return self._utf8.decode(b"", final=True)

    def bytes_of(self, token: int) -> bytes:
        """What the token would add to the text if it came next. A special token gives its name."""
        spelling = self._tokenizer.id_to_token(token)
        if spelling is None:  # a model may have more logits than its tokenizer has tokens
            return b""
        alone = self._decode([token])
        fallback = _FALLBACK_BYTE.fullmatch(spelling)
        if fallback and alone != spelling:
            return bytes.fromhex(fallback[1])
        if _REPLACEMENT in alone and all(letter in _BYTE_OF for letter in spelling):
            return bytes(_BYTE_OF[letter] for letter in spelling)
        before = self._decode(self._previous)
        return self._decode([*self._previous, token])[len(before) :].encode()

    def _decode(self, tokens: list[int]) -> str:
        return self._tokenizer.decode(tokens, skip_special_tokens=False)

    def _has_text(self, token: int) -> bool:
        if self._tokenizer.id_to_token(token) is None:
            return False
        return self._tokenizer.decode([token], skip_special_tokens=True) == self._decode([token])


class StopStrings:
    """Holds text back for as long as it may turn out to begin a stop string."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.found = False
        self._stops = [stop for stop in stops if stop]
        self._held = ""

    def add(self, text: str) -> str:
        """Returns the text that is now known to come before any stop string."""
        text = self._held + text
        starts = [text.index(stop) for stop in self._stops if stop in text]
        if starts:
            self.found = True
            self._held = ""
            return text[: min(starts)]
        end = min((_start_of_overlap(text, stop) for stop in self._stops), default=len(text))
        self._held = text[end:]
        return text[:end]

    def flush(self) -> str:
        return self._held


def _start_of_overlap(text: str, stop: str) -> int:
    """Where the longest ending of the text that begins the stop string starts, or else the text's length."""
    start = text.find(stop[0], max(0, len(text) - len(stop)))
    while start >= 0 and not stop.startswith(text[start:]):
        start = text.find(stop[0], start + 1)
    return len(text) if start < 0 else start
