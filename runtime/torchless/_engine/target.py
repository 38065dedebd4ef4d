"""Where sessions run: on which providers, and with which threads."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import onnxruntime

from torchless._errors import InvalidArgumentError, InvalidStateError, UnsupportedError
from torchless._machine import available_cpus

CPU = "CPUExecutionProvider"

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]
"""A name such as `cpu` or `CUDAExecutionProvider`, alone or with the provider's options."""

_shared_threads: int | None = None


@dataclass(frozen=True)
class Target:
    providers: tuple[tuple[str, tuple[tuple[str, str], ...]], ...]
    threads: int

    @classmethod
    def of(cls, providers: Sequence[Provider] | None, threads: int | None) -> "Target":
        given = [providers] if isinstance(providers, str) else providers or [CPU]
        pairs = [(provider, {}) if isinstance(provider, str) else provider for provider in given]
        chosen = [
            (_resolve(name), tuple((key, str(value)) for key, value in options.items())) for name, options in pairs
        ]
        return cls(tuple(chosen), _thread_count(threads))

    def session_options(self) -> Any:
        options = onnxruntime.SessionOptions()
        if _shared_threads is None:
            options.intra_op_num_threads = self.threads
            options.add_session_config_entry("session.force_spinning_stop", "1")  # no CPU is used between calls
        else:
            options.use_per_session_threads = False
        return options


def share_threads(threads: int | None = None) -> None:
    """Gives every module of this process one pool of `threads` threads, in place of a pool each.

    Only for a process that is torchless's alone, and before its first load: it cannot be undone, and any other
    onnxruntime session made there then fails. Raises InvalidStateError if the pool exists with another size.
    """
    global _shared_threads
    count = _thread_count(threads)
    if _shared_threads is None:
        onnxruntime.set_global_thread_pool_sizes(count, 1)
        _shared_threads = count
    elif count != _shared_threads:
        raise InvalidStateError(f"this process already shares {_shared_threads} threads")


def _thread_count(threads: int | None) -> int:
    if threads is not None and threads < 1:
        raise InvalidArgumentError(f"threads must be at least 1, not {threads}")
    return threads or available_cpus()


def _resolve(name: str) -> str:
    available = onnxruntime.get_available_providers()
    for known in available:
        if name.lower() in (known.lower(), known.lower().removesuffix("executionprovider")):
            return str(known)
    raise UnsupportedError(
        f"the provider {name!r} is not in this build of onnxruntime, which has {', '.join(available)}"
    )
