"""What a handler is given."""

import asyncio
import json
from collections.abc import Callable, Coroutine, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import numpy.typing as npt

from torchless import InvalidArgumentError, MethodMeta, Value
from torchless_service._errors import DisconnectedError
from torchless_service._inference.infer import Inference
from torchless_service._inference.payloads import Values
from torchless_service._inference.queues import RequestContext
from torchless_service._tasks.tasks import Tasks

_Result = TypeVar("_Result")


class Modules(RequestContext):
    """A handler's way to the loaded modules. Its calls have the request's deadline, and stop when the request ends.

    They wait in each module's own queue, whose threads no handler holds, so they cannot wait for a handler.
    """

    def __init__(self, inference: Inference, tasks: Tasks) -> None:
        self.inference = inference
        self.tasks = tasks
        self.ended = asyncio.Event()
        self._loop = asyncio.get_running_loop()

    def wait(self, call: Callable[[], Coroutine[Any, Any, _Result]]) -> _Result:
        """Makes a call on the event loop, from the handler's thread."""
        if self.ended.is_set():
            raise DisconnectedError("the request is over: it has been answered, or its client has left")
        return asyncio.run_coroutine_threadsafe(call(), self._loop).result()

    async def infer(self, handle: str, method: str, arguments: Values) -> list[Value]:
        loaded = await self.inference.choose(handle, self)
        return (await self.inference.infer(loaded, method, arguments, self)).answer

    async def wait_for_disconnect(self) -> None:
        await self.ended.wait()


@dataclass(frozen=True)
class Request:
    """A request to a handler. Its calls of modules raise the `torchless.Error` that the same call over HTTP would."""

    body: bytes = field(repr=False)
    """The whole body, or of a form, its field `data`."""
    form: Mapping[str, bytes] = field(repr=False)
    """Every field of a multipart form. It is empty for any other body."""
    headers: Mapping[str, str] = field(repr=False)
    """By names in lower case."""
    query: Mapping[str, str]
    _modules: Modules = field(repr=False)

    def json(self) -> Any:
        """Raises InvalidArgumentError if the body is not JSON."""
        try:
            return json.loads(self.body)
        except (ValueError, RecursionError) as error:
            raise InvalidArgumentError(f"the body is not valid JSON: {error}") from error

    def run(self, handle: str, /, *inputs: Value, method: str = "forward", **named: Value) -> list[Value]:
        """Calls a module with numpy arrays and scalars, in order or by name, and returns its flat list of outputs."""
        modules = self._modules
        return modules.wait(lambda: modules.infer(handle, method, _Arguments(inputs, named)))

    def embed(self, handle: str, texts: Sequence[str], *, truncate: bool = False) -> npt.NDArray[np.float32]:
        """A row for each text, as `/v1/embeddings` gives."""
        modules = self._modules
        return modules.wait(lambda: modules.tasks.embed(handle, _listed(texts), modules, truncate=truncate)).vectors

    def rerank(self, handle: str, query: str, documents: Sequence[str]) -> list[float]:
        """The score of each document, in the order given."""
        modules = self._modules
        return modules.wait(lambda: modules.tasks.rerank(handle, query, _listed(documents), modules))

    def classify(self, handle: str, content: str | bytes, *, truncate: bool = False) -> dict[str, float]:
        """The five likeliest labels of a text, or of an image file's bytes, with their probabilities."""
        modules = self._modules
        return modules.wait(lambda: modules.tasks.classify(handle, content, modules, truncate))


class _Arguments(Values):
    def __init__(self, inputs: Sequence[Value], named: Mapping[str, Value]) -> None:
        super().__init__(inputs)
        self._named = named

    def decode(self, meta: MethodMeta) -> list[Value]:
        inputs = super().decode(meta)
        if not self._named:
            return inputs
        rest = [spec["name"] for spec in meta["inputs"][len(inputs) :]][: len(self._named)]
        if self._named.keys() != set(rest):
            names = [spec["name"] for spec in meta["inputs"]]
            given = f"{len(inputs)} in order and {list(self._named)} by name"
            raise InvalidArgumentError(f"{meta.name()} takes {names}, but was given {given}")
        return [*inputs, *(self._named[name] for name in rest)]


def _listed(texts: Sequence[str]) -> list[str]:
    if isinstance(texts, str):
        raise TypeError("give a list of texts, and not one text, whose letters would each count as one")
    return list(texts)
