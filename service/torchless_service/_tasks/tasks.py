"""`Tasks`, through which routes and handlers embed, rerank and classify."""

from collections.abc import AsyncIterator, Callable, Iterable, Sequence
from contextlib import asynccontextmanager
from typing import NamedTuple, TypeVar

import torchless
from torchless_service._inference.infer import Inference
from torchless_service._inference.queues import RequestContext
from torchless_service._inference.scheduler import Scheduler
from torchless_service._models.handles import Versions
from torchless_service._models.loaded import LoadedModule
from torchless_service._tasks.calls import TaskCall
from torchless_service._tasks.images.classifier import ImageClassifier
from torchless_service._tasks.labels import sigmoid
from torchless_service._tasks.signature import Array
from torchless_service._tasks.text.model import TextModel
from torchless_service._tasks.text.tasks import Embedder, Reranker, TextClassifier
from torchless_service._tasks.text.tokens import Tokens

_Task = TypeVar("_Task")

MAX_TEXTS = 2048
MAX_CHARACTERS = 10**6

# Tokenising this much takes about as long as handing it to a thread.
_SMALL_CHARACTERS = 600
_SMALL_TEXTS = 4


class Embeddings(NamedTuple):
    vectors: Array
    tokens: int
    """How many the model read."""


def task_of(loaded: LoadedModule, kind: type[_Task], name: str) -> _Task:
    """The module's task of that name. Raises InvalidArgumentError, with the reason, if it has none."""
    task = loaded.tasks.get(name)
    if not isinstance(task, kind):
        raise no_such_task(loaded, name)
    return task


def no_such_task(loaded: LoadedModule, name: str) -> torchless.InvalidArgumentError:
    if loaded.tasks:
        reason = f"its task is {', '.join(loaded.tasks)}"
    else:
        reason = "; ".join(loaded.warnings) or "it was loaded without assets, such as tokenizer.json and config.json"
    return torchless.InvalidArgumentError(f"this model cannot {name}: {reason}", "NotSupported")


class Tasks:
    """Used only on the event loop. Each call uses one module from start to end, and counts as one in the metrics."""

    def __init__(self, scheduler: Scheduler, inference: Inference) -> None:
        self._scheduler = scheduler
        self._inference = inference

    async def embed(
        self,
        handle: str,
        texts: Sequence[str | list[int]],
        context: RequestContext,
        truncate: bool = False,
        dimensions: int | None = None,
    ) -> Embeddings:
        """Each text is a string or its token ids."""
        async with self._call(handle, context) as call:
            embedder = task_of(call.loaded, Embedder, "embed")
            if dimensions is not None and not 1 <= dimensions <= embedder.width:
                raise torchless.InvalidArgumentError(f"dimensions must be from 1 to this model's {embedder.width}")
            model = embedder.model

            def tokenize() -> Iterable[Tokens]:
                return (model.tokenize(text, truncate, f"input {index}") for index, text in enumerate(texts))

            vectors, tokens = await _run_texts(call, model, texts, tokenize)
            is_small = len(texts) <= 64
            return Embeddings(await call.encode(lambda: embedder.finish(vectors, dimensions), is_small), tokens)

    async def rerank(
        self,
        handle: str,
        query: str,
        documents: Sequence[str],
        context: RequestContext,
        max_document_tokens: int | None = None,
    ) -> list[float]:
        """Each document's score, from 0 to 1."""
        async with self._call(handle, context) as call:
            model = task_of(call.loaded, Reranker, "rerank").model
            _require_bounded([query])

            def tokenize() -> Iterable[Tokens]:
                return model.tokenize_pairs(query, documents, max_document_tokens)

            logits, _ = await _run_texts(call, model, documents, tokenize, len(query))
            return list(sigmoid(logits[:, 0]).tolist())

    async def classify(
        self, handle: str, item: str | bytes, context: RequestContext, truncate: bool = False
    ) -> dict[str, float]:
        """The five likeliest labels of a text, or of the bytes of an image's file."""
        async with self._call(handle, context) as call:
            if isinstance(item, str):
                classifier = task_of(call.loaded, TextClassifier, "classify-text")
                model = classifier.model
                logits, _ = await _run_texts(call, model, [item], lambda: [model.tokenize(item, truncate, "the text")])
                labels = classifier.labels
            else:
                images = task_of(call.loaded, ImageClassifier, "classify-image")
                pixels = await call.decode(lambda _: images.model.prepare(item), is_small=False)
                logits = await call.run(images.model, [pixels], [1])
                labels = images.labels
            return await call.encode(lambda: labels.top(logits[0]), is_small=logits.size <= 4096)

    @asynccontextmanager
    async def _call(self, handle: str, context: RequestContext) -> AsyncIterator[TaskCall]:
        with await self._inference.choose(handle, context, Versions.draw) as loaded:
            call = TaskCall(loaded, self._inference.served(loaded), self._scheduler, context)
            succeeded = False
            try:
                yield call
                succeeded = True
            finally:
                self._inference.note(call.report(succeeded), context)


async def _run_texts(
    call: TaskCall,
    model: TextModel,
    texts: Sequence[str | list[int]],
    tokenize: Callable[[], Iterable[Tokens]],
    other_characters: int = 0,
) -> tuple[Array, int]:
    """Returns a vector for each text, and the number of tokens in all."""
    _require_bounded(texts)

    def decode(stop: torchless.Stop) -> list[Tokens]:
        rows = []
        for tokens in tokenize():
            if stop.is_set():
                raise torchless.InvalidArgumentError("the call was stopped", "Cancelled")
            rows.append(tokens)
        return rows

    is_small = len(texts) <= _SMALL_TEXTS and sum(map(len, texts)) + other_characters <= _SMALL_CHARACTERS
    rows = await call.decode(decode, is_small)
    lengths = [len(row.ids) for row in rows]
    return await call.run(model, rows, lengths), sum(lengths)


def _require_bounded(texts: Sequence[str | list[int]]) -> None:
    if not 1 <= len(texts) <= MAX_TEXTS:
        raise torchless.InvalidArgumentError(f"a request has from 1 to {MAX_TEXTS} texts, and this has {len(texts)}")
    longest = max(map(len, texts))
    if longest > MAX_CHARACTERS:
        raise torchless.InvalidArgumentError(f"a text has a length of {longest}, past the limit of {MAX_CHARACTERS}")
