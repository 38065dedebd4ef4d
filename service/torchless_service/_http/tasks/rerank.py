"""Cohere's `POST /v1/rerank` and `/v2/rerank`."""

import json
from typing import Annotated, Any, Literal

import msgspec

from torchless_service._http.exchange import Exchange
from torchless_service._http.tasks.json_bodies import JSON_HEADERS, read_request
from torchless_service._inference.queues import Job
from torchless_service._server import Server

_Count = Annotated[int, msgspec.Meta(ge=1)]


class Document(msgspec.Struct):
    text: str


class RerankRequest(msgspec.Struct):
    model: str
    query: str
    documents: list[str | Document]
    top_n: _Count | None = None
    return_documents: bool = False
    max_tokens_per_doc: _Count | None = None
    # Other values of these two would change the scores, and are not implemented.
    rank_fields: tuple[Literal["text"]] = ("text",)
    max_chunks_per_doc: Literal[1] = 1


async def answer_rerank(server: Server, exchange: Exchange, version: str) -> None:
    request = await read_request(server, exchange, RerankRequest)
    texts = [document if isinstance(document, str) else document.text for document in request.documents]
    scores = await server.tasks.rerank(request.model, request.query, texts, exchange, request.max_tokens_per_doc)
    best = sorted(range(len(scores)), key=lambda index: -scores[index])[: request.top_n]

    def encode(*_: object) -> bytes:
        results: list[dict[str, Any]] = [{"index": index, "relevance_score": scores[index]} for index in best]
        if request.return_documents:
            for result in results:
                result["document"] = {"text": texts[result["index"]]}
        meta = {"api_version": {"version": version}}
        return json.dumps({"id": exchange.id.decode(), "results": results, "meta": meta}).encode()

    if request.return_documents or len(best) > 256:
        body = await server.scheduler.run(server.utility_queue, Job(encode), exchange)
    else:
        body = encode()
    await exchange.answer(200, body, JSON_HEADERS)
