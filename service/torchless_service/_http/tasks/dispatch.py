"""From the path of a POST to the function that answers it."""

import functools
import re
from collections.abc import Awaitable, Callable
from typing import TypeAlias

from torchless_service._http.exchange import Exchange
from torchless_service._http.tasks.embeddings import answer_embeddings
from torchless_service._http.tasks.generation import answer_chat, answer_completion
from torchless_service._http.tasks.predictions import answer_prediction
from torchless_service._http.tasks.rerank import answer_rerank
from torchless_service._server import Server

Route: TypeAlias = Callable[[Server, Exchange], Awaitable[None]]

_ROUTES: dict[str, Route] = {
    "/v1/chat/completions": answer_chat,
    "/v1/completions": answer_completion,
    "/v1/embeddings": answer_embeddings,
    "/v1/rerank": functools.partial(answer_rerank, version="1"),
    "/v2/rerank": functools.partial(answer_rerank, version="2"),
}
_PREDICTION_PATH = re.compile(r"/predictions/([^/]+)(?:/([^/]+))?/?")


def task_route_of(path: str) -> Route | None:
    if found := _PREDICTION_PATH.fullmatch(path):
        return functools.partial(answer_prediction, name=found[1], version=found[2])
    return _ROUTES.get(path.removesuffix("/"))
