"""How a server is set up. The flags of `torchless serve` have these names and defaults."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

MB = 10**6
SUFFIXES = (".pt2", ".pte", ".bpte", ".ptl", ".onnx")


@dataclass(frozen=True)
class Source:
    """The files of one program, and how to load them. What is None is left to the server's settings."""

    path: Path
    data: Sequence[Path] = ()
    model_name: str | None = None
    methods: Sequence[str] | None = None
    verify: bool = False
    max_batch: int | None = None
    precision: str | None = None


@dataclass(frozen=True)
class Snapshot:
    """A program named at start, as it was then. Every worker serves it, however late that worker starts."""

    copy: Source
    version: str | None
    """That of its handle's record at the time."""


@dataclass(frozen=True)
class Settings:
    programs: Mapping[str, Source] = field(default_factory=dict)
    """To load at start, by handle."""
    snapshots: Mapping[str, Snapshot] = field(default_factory=dict)
    """Of those programs, if there are several workers."""
    model_roots: Sequence[Path] = ()
    state_dir: Path | None = None
    verify: bool = False
    """Treat every load as if it had asked to be verified."""

    host: str = "127.0.0.1"
    port: int = 8000
    workers: int = 1
    ssl_certfile: Path | None = None
    ssl_keyfile: Path | None = None
    ssl_keyfile_password: str | None = field(default=None, repr=False)
    ssl_ca_certs: Path | None = None
    api_key: str | None = field(default=None, repr=False)
    admin_key: str | None = field(default=None, repr=False)
    allowed_hosts: Sequence[str] = ()
    allowed_origins: Sequence[str] = ()

    providers: Sequence[tuple[str, Mapping[str, str]]] = ()
    threads: int | None = None
    precision: str = "float32"
    min_similarity: float = 0.99
    max_batch: int = 1

    max_body_mb: float = 64
    max_upload_mb: float = 16_000
    max_memory_mb: float = 16_000
    max_modules: int = 256
    max_clones: int = 1024
    max_runs: int = 16
    max_queue: int = 512
    call_timeout_s: float = 120
    load_timeout_s: float = 900
    stall_timeout_s: float = 30
    idle_timeout_s: float = 600
    drain_delay_s: int = 0
    drain_timeout_s: int = 25

    log_format: str | None = None
    access_log: bool = False


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
