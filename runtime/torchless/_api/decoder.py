"""A language model as conversations see it: token ids in, logits out."""

from __future__ import annotations

import operator
import threading
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torchless._core import forks
from torchless._core.dtypes import Array
from torchless._core.errors import InvalidArgumentError
from torchless._engine.decoding.backend import Segment
from torchless._engine.decoding.choosing import Choice
from torchless._engine.stop import Stop


class Cache:
    """What a decoder remembers of one conversation. Made by `Decoder.new_cache`, and freed when it is dropped."""

    def __init__(self, decoder: Decoder, memory: Any, tokens: tuple[int, ...]) -> None:
        self._decoder = decoder
        self._memory = memory
        self._tokens = tokens

    def __len__(self) -> int:
        return len(self._tokens)

    @property
    def tokens(self) -> tuple[int, ...]:
        return self._tokens

    @property
    def nbytes(self) -> int:
        return self._decoder.cache_bytes(len(self))

    def truncate(self, length: int) -> None:
        """Forgets all but the first `length` tokens."""
        with self._decoder._lock:
            self._tokens = self._prefix(length)
            self._decoder._backend.truncate(self._memory, length)

    def copy(self, length: int | None = None) -> Cache:
        """A new cache with the first `length` tokens, or with all."""
        with self._decoder._lock:
            tokens = self._tokens if length is None else self._prefix(length)
            return Cache(self._decoder, self._decoder._backend.copy(self._memory, len(tokens)), tokens)

    def _prefix(self, length: int) -> tuple[int, ...]:
        if not 0 <= length <= len(self):
            raise InvalidArgumentError(f"a cache of {len(self)} tokens has no prefix of {length}")
        return self._tokens[:length]


@dataclass(frozen=True)
class Feed:
    """Tokens to add to a cache. Logits are wanted for the last `num_logits` of them."""

    cache: Cache
    tokens: Sequence[int]
    num_logits: int = 1


class Decoder:
    """Made by `Module.decoder`. Thread-safe: steps take turns. It never touches the module's own state.

    Like a clone, it keeps the program loaded for as long as it or one of its caches lives.
    """

    def __init__(self, choice: Choice) -> None:
        self._executable = choice.executable
        self._backend = choice.backend
        self._lock = threading.Lock()
        forks.watch(self)
        self.context_length = choice.context_length
        """The most tokens that a cache holds, or None if the file sets no limit."""
        self.vocabulary_size = choice.vocabulary_size
        """The width of the logits, or None if the file does not record it."""
        self.has_cache = choice.has_cache
        """False if every step has to read the whole text again."""
        self.takes_turns = choice.takes_turns
        """None if one pass over the weights serves all feeds of a step, and otherwise the reason why it does not."""

    def new_cache(self) -> Cache:
        return Cache(self, self._backend.new_memory(), ())

    def cache_bytes(self, length: int) -> int:
        """The memory that a cache of `length` tokens takes."""
        return self._backend.bytes_for(length)

    def step(self, feeds: Sequence[Feed], *, stop: Stop | None = None) -> list[Array]:
        """Adds each feed's tokens to its cache. Returns float32 logits for each, as `[num_logits, vocabulary]`.

        Raises InvalidArgumentError, with every cache as it was, if a feed does not fit or `stop` is set in time.
        """
        with self._lock:
            if len({id(feed.cache) for feed in feeds}) < len(feeds):
                raise InvalidArgumentError("a step can feed each cache only once")
            segments = [self._segment(feed) for feed in feeds]
            if stop and stop.is_set():
                raise InvalidArgumentError("the step was stopped")
            try:
                logits = self._backend.run(segments, stop and stop._options) if segments else []
            except BaseException:
                for segment in segments:
                    self._backend.truncate(segment.memory, len(segment.past))
                raise
            for feed, segment in zip(feeds, segments, strict=True):
                feed.cache._tokens += tuple(segment.tokens)
            return logits

    def _after_fork(self) -> None:
        self._lock = threading.Lock()

    def _segment(self, feed: Feed) -> Segment[Any]:
        cache = feed.cache
        if cache._decoder is not self:
            raise InvalidArgumentError("the cache belongs to another decoder")
        try:
            tokens = list(map(operator.index, feed.tokens))
        except TypeError as error:
            raise InvalidArgumentError(f"tokens must be integers: {error}") from error
        if not tokens:
            raise InvalidArgumentError("a feed needs at least one token")
        if not 0 <= feed.num_logits <= len(tokens):
            raise InvalidArgumentError(f"{len(tokens)} tokens cannot give {feed.num_logits} rows of logits")
        for token in (min(tokens), max(tokens)):
            if not 0 <= token < (self.vocabulary_size or 2**31):
                raise InvalidArgumentError(f"the token {token} is not in the vocabulary")
        if self.context_length is not None and len(cache) + len(tokens) > self.context_length:
            raise InvalidArgumentError(
                f"{len(cache)} cached and {len(tokens)} new tokens exceed the context of {self.context_length}"
            )
        return Segment(cache._memory, cache._tokens, tokens, feed.num_logits)
