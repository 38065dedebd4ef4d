"""Runs a graph whose kernels add to KV caches where they lie, and puts the rows back unless the call succeeds."""

import weakref
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager

import numpy as np

from torchless._dtypes import Array
from torchless._engine.manifest import Graph, Span, Stored
from torchless._engine.session import Binding, Session
from torchless._errors import InvalidArgumentError


def cached_in_place(graphs: Sequence[Graph]) -> set[int]:
    """The tensors of state that any of the graphs updates in place."""
    return {update.state for graph in graphs for update in graph.updates if update.in_place}


def empty_cache(stored: Stored) -> Array:
    """Zeros that take no memory until they are written. A cache is `[batch, tokens, heads, width]`, heads outermost."""
    batch, tokens, heads, width = stored.shape
    return np.zeros((batch, heads, tokens, width), stored.dtype).swapaxes(1, 2)


class Caches:
    """The part of state that one graph updates in place."""

    def __init__(self, graph: Graph, session: Session, fetched: Sequence[str]) -> None:
        self._session, self._fetched = session, fetched
        inputs = {index: name for name, index in graph.state.items()}
        updates = [(update, update.in_place) for update in graph.updates if update.in_place]
        self._names = {update.state: (inputs[update.state], update.values) for update, _ in updates}
        self._spans = {span: [update.state for update, own in updates if own == span] for _, span in updates}
        self._bindings: dict[tuple[int, ...], Binding] = {}

    @contextmanager
    def bound(self, feed: Mapping[str, Array], state: list[Array]) -> Iterator[Binding]:
        """If the body raises, the caches are as they were."""
        binding, saved = self._binding(state), []
        for span, indices in self._spans.items():
            rows = (0, _rows(span, feed, min(state[index].shape[1] for index in indices)))
            saved += [(state[index], rows, state[index][rows].copy()) for index in indices]
        try:
            yield binding
        except BaseException:
            for cache, rows, before in saved:
                cache[rows] = before
            raise

    def _binding(self, state: list[Array]) -> Binding:
        """Binding takes a few percent of a token's time, so it is kept for as long as all its arrays are."""
        if binding := self._bindings.get(tuple(id(state[index]) for index in self._names)):
            return binding
        for index in self._names:
            state[index] = np.ascontiguousarray(state[index].swapaxes(1, 2)).swapaxes(1, 2)
        key = tuple(id(state[index]) for index in self._names)
        buffers = {names: state[index].swapaxes(1, 2) for index, names in self._names.items()}
        self._bindings[key] = binding = self._session.bind(self._fetched, buffers)
        for index in self._names:
            weakref.finalize(state[index], self._bindings.pop, key, None)
        return binding


def _rows(span: Span, feed: Mapping[str, Array], capacity: int) -> slice:
    count = span.tokens if isinstance(span.tokens, int) else feed[span.tokens[0]].shape[span.tokens[1]]
    if not count or not feed[span.position].size:
        raise InvalidArgumentError("llama.update_cache: there must be a position and at least one token")
    if (start := int(feed[span.position].flat[0])) < 0:
        raise InvalidArgumentError("llama.update_cache: the position is negative")
    if start + count > capacity:
        raise InvalidArgumentError(
            f"llama.update_cache: the position and the new tokens exceed the cache's capacity of {capacity}"
        )
    return slice(start, start + count)
