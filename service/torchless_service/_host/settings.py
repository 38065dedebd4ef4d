"""How a server and each of its loads are set up."""

import ipaddress
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import msgspec

from torchless_service._host.assets import Assets

MB = 10**6


class LoadOptions(msgspec.Struct, frozen=True, kw_only=True):
    """What a load may ask for. The state directory stores these fields, so a change here changes its format."""

    model_name: str | None = None
    methods: list[str] | None = None
    verify: bool = False
    max_batch: int | None = None
    precision: str | None = None
    task: str | None = None


@dataclass(frozen=True)
class Source:
    """The files of one program, and how to load them."""

    path: Path
    data: Sequence[Path] = ()
    options: LoadOptions = field(default_factory=LoadOptions)
    assets: Assets | None = None
    """By default, those beside the program."""
    is_optional: bool = False
    """It was found in a model repository, so the server starts even if it cannot be loaded."""

    def find_assets(self) -> Assets:
        return Assets.beside(self.path) if self.assets is None else self.assets


@dataclass(frozen=True)
class Settings:
    """The flags of `torchless serve` have these names and defaults."""

    programs: Mapping[str, Mapping[int, Source]] = field(default_factory=dict)
    """The programs to load at start, by handle and then by version."""
    unselected: Mapping[str, Mapping[int, Source]] = field(default_factory=dict)
    """The versions that a repository has at start, and its policy leaves out."""
    snapshots: Mapping[str, Mapping[int, Source]] = field(default_factory=dict)
    """Copies of `programs`, if there are several workers. Each worker serves these, however late it starts."""
    earlier_records: frozenset[str] | None = None
    """The ids of the records that the state directory had when the copies were made."""
    passed_over: Mapping[Path, str] = field(default_factory=dict)
    """The files and folders that were named or found at start and are not served, each with the reason."""
    model_repositories: Sequence[Path] = ()
    watch: bool = False
    model_roots: Sequence[Path] = ()
    plugins: Sequence[str] = ()
    state_dir: Path | None = None
    verify: bool = False
    """Treat every load as if it had asked to be verified."""

    host: str = "127.0.0.1"
    port: int = 8000
    grpc_port: int | None = None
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
    min_similarity: float | None = None
    max_batch: int = 1

    max_body_mb: float = 64
    max_upload_mb: float = 16_000
    max_memory_mb: float = 16_000
    memory_budget_mb: float | None = None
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
    slow_call_s: float = 1

    def with_defaults(self, options: LoadOptions) -> LoadOptions:
        """The options, with the server's own values for those that a load left out."""
        return msgspec.structs.replace(
            options,
            verify=options.verify or self.verify,
            max_batch=options.max_batch or self.max_batch,
            precision=options.precision or self.precision,
        )


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"
