"""Picks the fastest way to decode that a program allows."""

import weakref
from dataclasses import dataclass
from typing import Any

from torchless._core.errors import NotFoundError
from torchless._core.manifest import Decoding, SharedPass
from torchless._engine.compiled import CompiledProgram
from torchless._engine.decoding.backend import Backend
from torchless._engine.decoding.convention import METHOD, Convention
from torchless._engine.decoding.huge_pages import in_huge_pages
from torchless._engine.decoding.together import Together
from torchless._engine.decoding.turns import Turns, Uncached
from torchless._engine.executable import Executable
from torchless._engine.jobs import JobRunner
from torchless._engine.session import Session

_sessions: weakref.WeakKeyDictionary[CompiledProgram, Session] = weakref.WeakKeyDictionary()


@dataclass(frozen=True)
class Choice:
    executable: Executable
    """Holding it keeps its files in the cache."""
    backend: Backend[Any]
    context_length: int | None
    vocabulary_size: int | None
    has_cache: bool
    takes_turns: str | None


def choose(executable: Executable, jobs: JobRunner) -> Choice:
    """Raises NotFoundError if the program is not a language model."""
    manifest = executable.manifest
    if METHOD not in manifest.methods:
        raise NotFoundError(f"a language model needs the method {METHOD}; the program has {list(manifest.methods)}")
    has_cache = executable.status(METHOD).is_stateful
    convention = Convention.of(manifest.methods[METHOD].signature, has_cache)
    if not has_cache:
        uncached = Uncached(executable.instantiate(jobs), convention)
        return Choice(
            executable, uncached, convention.max_tokens, convention.vocabulary_size, False, "the model has no cache"
        )
    if convention.fixed_tokens not in (None, 1) or not convention.allows(1):
        remedy = "export it with a number of tokens that varies from 1"
        raise NotFoundError(f"{METHOD} has a cache but does not take a single token; {remedy}")
    decoding = manifest.methods[METHOD].decoding or Decoding(None, takes_turns="its state is not a KV cache")
    backend: Backend[Any]
    if decoding.shared and decoding.context_length and isinstance(executable, CompiledProgram):
        backend = Together(decoding.shared, decoding.context_length, _session(executable, decoding.shared))
    else:
        backend = Turns(executable, jobs, convention, decoding.can_rewind)
    return Choice(executable, backend, decoding.context_length, convention.vocabulary_size, True, decoding.takes_turns)


class _ServingSession(Session):
    def _open(self) -> Any:
        with in_huge_pages():
            return super()._open()


def _session(program: CompiledProgram, shared: SharedPass) -> Session:
    """One for all decoders of the program. The method's own has the same weights, so it sleeps until it is run."""
    path = program.folder / str(shared.graph.file)
    session = _sessions.setdefault(program, _ServingSession(path, program.target, shared.graph.turned_off, asleep=True))
    program.sessions.add(session)
    own = program.runners[METHOD].session
    if own:
        program.sessions.set_aside(own)
    return session
