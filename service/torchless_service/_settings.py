"""How a server is set up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Source:
    """The files of one program, and what to load from them."""

    path: Path
    data: Sequence[Path] = ()
    model_name: str | None = None
    methods: Sequence[str] | None = None
    verify: bool = False


@dataclass(frozen=True)
class Settings:
    programs: Mapping[str, Source] = field(default_factory=dict)
    """To load at start, by handle."""
    model_roots: Sequence[Path] = ()
    providers: Sequence[tuple[str, Mapping[str, str]]] = ()
    threads: int | None = None
    idle_timeout_s: float = 600.0
    """After this long without a request, a clone or a stepped run is dropped."""
    max_runs: int = 16
    verify: bool = False
    """Treat every load as if it had asked to be verified."""
