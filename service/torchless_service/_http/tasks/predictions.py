"""TorchServe's `POST /predictions/{name}`."""

import torchless
from torchless_service._http.exchange import Exchange
from torchless_service._server import Server


async def answer_prediction(server: Server, exchange: Exchange, name: str, version: str | None) -> None:
    if version not in (None, "1", "1.0"):
        raise torchless.NotFoundError(f"{name[:128]!r} has no version {version[:40]!r}; it has only version 1")
    await server.registry.find(name)
    raise torchless.InvalidArgumentError("this model cannot classify", "NotSupported")
