"""OpenAI's `POST /v1/embeddings`."""

import base64
from typing import Annotated, Literal, cast

import msgspec

from torchless import InvalidArgumentError
from torchless_service._http.exchange import Exchange
from torchless_service._http.tasks.json_bodies import JSON_HEADERS, read_request
from torchless_service._inference.queues import Job
from torchless_service._server import Server
from torchless_service._tasks.tasks import Embeddings
from torchless_service._wire.responses import dump_json

_SMALL_NUMBERS = {"float": 2**13, "base64": 2**16}
"""An answer with no more numbers than this is written on the event loop."""


class EmbeddingRequest(msgspec.Struct):
    model: str
    input: Annotated[str | list[str | int | list[int]], msgspec.Meta(description="Texts, or their token ids.")]
    encoding_format: Literal["float", "base64"] = "float"
    dimensions: Annotated[int | None, msgspec.Meta(description="Keep only this many numbers of each vector.")] = None
    truncate: Annotated[bool, msgspec.Meta(description="Cut a text that is too long, and do not refuse it.")] = False

    def __post_init__(self) -> None:
        if isinstance(self.input, list) and len(set(map(type, self.input))) > 1:
            raise InvalidArgumentError("input mixes kinds; it is a text, a list of token ids, or a list of either")

    def texts(self) -> list[str | list[int]]:
        is_one = isinstance(self.input, str) or (self.input and isinstance(self.input[0], int))
        return cast("list[str | list[int]]", [self.input] if is_one else self.input)


async def answer_embeddings(server: Server, exchange: Exchange) -> None:
    request = await read_request(server, exchange, EmbeddingRequest)
    found = await server.tasks.embed(request.model, request.texts(), exchange, request.truncate, request.dimensions)
    if found.vectors.size <= _SMALL_NUMBERS[request.encoding_format]:
        body = _encode(request, found)
    else:
        body = await server.scheduler.run(server.utility_queue, Job(lambda _: _encode(request, found)), exchange)
    await exchange.answer(200, body, JSON_HEADERS)


def _encode(request: EmbeddingRequest, found: Embeddings) -> bytes:
    """Each vector is written by itself, since the writer holds the GIL throughout a call."""
    as_base64 = request.encoding_format == "base64"
    items = []
    for index, vector in enumerate(found.vectors):
        embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode() if as_base64 else vector
        items.append(dump_json({"object": "embedding", "index": index, "embedding": embedding}))
    usage = {"prompt_tokens": found.tokens, "total_tokens": found.tokens}
    parts = (b",".join(items), dump_json(request.model), dump_json(usage))
    return b'{"object":"list","data":[%b],"model":%b,"usage":%b}' % parts
