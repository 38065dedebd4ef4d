"""onnxruntime sessions, on the providers that were asked for and no others."""

import weakref
from collections.abc import Callable, Collection, Mapping, Sequence
from pathlib import Path
from threading import Lock, get_ident
from typing import Any

import onnxruntime

from torchless._core import forks, running
from torchless._core.dtypes import Array
from torchless._core.errors import InvalidStateError, UnsupportedError
from torchless._core.machine import CUDA, TENSORRT
from torchless._engine import arena, crowds, optimizers
from torchless._engine.binding import Binding, Bound, Buffer
from torchless._engine.failures import load_failure, run_failure
from torchless._engine.footprint import session_bytes
from torchless._engine.target import CPU, Target

__all__ = ["Binding", "Session"]


class Session:
    """One compiled graph. `run` is thread-safe, and releases the GIL.

    `turned_off` names the optimisers that this graph must do without, beyond those that are always off.
    One on the CPU provider can start `asleep`. Without `own_arena`, it keeps no memory from one run for the next.
    """

    def __init__(
        self,
        model: Path,
        target: Target,
        turned_off: Collection[str] = (),
        *,
        asleep: bool = False,
        own_arena: bool = True,
    ) -> None:
        self._model = model
        self._target = target
        self._turned_off = turned_off
        self._reopening = Lock()
        self._own_arena = own_arena
        self._is_inherited = False
        self.before_waking: Callable[[], None] = lambda: None
        """May raise, if the files are no longer fit to be opened."""
        self._bound: weakref.WeakKeyDictionary[Binding, Bound] = weakref.WeakKeyDictionary()
        """onnxruntime's form of each binding that has run since the session was opened."""
        names = list(target.names)
        self._session: Any = None if asleep and names == [CPU] else self._open()
        self.nbytes = session_bytes(model, with_weights=not {CUDA, TENSORRT} & set(names))
        """About what it takes of the host's memory while it is open."""
        self.providers = names if names == [CPU] else self._active(names)
        forks.watch(self)

    @property
    def is_open(self) -> bool:
        return self._session is not None

    def moved_to(self, model: Path) -> None:
        """Notes where its file is now, since that is opened again after a sleep or a fork."""
        self._model = model

    def sleep(self) -> None:
        """Frees its memory, once the runs in progress have ended. The next run opens it again."""
        with self._reopening:
            self._session = None
            self._bound = weakref.WeakKeyDictionary()

    def wake(self) -> None:
        self._reopen()

    def run(self, outputs: Sequence[str], feed: Mapping[str, Array], options: Any = None) -> list[Array]:
        session = self._session or self._reopen()
        # The public method first checks in Python what this checks again, in a third of a small model's time.
        results: list[Array] = self._enter(session._sess.run, outputs, feed, options)
        return results

    def end_profiling(self) -> Path:
        """The file of events, for a session whose target has a `profile_folder`."""
        return Path(self._session.end_profiling())

    def bind(self, outputs: Sequence[str], buffers: Mapping[tuple[str, str], Array]) -> Binding:
        """`buffers` has the memory for each pair of an input and an output. The caller keeps it alive."""
        described = [Buffer(*names, array.dtype, array.shape, array.ctypes.data) for names, array in buffers.items()]
        return Binding(described, outputs)

    def run_bound(self, binding: Binding, feed: Mapping[str, Array], options: Any = None) -> list[Array]:
        """Runs of one binding must take turns."""
        known = self._bound
        if binding not in known:
            known[binding] = Bound(self._session or self._reopen(), binding)
        results: list[Array] = self._enter(known[binding].run, binding.outputs, feed, options)
        return results

    def _enter(self, run: Callable[..., Any], outputs: object, feed: Mapping[str, Array], options: Any) -> Any:
        thread = get_ident()
        options = options or running.default_options
        try:
            running.threads[thread] = options
            crowds.enter(thread, self._session)
            if running.exiting:
                running.end_thread_if_exiting()
            return run(outputs, feed, options)
        except Exception as error:  # onnxruntime's errors have no common base
            running.end_thread_if_exiting()
            raise run_failure(error, self._model) from error
        finally:
            running.threads.pop(thread, None)
            crowds.running.pop(thread, None)

    def _open(self) -> Any:
        options = self._target.session_options()
        options.log_severity_level = 4  # failures are raised, and would be printed as well
        names = list(self._target.names)
        if names != [CPU]:
            options.add_session_config_entry("session.record_ep_graph_assignment_info", "1")
        elif arena.is_shared():
            arena.attach(options)
        elif not self._own_arena:
            options.enable_cpu_mem_arena = False
        disabled = optimizers.configure(options, names, self._turned_off)
        with forks.loading():
            providers = self._target.attach(options)
            try:
                running.threads[get_ident()] = running.default_options
                running.end_thread_if_exiting()
                return onnxruntime.InferenceSession(
                    self._model, options, providers, enable_fallback=False, disabled_optimizers=disabled
                )
            except Exception as error:
                raise load_failure(error, self._model, names) from error
            finally:
                running.threads.pop(get_ident(), None)

    def _after_fork(self) -> None:
        """A session that needs no threads of its own is kept, so that the child shares its repacked weights."""
        self._reopening = Lock()
        self._is_inherited = True
        forks.leak(list(self._bound.values()))
        self._bound = weakref.WeakKeyDictionary()
        if self._session is not None and (running.forked_during_run or not self._target.survives_fork()):
            forks.leak(self._session)
            self._session = None

    def _reopen(self) -> Any:
        if self._is_inherited and self._target.names != (CPU,):
            raise InvalidStateError(
                f"{self._target.names[0]} cannot be used in a forked child; load the program after the fork"
            )
        with self._reopening:
            if self._session is None:
                self.before_waking()
                self._session = self._open()
            return self._session

    def _active(self, wanted: list[str]) -> list[str]:
        """The providers that were given part of the graph. onnxruntime falls back to the CPU with only a warning."""
        assigned = {part.ep_name for part in self._session.get_provider_graph_assignment_info()}
        registered = self._session.get_providers()
        idle = [name for name in wanted if name not in registered]
        if idle:
            raise UnsupportedError(f"{', '.join(idle)} was asked for, but is not active; check its driver and options")
        return [name for name in registered if name in assigned]
