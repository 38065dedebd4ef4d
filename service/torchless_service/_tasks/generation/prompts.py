"""From a request's messages or text to token ids that fit the model's context."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

from torchless import InvalidArgumentError
from torchless_service._tasks.generation.requests import ChatRequest, CompletionRequest
from torchless_service._tasks.generation.templates import ChatTemplate

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_USUAL_CHARACTERS_PER_TOKEN = 6
_TOKENS_AT_A_CUT = 256  # a text that is cut inside a word may have more tokens than the whole word gives


@dataclass(frozen=True)
class Prompter:
    tokenizer: Tokenizer
    template: ChatTemplate | str
    """The template, or why there is none."""
    context_length: int
    longest_token: int
    """In characters."""
    start_token: int | None
    """It stands for an empty prompt."""

    def tokens_of(self, request: ChatRequest | CompletionRequest) -> list[int]:
        """Raises InvalidArgumentError unless the prompt leaves room for a token."""
        if isinstance(request, ChatRequest):
            tokens = self._encode(self._render(request), add_special_tokens=False)
        elif isinstance(request.prompt, str):
            tokens = self._encode(request.prompt, add_special_tokens=True)
        else:
            tokens = request.prompt
        if len(tokens) >= self.context_length:
            raise self._too_long(f"{len(tokens):,} tokens")
        if tokens:
            return tokens
        if self.start_token is None:
            raise InvalidArgumentError("the prompt is empty, and the model has no token that starts a text")
        return [self.start_token]

    @property
    def _max_characters(self) -> int:
        return self.context_length * self.longest_token

    def _render(self, request: ChatRequest) -> str:
        if isinstance(self.template, str):
            raise InvalidArgumentError(f"this model cannot chat: {self.template}; use /v1/completions", "NotSupported")
        messages = [message.for_template() for message in request.messages]
        self._require_few_characters(sum(len(text) for message in messages for text in message.values()))
        return self.template.render(messages, request.chat_template_kwargs, self._max_characters)

    def _encode(self, text: str, add_special_tokens: bool) -> list[int]:
        """Reads ever longer beginnings of a long text, so a refusal costs little more than a prompt that fits."""
        self._require_few_characters(len(text))
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidArgumentError("the prompt has half of a surrogate pair, which is not a character") from error
        most = self.context_length + _TOKENS_AT_A_CUT
        size = most * _USUAL_CHARACTERS_PER_TOKEN
        while True:
            # Unlike `encode`, this releases the GIL.
            [encoding] = self.tokenizer.encode_batch_fast([text[:size]], add_special_tokens=add_special_tokens)
            if size >= len(text):
                return list(encoding.ids)
            if len(encoding) > most:
                raise self._too_long(f"over {self.context_length:,} tokens")
            size *= 2

    def _require_few_characters(self, count: int) -> None:
        if count > self._max_characters:
            raise self._too_long(f"over {self._max_characters:,} characters")

    def _too_long(self, size: str) -> InvalidArgumentError:
        # Clients that shorten a chat and try again look for these words of OpenAI's, and for this code.
        limit = f"this model's maximum context length is {self.context_length} tokens, with the answer"
        return InvalidArgumentError(f"{limit}, and the prompt has {size}", "context_length_exceeded")
