"""What a program takes in memory, and how its sessions are closed and opened together."""

import weakref
from dataclasses import dataclass
from pathlib import Path

from torchless._core.errors import InvalidStateError
from torchless._core.manifest import MANIFEST
from torchless._engine.digests import is_intact
from torchless._engine.session import Session


@dataclass(frozen=True)
class Memory:
    """What a module takes, in bytes. The sizes are read from its graphs and tensors, and are not measured."""

    program_bytes: int
    """Its weights and sessions while it is awake."""
    state_bytes: int
    call_bytes: int
    """The least that a call needs besides: the largest tensor of a static shape that a method computes."""
    is_awake: bool
    program_id: int
    """Open modules with the same id share their `program_bytes`, and sleep and wake together."""


class _Entry:
    """A pin does not keep a person from deleting a cache entry, after which open sessions are the only copy."""

    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._manifest = (folder / MANIFEST).read_bytes()

    def is_there(self) -> bool:
        try:
            return (self._folder / MANIFEST).read_bytes() == self._manifest
        except OSError:
            return False

    def require_unchanged(self) -> None:
        if not (self.is_there() and is_intact(self._folder)):
            raise InvalidStateError(
                "the program's files in the cache cannot be read, or have changed; if that lasts, load it again"
            )


class Sessions:
    """The sessions of the program in a cache entry, which are held weakly. Thread-safe."""

    def __init__(self, entry: Path) -> None:
        self._entry = _Entry(entry)
        # Not a WeakSet, which cannot be listed while another thread adds to it.
        self._members: set[weakref.ref[Session]] = set()
        self._set_aside: weakref.WeakSet[Session] = weakref.WeakSet()

    def add(self, session: Session) -> None:
        session.before_waking = self._entry.require_unchanged
        self._members.add(weakref.ref(session, self._members.discard))

    def set_aside(self, session: Session) -> None:
        """Closes a session that is seldom needed. From now on only a run opens it, and it counts only while open."""
        self._set_aside.add(session)
        if self._entry.is_there():
            session.sleep()

    @property
    def nbytes(self) -> int:
        return sum(session.nbytes for session in self._alive() if session.is_open or session not in self._set_aside)

    @property
    def is_any_open(self) -> bool:
        return any(session.is_open for session in self._alive())

    def sleep(self) -> None:
        if self._entry.is_there():
            for session in self._alive():
                session.sleep()

    def wake(self) -> None:
        for session in self._alive():
            if not session.is_open and session not in self._set_aside:
                session.wake()

    def _alive(self) -> list[Session]:
        sessions = [reference() for reference in list(self._members)]
        return [session for session in sessions if session is not None]
