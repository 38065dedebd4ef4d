"""Prepares a language model with a KV cache for decoding many conversations in one pass over its weights.

The program's own graph for a single token defines the model. `positions` tabulates what depends on the position alone,
`rows` gives the rest a row for each token, and `attention` gives each conversation its own cache. The result is then
held to the program's own `forward`, which the check at load has held to the plain graph.
"""

from collections.abc import Callable

import numpy as np
from msgspec.structs import replace

from torchless._compiler import editing, repairs
from torchless._compiler.checking.comparing import are_close
from torchless._compiler.checking.running import NoVerdictError, Series, Subject
from torchless._compiler.decoding.one_token import OneToken, TakesTurnsError
from torchless._compiler.decoding.rewriting import shared_pass
from torchless._compiler.lowering.graphs import Traced
from torchless._compiler.weights import WeightStore
from torchless._core.dtypes import Array
from torchless._core.errors import Error, NotFoundError, internal_error
from torchless._core.manifest import Decoding, Graph, Request, SharedPass
from torchless._engine.decoding.backend import Segment
from torchless._engine.decoding.convention import METHOD, Convention
from torchless._engine.decoding.together import Together, session_of
from torchless._engine.runner import Runner
from torchless._engine.target import CPU

_TEXT_LENGTH = 6
_TIMEOUT_S = 300.0


def decoding_of(
    request: Request, subject: Subject, runner: Runner, one_token: Callable[[str], Traced], weights: WeightStore
) -> Decoding | None:
    """How the method decodes, or None unless it is a language model's with a cache. `runner` is its checked graph."""
    if subject.signature.name != METHOD or not runner.graph.updates:
        return None
    try:
        convention = Convention.of(subject.signature, has_cache=True)
    except NotFoundError:
        return None
    path = subject.folder / "decoding.onnx"
    try:
        if request.providers != (CPU,):
            raise TakesTurnsError("conversations share a pass only on the CPU provider")
        for dtype in ("bfloat16", "float16"):
            if any(stored.dtype == dtype for stored in subject.start):
                raise TakesTurnsError(f"its KV cache is {dtype}; export the model with dtype=torch.float32")
        traced = one_token(METHOD)
        if not traced.complete:
            raise TakesTurnsError("it cannot be compiled for a single token")
        shared, context_length = shared_pass(OneToken(traced, convention), path, weights)
        graph = replace(shared.graph, turned_off=runner.graph.turned_off)
        shared = replace(shared, graph=repairs.for_cpu(graph, subject.folder).graph)
        _check(shared, context_length, convention, subject, runner)
    except (TakesTurnsError, NoVerdictError, Error) as error:
        reason = str(error)
    except Exception as error:  # the program runs without this graph, so a bug here need not refuse it
        reason = str(internal_error("compiling it for many conversations", error))
    else:
        return Decoding(context_length, shared=shared)
    path.unlink(missing_ok=True)
    return _in_turns(subject, runner.graph, reason)


def _check(shared: SharedPass, context_length: int, convention: Convention, subject: Subject, runner: Runner) -> None:
    """Feeds two texts side by side, in chunks and in single tokens, and compares with `forward` on each."""
    length = min(_TEXT_LENGTH, context_length)
    texts = np.random.default_rng(0).integers(convention.vocabulary_size or 2, size=(2, length)).tolist()
    expected = []
    for text in texts:
        series = Series(subject, runner, (), _TIMEOUT_S)
        calls = [convention.arguments([token], position) for position, token in enumerate(text)]
        expected.append([np.stack([series.call(inputs)[0].ravel() for inputs in calls])])

    backend = Together(shared, context_length, session_of(shared, subject.folder, subject.target), spare_bytes=0)
    memories = [backend.new_memory() for _ in texts]
    found: list[list[Array]] = [[], []]
    for stops in ((length // 2, 1), (length - 1, length // 2), (length, length)):
        starts = [sum(map(len, rows)) for rows in found]
        active = [index for index in range(2) if stops[index] > starts[index]]
        segments = [
            Segment(memories[i], texts[i][: starts[i]], texts[i][starts[i] : stops[i]], stops[i] - starts[i])
            for i in active
        ]
        for index, logits in zip(active, backend.run(segments, None), strict=True):
            found[index].append(logits)
    if not are_close([[np.concatenate(rows)] for rows in found], expected):
        raise TakesTurnsError("the graph for many conversations did not give the answers of its own")


def _in_turns(subject: Subject, graph: Graph, reason: str) -> Decoding:
    """Feeding a position again is safe if all state is either written by rows that span the context, or never read."""
    model = editing.read_typed(subject.folder / str(graph.file))
    read = {name for node in editing.nodes_in(model) for name in node.input}
    updates = [update for update in graph.updates if f"state_{update.state}" in read]
    by_rows = [update for update in updates if update.in_place or update.indices]
    sizes = {subject.start[update.state].shape[1 if update.in_place else update.dim] for update in by_rows}
    can_rewind = len(by_rows) == len(updates) and len(sizes) == 1
    return Decoding(max(sizes, default=None), takes_turns=reason, can_rewind=can_rewind)
