"""Steps a module's conversations together. Each step serves all that are decoding, and a chunk of the new prompts."""

import threading
import time
from collections.abc import Callable, Sequence

import torchless
from torchless_service._errors import BusyError
from torchless_service._models.memory.account import Account
from torchless_service._tasks.generation.caches import CachePool, Lease
from torchless_service._tasks.generation.conversation import Conversation

_TURN_S = 0.1
_PROMPT_TOKENS = 128
_PROMPT_TOKENS_WHILE_DECODING = 48
_OLDEST_PROMPTS_TOKENS = 16
_TOKENS_RESERVED_AHEAD = 256


class Engine:
    """One turn runs at a time."""

    def __init__(self, decoder: torchless.Decoder, account: Account) -> None:
        self._decoder = decoder
        self._account = account
        self._pool = CachePool(decoder, account)
        self._leases: dict[Conversation, Lease] = {}
        """The conversations that have a cache, oldest first."""
        self._is_in_turn = False
        self._lock = threading.Lock()

    def run_turn(
        self, conversations: Sequence[Conversation], stop: torchless.Stop, after_step: Callable[[], bool]
    ) -> None:
        """Steps until a conversation is over, `after_step` returns False, or other work should have the thread.

        A conversation that fails has its `failure` set, and the others go on.
        """
        end = time.monotonic() + _TURN_S
        with self._lock:
            self._is_in_turn = True
        try:
            self._admit(conversations, stop)
            while self._leases and not any(each.is_over for each in (*conversations, *self._leases)):
                self._step(self._plan(stop), stop)
                if not after_step() or time.monotonic() > end:
                    break
        finally:
            with self._lock:
                self._is_in_turn = False
                self._take_back_caches()

    def leave(self, conversation: Conversation) -> None:
        """Any thread may call it. The conversation's work stops after the current step."""
        with self._lock:
            conversation.has_left = True
            if not self._is_in_turn:
                self._take_back_caches()

    def _take_back_caches(self) -> None:
        for conversation in [conversation for conversation in self._leases if conversation.is_over]:
            lease = self._leases.pop(conversation)
            if conversation.failure or not self._decoder.has_cache:
                self._pool.discard(lease)
            else:
                self._pool.give_back(lease)

    def _admit(self, conversations: Sequence[Conversation], stop: torchless.Stop) -> None:
        """Gives caches in order of arrival. When memory is short, the rest wait for a conversation to end."""
        for conversation in conversations:
            if conversation in self._leases or conversation.is_over:
                continue
            try:
                lease = self._pool.take(conversation.tokens, _length_to_reserve(conversation), stop)
            except Exception as error:
                if self._should_wait(error):
                    return
                conversation.failure = error
                continue
            self._leases[conversation] = lease
            if conversation.first_token_time is None:
                conversation.cached_tokens = len(lease.cache)

    def _should_wait(self, error: Exception) -> bool:
        return isinstance(error, BusyError) and self._pool.is_in_use()

    def _plan(self, stop: torchless.Stop) -> dict[Conversation, torchless.Feed]:
        self._grow_caches(stop)
        unfed = {each: len(each.tokens) - len(lease.cache) for each, lease in self._leases.items() if not each.is_over}
        feeds = {}
        for conversation, count in (_chunks(unfed) if self._decoder.has_cache else unfed).items():
            cache = self._leases[conversation].cache
            tokens = conversation.tokens[len(cache) : len(cache) + count]
            feeds[conversation] = torchless.Feed(cache, tokens, num_logits=int(count == unfed[conversation]))
        return feeds

    def _grow_caches(self, stop: torchless.Stop) -> None:
        """A conversation that finds no room loses its cache, and reads its tokens again once it is given another."""
        for conversation, lease in list(self._leases.items()):
            if len(conversation.tokens) <= lease.length:
                continue
            try:
                self._pool.grow(lease, _length_to_reserve(conversation), stop)
            except Exception as error:
                del self._leases[conversation]
                if not self._should_wait(error):
                    conversation.failure = error

    def _step(self, feeds: dict[Conversation, torchless.Feed], stop: torchless.Stop) -> None:
        if not feeds:
            return
        try:
            results = self._account.run(lambda: self._decoder.step(list(feeds.values()), stop=stop), stop)
        except Exception as error:
            for conversation, feed in feeds.items():
                if stop.is_set():  # every request has ended, and the caches are sound for their next turns
                    conversation.has_left = True
                elif len(feeds) == 1:
                    conversation.failure = error
                else:  # a failed step changes no cache, so each can find out alone whether it was the cause
                    self._step({conversation: feed}, stop)
            return
        for conversation, logits in zip(feeds, results, strict=True):
            try:
                if len(logits):
                    conversation.advance(logits[-1])
            except Exception as error:
                conversation.failure = error


def _length_to_reserve(conversation: Conversation) -> int:
    """Most answers end long before their limit, so room is reserved as they grow."""
    return min(conversation.max_length, len(conversation.tokens) + _TOKENS_RESERVED_AHEAD)


def _chunks(unfed: dict[Conversation, int]) -> dict[Conversation, int]:
    """How many of its unfed tokens each conversation feeds to the next step.

    Short prompts go first, so that a long one holds up no one. The oldest always advances, so that none starves.
    """
    counts = {conversation: 1 for conversation, count in unfed.items() if count == 1}
    prompts = [conversation for conversation in unfed if conversation not in counts]
    room = _PROMPT_TOKENS_WHILE_DECODING if counts else _PROMPT_TOKENS
    for conversation in sorted(prompts, key=unfed.__getitem__):
        least = _OLDEST_PROMPTS_TOKENS if conversation is prompts[0] else 0
        count = min(unfed[conversation], max(room, least))
        if count:
            counts[conversation] = count
            room -= count
    return counts
