"""onnxruntime sessions, on the providers that were asked for and no others."""

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from threading import Lock, get_ident
from typing import Any

import onnxruntime

from torchless._core import forks, running
from torchless._core.dtypes import Array
from torchless._core.errors import InvalidStateError, UnsupportedError
from torchless._engine import crowds, optimizers
from torchless._engine.failures import load_failure, run_failure
from torchless._engine.target import CPU, Target


@dataclass(frozen=True)
class Binding:
    """Tells a session which of its outputs to write into the memory of which inputs."""

    bound: Any
    outputs: Sequence[str]
    """The others, which a run returns."""
    session: Any


class Session:
    """One compiled graph. `run` is thread-safe, and releases the GIL.

    `turned_off` names the optimisers that this graph must do without, beyond those that are always off.
    """

    def __init__(self, model: Path, target: Target, turned_off: Collection[str] = ()) -> None:
        self._model = model
        self._target = target
        self._turned_off = turned_off
        self._reopening = Lock()
        self._session: Any = self._open()
        names = list(target.names)
        self.providers = names if names == [CPU] else self._active(names)
        forks.watch(self)

    def moved_to(self, model: Path) -> None:
        """Notes where its file is now, since a forked child opens that again."""
        self._model = model

    def run(self, outputs: Sequence[str], feed: Mapping[str, Array], options: Any = None) -> list[Array]:
        session = self._session or self._reopen()
        # The public method first checks in Python what this checks again, in a third of a small model's time.
        results: list[Array] = self._enter(session._sess.run, outputs, feed, options)
        return results

    def bind(self, outputs: Sequence[str], buffers: Mapping[tuple[str, str], Array]) -> Binding:
        """`buffers` has the memory for each pair of an input and an output. The caller keeps it alive.

        A binding does not survive a fork.
        """
        session = self._session or self._reopen()
        bound = session.io_binding()
        for name in outputs:
            bound.bind_output(name)
        for (input, output), array in buffers.items():
            bound.bind_input(input, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
            bound.bind_output(output, "cpu", 0, array.dtype, array.shape, array.ctypes.data)
        return Binding(bound, outputs, session)

    def run_bound(self, binding: Binding, feed: Mapping[str, Array], options: Any = None) -> list[Array]:
        """Runs of one binding must take turns."""
        results: list[Array] = self._enter(_run_bound, binding, feed, options)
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
        if self._session is not None and (running.forked_during_run or not self._target.survives_fork()):
            forks.leak(self._session)
            self._session = None

    def _reopen(self) -> Any:
        if self._target.names != (CPU,):
            raise InvalidStateError(
                f"{self._target.names[0]} cannot be used in a forked child; load the program after the fork"
            )
        with self._reopening:
            if self._session is None:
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


def _run_bound(binding: Binding, feed: Mapping[str, Array], options: Any) -> list[Array]:
    bound = binding.bound
    for name, array in feed.items():
        bound.bind_cpu_input(name, array)
    for name in binding.outputs:
        bound.bind_output(name)  # or the last run's result would be written over
    binding.session.run_with_iobinding(bound, options)
    results = bound.get_outputs_as_ortvaluevector()
    return [results[index].numpy() for index in range(len(binding.outputs))]
