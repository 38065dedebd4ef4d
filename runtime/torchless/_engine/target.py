"""Where sessions run: on which providers, and with which threads."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import onnxruntime

from torchless._core import forks, running
from torchless._core.errors import InvalidArgumentError, InvalidStateError
from torchless._core.machine import CPU, CUDA, available_cpus
from torchless._engine.providers import is_plug_in, plug_in_devices, prepared, require_bf16, resolve

__all__ = ["CPU", "Provider", "Target", "share_threads"]

Provider: TypeAlias = str | tuple[str, Mapping[str, Any]]
"""A name such as `cpu` or `CUDAExecutionProvider`, or a plug-in's library; alone or with the provider's options."""

_shared_threads: int | None = None


@dataclass(frozen=True)
class Target:
    providers: tuple[tuple[str, tuple[tuple[str, str], ...]], ...]
    threads: int
    bf16: bool = False
    library: str | None = None
    """The file of the first provider, if that is a plug-in."""
    profile_folder: Path | None = None
    """Where a session writes the times of its kernels, and its graph as it has optimised it."""

    @classmethod
    def of(cls, providers: Sequence[Provider] | None, threads: int | None, bf16: bool = False) -> "Target":
        given = [providers] if isinstance(providers, str) else providers or [CPU]
        pairs = [(provider, {}) if isinstance(provider, str) else provider for provider in given]
        options = [tuple((key, str(value)) for key, value in settings.items()) for _, settings in pairs]
        library = os.path.realpath(pairs[0][0]) if is_plug_in(pairs[0][0]) else None
        names = [plug_in_devices(library)[0].ep_name] if library else [resolve(name) for name, _ in pairs]
        if len(names) < len(pairs):
            raise InvalidArgumentError("a plug-in provider must be the only one; the CPU runs what it leaves")
        if bf16:
            require_bf16(names[0], dict(options[0]))
        return cls(tuple(zip(names, options, strict=True)), _thread_count(threads), bf16, library)

    @property
    def names(self) -> tuple[str, ...]:
        return tuple(name for name, _ in self.providers)

    def on_cpu(self) -> "Target":
        return Target(((CPU, ()),), self.threads, profile_folder=self.profile_folder)

    def attach(self, options: Any) -> list[tuple[str, dict[str, str]]] | None:
        """The providers to give a session, or None for a plug-in, which goes into its `options`."""
        if self.library:
            options.add_provider_for_devices(plug_in_devices(self.library), dict(self.providers[0][1]))
            return None
        return [(name, prepared(name, dict(given), self.threads, self.bf16)) for name, given in self.providers]

    def survives_fork(self) -> bool:
        """Whether a session that was at rest still works in a forked child, which has none of its threads."""
        return self.names == (CPU,) and (self.threads == 1 or _shared_threads is not None)

    def session_options(self) -> Any:
        options = onnxruntime.SessionOptions()
        if self.profile_folder:
            self._enable_profiling(options, self.profile_folder)
        if _shared_threads is None:
            options.intra_op_num_threads = self.threads
            options.add_session_config_entry("session.force_spinning_stop", "1")  # no CPU is used between calls
        elif _shared_threads > 1 and running.forked_during_run:
            # The pool cannot be replaced. One that was at rest leaves all the work to the calling thread.
            raise InvalidStateError(f"this process was forked while its shared threads were at work; {forks.ADVICE}")
        else:
            options.use_per_session_threads = False
        return options

    def _enable_profiling(self, options: Any, folder: Path) -> None:
        options.enable_profiling = True
        options.profile_file_prefix = str(folder / "events")
        if set(self.names) <= {CPU, CUDA}:  # the other providers compile the graph, which then cannot be saved
            options.optimized_model_filepath = str(folder / "optimized.onnx")
            options.add_session_config_entry("session.optimized_model_external_initializers_file_name", "weights")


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
