"""A module's KV caches. One that is idle keeps its tokens, for the next prompt that begins with them."""

import threading
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torchless
from torchless_service._errors import BusyError
from torchless_service._host.settings import MB
from torchless_service._models.memory.account import Account
from torchless_service._models.memory.ledger import Reservation

_MAX_IDLE = 64
_MAX_IDLE_BYTES = 1000 * MB


@dataclass(eq=False)
class Lease:
    """A cache, and its room under the memory budget."""

    cache: torchless.Cache
    room: Reservation
    length: int
    """The most tokens that the room is enough for."""
    prompt_length: int = 0
    """A prompt that shares at least this much with the cache is the same chat, continued or asked again."""


class CachePool:
    """Only the thread that steps takes and grows leases. Any thread may give one back."""

    def __init__(self, decoder: torchless.Decoder, account: Account) -> None:
        self._decoder = decoder
        self._account = account
        self._busy: set[Lease] = set()
        self._idle: dict[Lease, None] = {}
        """The least recently used comes first."""
        self._lock = threading.Lock()

    def is_in_use(self) -> bool:
        return bool(self._busy)

    def take(self, prompt: Sequence[int], length: int, stop: torchless.Stop) -> Lease:
        """A cache with room for `length` tokens. It holds what is known of the prompt, short of the last token.

        Raises BusyError if the memory budget has no room now.
        """
        source, shared = self._best_match(prompt[:-1])
        if source and source in self._busy:
            lease = self._new(source.cache, shared, length, stop)
        elif source and self._claim(source):
            lease = self._from_idle(source, shared, length, stop)
        else:
            lease = self._new(None, 0, length, stop)
        lease.prompt_length = len(prompt) - 1
        with self._lock:
            self._busy.add(lease)
        return lease

    def grow(self, lease: Lease, length: int, stop: torchless.Stop) -> None:
        """Makes room for `length` tokens. If that raises, the lease is gone."""
        if length > lease.length:
            self.discard(lease)
            lease.room = self._reserve(length, stop)
            lease.length = length
            with self._lock:
                self._busy.add(lease)

    def give_back(self, lease: Lease) -> None:
        """The cache stays for later prompts, until the budget or this pool's own limits need its room."""
        with self._lock:
            self._busy.discard(lease)
            self._idle[lease] = None
            idle = list(self._idle)
        lease.room.offer(_forgetting(weakref.ref(self), weakref.ref(lease)))
        total = self._decoder.cache_bytes(lease.length)
        for count, older in enumerate(reversed(idle[:-1]), start=2):
            total += self._decoder.cache_bytes(older.length)
            if (count > _MAX_IDLE or total > _MAX_IDLE_BYTES) and self._claim(older):
                older.room.release()

    def discard(self, lease: Lease) -> None:
        with self._lock:
            self._busy.discard(lease)
        lease.room.release()

    def _best_match(self, prompt: Sequence[int]) -> tuple[Lease | None, int]:
        """Among equals, it prefers a cache that can be taken over to one that must be copied."""
        with self._lock:
            leases = [*reversed(self._idle), *self._busy]
        shared = {lease: _common_length(lease.cache.tokens, prompt) for lease in leases}
        if self._decoder.takes_turns:  # such a decoder makes a copy by reading the prefix again, which saves nothing
            leases = [lease for lease in leases if lease not in self._busy and shared[lease] >= lease.prompt_length]
        best = max(leases, key=lambda lease: (shared[lease], shared[lease] >= lease.prompt_length), default=None)
        return (best, shared[best]) if best and shared[best] else (None, 0)

    def _from_idle(self, source: Lease, shared: int, length: int, stop: torchless.Stop) -> Lease:
        """Another chat's cache is copied, so that it still serves that chat, unless there is no room for both."""
        if shared < source.prompt_length:
            try:
                lease = self._new(source.cache, shared, length, None)
            except (BusyError, torchless.TooLargeError):
                pass
            else:
                self.give_back(source)
                return lease
        source.cache.truncate(shared)
        self.grow(source, length, stop)
        return source

    def _new(self, source: torchless.Cache | None, shared: int, length: int, stop: torchless.Stop | None) -> Lease:
        room = self._reserve(length, stop)
        return Lease(self._decoder.new_cache() if source is None else source.copy(shared), room, length)

    def _reserve(self, length: int, stop: torchless.Stop | None) -> Reservation:
        """It waits for room only if it can be stopped, and if no conversation would stall meanwhile."""
        nbytes = self._decoder.cache_bytes(length)
        return self._account.reserve(nbytes, stop, wait=stop is not None and not self._busy)

    def _claim(self, lease: Lease) -> bool:
        return self._forget(lease) and lease.room.claim()

    def _forget(self, lease: Lease) -> bool:
        """Returns whether the lease was idle."""
        with self._lock:
            was_idle = lease in self._idle
            self._idle.pop(lease, None)
            return was_idle


def _forgetting(weak_pool: weakref.ref[CachePool], weak_lease: weakref.ref[Lease]) -> Callable[[], object]:
    """The references are weak, so that the caches go as soon as their module does, without a collection."""

    def forget() -> None:
        pool = weak_pool()
        lease = weak_lease()
        if pool and lease:
            pool._forget(lease)

    return forget


def _common_length(first: Sequence[int], second: Sequence[int]) -> int:
    pairs = enumerate(zip(first, second, strict=False))
    return next((index for index, (one, other) in pairs if one != other), min(len(first), len(second)))
