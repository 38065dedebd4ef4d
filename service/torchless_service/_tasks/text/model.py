"""A text model: its tokenizer and its program, which gives one vector for each text."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

import torchless
from torchless_service._models.loaded import LoadedModule
from torchless_service._tasks.batching import Limits
from torchless_service._tasks.signature import Array
from torchless_service._tasks.text.program import TextProgram
from torchless_service._tasks.text.tokens import TextTokenizer, Tokens


@dataclass(frozen=True, eq=False)
class TextModel:
    tokenizer: TextTokenizer
    program: TextProgram
    output: int
    limits: Limits
    max_tokens: int
    vocabulary_size: int
    prompt: str
    pool: Callable[[Array], Array] | None = None
    """For a program that gives a vector for each token."""

    def tokenize(self, text: str | list[int], truncate: bool, place: str) -> Tokens:
        """Token ids are taken as they are, with no special tokens added. `place` names the text in an error."""
        if isinstance(text, str):
            room = self.max_tokens - self.tokenizer.single.num_special
            words = self._words(self.prompt + text, place)
            is_too_long = len(words) > room
            tokens = self.tokenizer.single.fill(self.tokenizer.cut(words, room))
        else:
            is_too_long = len(text) > self.max_tokens
            ids = text[: self.max_tokens]
            tokens = Tokens(ids, [0] * len(ids))
        if is_too_long and not truncate:
            advice = "shorten it, or set truncate to true"
            raise torchless.InvalidArgumentError(f"{place} is past the model's {self.max_tokens} tokens; {advice}")
        return self._checked(tokens, place)

    def tokenize_pairs(self, query: str, documents: Sequence[str], max_document_tokens: int | None) -> Iterator[Tokens]:
        """The query with each document, cut to fit."""
        query_words = self._words(self.prompt + query, "the query")
        for index, document in enumerate(documents):
            words = self._words(document, f"document {index}")
            words = self.tokenizer.cut(words, max_document_tokens or len(words))
            yield self._checked(self.tokenizer.join(query_words, words, self.max_tokens), f"document {index}")

    def run(self, loaded: LoadedModule, items: Sequence[Tokens], stop: torchless.Stop | None) -> list[Array]:
        output = self.program.run(loaded, items, stop)[self.output].astype(np.float32, copy=False)
        if self.pool is None:
            return list(output.reshape(len(output), -1)[: len(items)].copy())
        return [self.pool(states[: len(item.ids)]) for states, item in zip(output, items, strict=False)]

    def _checked(self, tokens: Tokens, place: str) -> Tokens:
        if not tokens.ids:
            raise torchless.InvalidArgumentError(f"{place} has no tokens")
        if min(tokens.ids) < 0 or max(tokens.ids) >= self.vocabulary_size:
            bounds = f"0 to {self.vocabulary_size - 1}"
            raise torchless.InvalidArgumentError(f"{place} has a token id outside this model's, which are {bounds}")
        return tokens

    def _words(self, text: str, place: str) -> list[int]:
        try:
            return self.tokenizer.words(text, self.max_tokens)
        except Exception as error:  # such as a character for which the tokenizer has no token, not even `unk`
            raise torchless.InvalidArgumentError(f"{place} cannot be tokenised: {str(error)[:200]}") from error
