"""Runs a graph whose kernels add to KV caches where they lie, and puts the rows back unless the call succeeds.

To everything else a cache is `[batch, tokens, heads, width]`. The kernel needs heads before tokens, so each is a view
of a block `[caches, batch, heads, tokens, width]`, in which one copy saves the rows of all layers.
"""

import weakref
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import numpy as np

from torchless._core import forks
from torchless._core.dtypes import FLOAT32, Array
from torchless._core.errors import InvalidArgumentError
from torchless._core.manifest import Graph, Span
from torchless._engine.session import Binding, Session


def cached_in_place(graphs: Sequence[Graph]) -> set[int]:
    """The tensors of state that any of the graphs updates in place."""
    return {update.state for graph in graphs for update in graph.updates if update.in_place}


def empty_caches(shapes: Mapping[int, tuple[int, ...]]) -> dict[int, Array]:
    """Zeros of each shape, which take no memory until they are written."""
    alike = defaultdict[tuple[int, ...], list[int]](list)
    caches = dict[int, Array]()
    for index, shape in shapes.items():
        alike[shape].append(index)
    for (batch, tokens, heads, width), indices in alike.items():
        block = np.zeros((len(indices), batch, heads, tokens, width), FLOAT32)
        caches.update(zip(indices, block.swapaxes(2, 3), strict=True))
    return caches


@dataclass(frozen=True)
class _Bound:
    binding: Binding
    blocks: list[tuple[Span, Array]]


class Caches:
    """The part of state that one graph updates in place."""

    def __init__(self, graph: Graph, session: Session, fetched: Sequence[str]) -> None:
        self._session = session
        self._fetched = fetched
        inputs = {index: name for name, index in graph.state.items()}
        self._spans = {update.state: update.in_place for update in graph.updates if update.in_place}
        self._names = {u.state: (inputs[u.state], u.values) for u in graph.updates if u.in_place}
        self._bound: dict[tuple[int, ...], _Bound] = {}
        forks.watch(self)

    @contextmanager
    def bound(self, feed: Mapping[str, Array], state: list[Array]) -> Iterator[Binding]:
        """If the body raises, the caches are as they were."""
        bound = self._bound.get(self._identity(state)) or self._bind(state)
        touched = [block[..., _rows(span, feed, block.shape[3]), :] for span, block in bound.blocks]
        saved = [rows.copy() for rows in touched]
        try:
            yield bound.binding
        except BaseException:
            for rows, before in zip(touched, saved, strict=True):
                rows[...] = before
            raise

    def _after_fork(self) -> None:
        for bound in list(self._bound.values()):
            forks.leak(bound.binding)
        self._bound.clear()

    def _identity(self, state: list[Array]) -> tuple[int, ...]:
        """Tells one module's caches from another's."""
        return tuple(map(id, map(state.__getitem__, self._names)))

    def _bind(self, state: list[Array]) -> _Bound:
        """Binding takes a few percent of a token's time, so a binding is kept for as long as its arrays live."""
        if not all(_is_in_block(state[index]) for index in self._names):
            for index, cache in empty_caches({index: state[index].shape for index in self._names}).items():
                cache[...] = state[index]
                state[index] = cache
        buffers = {names: state[index].swapaxes(1, 2) for index, names in self._names.items()}
        blocks = {(span, id(state[i].base)): (span, np.asarray(state[i].base)) for i, span in self._spans.items()}
        key = self._identity(state)
        bound = _Bound(self._session.bind(self._fetched, buffers), list(blocks.values()))
        self._bound[key] = bound
        for index in self._names:
            weakref.finalize(state[index], self._bound.pop, key, None)
        return bound


def _is_in_block(cache: Array) -> bool:
    block = cache.base
    heads_first = cache.swapaxes(1, 2)
    return isinstance(block, np.ndarray) and block.shape[1:] == heads_first.shape and heads_first.flags.c_contiguous


def _rows(span: Span, feed: Mapping[str, Array], capacity: int) -> slice:
    count = span.tokens if isinstance(span.tokens, int) else feed[span.tokens[0]].shape[span.tokens[1]]
    if not count or not feed[span.position].size:
        raise InvalidArgumentError("llama.update_cache: there must be a position and at least one token")
    start = int(feed[span.position].item(0))
    if start < 0:
        raise InvalidArgumentError("llama.update_cache: the position is negative")
    if start + count > capacity:
        raise InvalidArgumentError(
            f"llama.update_cache: the position and the new tokens exceed the cache's capacity of {capacity}"
        )
    return slice(start, start + count)
