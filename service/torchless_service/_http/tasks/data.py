"""What a TorchServe client sends: a bare body, or the field `data` of a form."""

from typing import NamedTuple
from urllib.parse import parse_qsl

from anyio import to_thread
from python_multipart.exceptions import FormParserError
from python_multipart.multipart import parse_options_header
from starlette.exceptions import HTTPException
from starlette.formparsers import MultiPartException
from starlette.requests import Request

from torchless import InvalidArgumentError
from torchless_service._errors import BodyTooLargeError
from torchless_service._http.exchange import Exchange

_MAX_FIELDS = 16
_MAX_FIELD_BYTES = 8 * 10**6


class Data(NamedTuple):
    content: bytes
    content_type: str

    @property
    def media_type(self) -> str:
        return self.content_type.partition(";")[0].strip().lower()

    def text(self) -> str:
        """In the charset that its type names, or else UTF-8, and without a byte order mark."""
        charset = parse_options_header(self.content_type)[1].get(b"charset", b"UTF-8").decode("latin-1")
        try:
            return self.content.decode(charset).removeprefix("\ufeff")
        except (LookupError, ValueError) as error:
            advice = "for another encoding, name it as the Content-Type's charset"
            raise InvalidArgumentError(
                f"this model takes text, and the data is not {charset[:40]}; {advice}"
            ) from error


async def read_data(exchange: Exchange) -> Data:
    bare = Data(b"", exchange.header(b"content-type"))
    form = await read_multipart(exchange)
    if form is not None:
        if "data" not in form:
            raise InvalidArgumentError("a form has one whole field called data, as with curl -F data=@cat.jpg")
        return form["data"]
    body = await exchange.body()
    # curl gives this type to any body of -d or --data-binary, so it alone does not make a form.
    if bare.media_type == "application/x-www-form-urlencoded" and body.startswith(b"data="):
        return Data(await to_thread.run_sync(_urlencoded_field, body), bare.content_type)
    return Data(body, bare.content_type)


async def read_multipart(exchange: Exchange) -> dict[str, Data] | None:
    """The fields of a multipart form, by name. If the body is not one, returns None and leaves it unread."""
    if Data(b"", exchange.header(b"content-type")).media_type != "multipart/form-data":
        return None
    request = Request(exchange.scope, exchange.receive)
    fields: dict[str, Data] = {}
    try:
        async with request.form(max_files=_MAX_FIELDS, max_fields=_MAX_FIELDS, max_part_size=_MAX_FIELD_BYTES) as form:
            for name, part in form.multi_items():
                if name in fields:
                    raise InvalidArgumentError(f"a form has one whole field called {name[:80]}, and this has two")
                if isinstance(part, str):
                    fields[name] = Data(part.encode(), "text/plain")
                else:
                    fields[name] = Data(await part.read(), part.content_type or "")
            return fields
    except (MultiPartException, FormParserError, HTTPException) as error:
        raise InvalidArgumentError(f"the form is not valid: {str(error)[:200]}") from error


def _urlencoded_field(body: bytes) -> bytes:
    if len(body) > _MAX_FIELD_BYTES:
        raise BodyTooLargeError(f"a URL-encoded form is at most {_MAX_FIELD_BYTES // 10**6} MB; send the data bare")
    try:
        # Latin-1 maps bytes to characters and back unchanged.
        fields = parse_qsl(body.decode("latin-1"), True, encoding="latin-1", max_num_fields=1)
    except ValueError as error:
        raise InvalidArgumentError("the form has fields besides data; an & within it must be sent as %26") from error
    return fields[0][1].encode("latin-1")
