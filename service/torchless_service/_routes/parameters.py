"""What several routes take."""

from typing import Annotated

from fastapi import Depends, Path, Request, Response

from torchless import MethodMeta
from torchless_service._server import Server
from torchless_service._wire.requests import HEADER_LENGTH, Call, decode_call
from torchless_service._wire.responses import JSON, dump_json


async def _server(request: Request) -> Server:
    server: Server = request.app.state.server
    return server


TheServer = Annotated[Server, Depends(_server)]
Handle = Annotated[str, Path(openapi_examples={"demo": {"value": "digits"}})]
MethodName = Annotated[str, Path(openapi_examples={"demo": {"value": "forward"}})]


def call_of(request: Request, body: bytes, meta: MethodMeta) -> Call:
    return decode_call(body, meta, request.headers.get("content-type", "").lower(), request.headers.get(HEADER_LENGTH))


def json_response(content: object, status: int = 200) -> Response:
    """For content with tensors in it, which must not pass through pydantic."""
    return Response(dump_json(content), status, media_type=JSON)
