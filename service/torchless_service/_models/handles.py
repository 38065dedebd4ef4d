"""What a handle stands for: its versions, the lifecycle of each, and how calls are shared out among them."""

import asyncio
import random
from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import Enum, auto

import torchless
from torchless_service._errors import BusyError
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.origins import Origin

MAX_HANDLE = 128
MAX_VERSIONS = 32

_FIRST_RETRY_S = 2.0
_LONGEST_RETRY_S = 600.0
_GOLDEN_RATIO = 0.6180339887498949


class State(Enum):
    """A version that a request is replacing stays READY, since its old module serves until the new one has loaded."""

    LOADING = auto()
    """It was named at start or found in the state directory, and its first load in this process has not ended."""
    READY = auto()
    RETRYING = auto()
    """Its load failed for a reason that may pass, such as a lack of memory."""
    FAILED = auto()
    """It cannot be loaded, and stays so until it is replaced or deleted."""


@dataclass(eq=False)
class Version:
    origin: Origin
    state: State = State.LOADING
    loaded: LoadedModule | None = None
    """Its module, if it is READY."""
    load: asyncio.Task[None] | None = None
    """The load that requests may wait for. They do not wait for those at start."""
    reason: str = ""
    """Why the load failed, if it is RETRYING or FAILED."""
    retry_at: float = 0.0
    retry_delay_s: float = 0.0

    @property
    def has_failed(self) -> bool:
        return self.state in (State.RETRYING, State.FAILED)

    def fail(self, reason: str, is_transient: bool, now: float) -> None:
        self.state = State.RETRYING if is_transient else State.FAILED
        self.reason = reason
        self.retry_delay_s = min(2 * self.retry_delay_s, _LONGEST_RETRY_S) or _FIRST_RETRY_S
        self.retry_at = now + self.retry_delay_s

    def refusal(self, name: str) -> torchless.Error:
        """Why a version that has no module cannot answer. A BusyError means that it may soon be ready."""
        if self.state is State.LOADING:
            return BusyError(f"{name} is still loading", "InvalidState")
        if self.state is State.RETRYING:
            return BusyError(f"{name} could not be loaded, and will be tried again: {self.reason}")
        return torchless.NotFoundError(f"{name} could not be loaded: {self.reason}; PUT or DELETE it")


@dataclass(eq=False)
class Versions:
    """A handle has at least one version. One that was loaded without a number is version 1."""

    by_number: dict[int, Version]
    """In ascending order."""
    traffic: Mapping[int, float] = field(default_factory=dict)
    """Each version's percentage of the calls that pin none. If it is empty, the highest version has them all."""
    _position: float = field(default_factory=random.random)

    def numbers(self) -> list[int]:
        """The versions that serve, or are about to."""
        return [number for number, version in self.by_number.items() if not version.has_failed]

    def shares(self) -> dict[int, float]:
        """The versions that get calls. One that has failed or is gone gets none, while any other can have them."""
        numbers = self.numbers()
        if not self.traffic:
            return {max(numbers or self.by_number): 100}
        wanted = {number: share for number, share in self.traffic.items() if share}
        return {number: share for number, share in wanted.items() if number in numbers} or wanted

    def main(self) -> int:
        """The version that stands for the handle: the one with the largest share, or the highest of several such."""
        if len(self.by_number) == 1 and not self.traffic:
            return next(iter(self.by_number))
        shares = self.shares()
        return max(shares, key=lambda number: (shares[number], number))

    def draw(self) -> int:
        """The version for the next call.

        Steps of the golden ratio keep the shares close over any run of calls, and fall into step with no client.
        """
        if not self.traffic:
            return self.main()
        shares = self.shares()
        self._position = (self._position + _GOLDEN_RATIO) % 1
        rest = self._position * sum(shares.values())
        for number, share in shares.items():
            rest -= share
            if rest < 0:
                return number
        return self.main()

    def draw_unless_stateful(self) -> int:
        """Calls on a handle's own state all go to one version, since each version has a state of its own."""
        if self.traffic and any(loaded.stateful for loaded in self.modules()):
            return self.main()
        return self.draw()

    def modules(self) -> list[LoadedModule]:
        return [version.loaded for version in self.by_number.values() if version.loaded]


def is_valid_handle(handle: str) -> bool:
    return len(handle) <= MAX_HANDLE and handle.isprintable() and bool(handle.strip(". "))


def version_number(text: str) -> int | None:
    """The version that a text names, or None if it is no number."""
    return int(text) if text.isascii() and text.isdecimal() and len(text) <= 18 else None
