"""Gives a graph to the target's provider where that can be relied on, and to the CPU provider where it cannot."""

import functools
import threading
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import numpy as np

from torchless._core.dtypes import Array
from torchless._core.machine import OPENVINO
from torchless._core.manifest import Graph
from torchless._engine.session import Session
from torchless._engine.target import Target

_LARGEST_INTEGER = 2**20  # OpenVINO passes integers through float32; this leaves room for adding them


def session_for(graph: Graph, folder: Path, target: Target, *, asleep: bool = False, own_arena: bool = True) -> Session:
    model = folder / str(graph.file)
    if graph.declined:
        return Session(model, target.on_cpu(), graph.turned_off, asleep=asleep, own_arena=own_arena)
    if OPENVINO in target.names:
        return _OpenVinoSession(model, target, graph.turned_off)
    return Session(model, target, graph.turned_off, asleep=asleep, own_arena=own_arena)


class _OpenVinoSession(Session):
    """Leaves to the CPU provider the calls that OpenVINO gets wrong: on NaN, infinity, large integers or nothing."""

    def __init__(self, model: Path, target: Target, turned_off: Sequence[str]) -> None:
        super().__init__(model, target, turned_off)
        self._open_spare = functools.partial(Session, model, target.on_cpu(), turned_off)
        self._spare: Session | None = None
        self._opening = threading.Lock()

    def run(self, outputs: Sequence[str], feed: Mapping[str, Array], options: Any = None) -> list[Array]:
        if all(map(_is_ordinary, feed.values())):
            return super().run(outputs, feed, options)
        with self._opening:
            self._spare = self._spare or self._open_spare()
        return self._spare.run(outputs, feed, options)


def _is_ordinary(array: Array) -> bool:
    limit = np.inf if array.dtype.kind == "f" else _LARGEST_INTEGER
    return array.size > 0 and -limit < array.min().item() and array.max().item() < limit
