"""Picks the fastest way to decode that a program allows."""

from dataclasses import dataclass
from typing import Any

from torchless._core.errors import NotFoundError
from torchless._core.manifest import Manifest
from torchless._engine.decoding.backend import Backend
from torchless._engine.decoding.convention import METHOD, Convention
from torchless._engine.decoding.turns import Turns, Uncached
from torchless._engine.executable import Executable
from torchless._engine.jobs import JobRunner


@dataclass(frozen=True)
class Choice:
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
        return Choice(uncached, convention.max_tokens, convention.vocabulary_size, False, "the model has no cache")
    if convention.fixed_tokens not in (None, 1):
        raise NotFoundError(f"{METHOD} cannot decode, since it takes exactly {convention.fixed_tokens} tokens a call")
    turns = Turns(executable, jobs, convention, can_rewind=False)
    return Choice(turns, _capacity(manifest), convention.vocabulary_size, True, "it has one cache")


def _capacity(manifest: Manifest) -> int | None:
    sizes = [
        manifest.state[update.state].shape[1 if update.in_place else update.dim]
        for update in manifest.methods[METHOD].graph.updates
        if update.in_place or update.indices
    ]
    return max(sizes, default=None)
