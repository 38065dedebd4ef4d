"""The body of a load: a path under a model root, or an upload."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path

from torchless import InvalidArgumentError
from torchless_service._host.settings import Source
from torchless_service._http.routes.parameters import RouteContext
from torchless_service._http.routes.schemas import LoadFields, LoadRequest
from torchless_service._http.uploads import save_upload
from torchless_service._models.changes import require_new
from torchless_service._models.scratch import scratch_folder
from torchless_service._models.sources import assets_under_root, under_root
from torchless_service._wire.json_text import parse_object


@asynccontextmanager
async def source_of_request(
    context: RouteContext, handle: str | None, number: int | None = None
) -> AsyncIterator[Source]:
    """Whatever can refuse the load does so before its body is read. An upload's files last as long as the `with`."""
    context.require_admin()
    await context.registry.refresh(timeout_s=1)
    if refuses_to_replace(context) and handle in context.registry.handles:
        require_new(handle, number, context.registry.handles[handle].by_number)
    with context.server.changes.reserve(handle):
        if context.exchange.header(b"content-type").lower().startswith("multipart/form-data"):
            async with scratch_folder() as folder:
                yield await _uploaded(context, folder)
        else:
            yield await _by_path(context)
    context.server.sweep()


def refuses_to_replace(context: RouteContext) -> bool:
    return context.exchange.header(b"if-none-match").strip() == "*"


async def _uploaded(context: RouteContext, folder: Path) -> Source:
    context.exchange.expect_upload()
    async with context.request.form() as form:
        if not context.exchange.ending.rstrip().endswith(b"--"):  # the parser drops an unfinished part in silence
            raise InvalidArgumentError("the form is cut short: it does not end with its closing boundary")
        program, data, fields = await context.server.loader.in_thread(lambda: save_upload(form, folder))
    return Source(program, data, LoadFields.model_validate(fields).options())


async def _by_path(context: RouteContext) -> Source:
    body = await context.exchange.body()
    roots = context.server.settings.model_roots

    def read() -> Source:
        try:
            asked = LoadRequest.model_validate(parse_object(body, "the body is not a JSON object"))
        except InvalidArgumentError as error:
            advice = 'send {"path": "model.pt2"}, or upload a form, as with curl -F program=@model.pt2'
            raise InvalidArgumentError(f"{error}; {advice}") from error
        path, *data = (under_root(item, roots) for item in (asked.path, *(asked.data or ())))
        return Source(path, data, asked.options(), assets_under_root(path, roots))

    return await context.server.loader.in_thread(read)
