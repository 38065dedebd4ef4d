"""OpenAI's routes for generation, as OpenAPI describes them."""

from typing import Any

from fastapi import APIRouter, Response

from torchless_service._http.routes.parameters import answered_by_the_gate
from torchless_service._tasks.generation.requests import ChatRequest, CompletionRequest

router = APIRouter(tags=["tasks"], responses={status: {"model": dict[str, Any]} for status in ("4XX", "5XX")})

_CONTENT = {"application/json": {"schema": {"type": "object"}}, "text/event-stream": {"schema": {"type": "string"}}}
_ANSWER: dict[int | str, dict[str, Any]] = {200: {"content": _CONTENT}}


@router.post("/v1/chat/completions", responses=_ANSWER)
async def chat(request: ChatRequest) -> Response:
    """Answers a chat, through the model's chat template."""
    return answered_by_the_gate()


@router.post("/v1/completions", responses=_ANSWER)
async def complete(request: CompletionRequest) -> Response:
    """Continues a text."""
    return answered_by_the_gate()
