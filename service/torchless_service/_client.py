"""A client of the native API, whose modules are used like `torchless.Module`."""

from __future__ import annotations

import functools
import json
import os
import ssl
from collections.abc import Mapping, Sequence
from contextlib import ExitStack, suppress
from os import PathLike
from pathlib import Path
from typing import Any, Self, cast
from urllib.parse import quote

import httpx2

import torchless
from torchless import Bundle, MethodMeta, Value
from torchless_service._host.assets import Assets
from torchless_service._wire import remote
from torchless_service._wire.tensors import Array

_ERRORS: dict[int, type[torchless.Error]] = {
    400: torchless.InvalidArgumentError,
    404: torchless.NotFoundError,
    409: torchless.InvalidStateError,
    422: torchless.LoadError,
}
# These are not the file's fault, but like `torchless.load`, a load raises them as LoadErrors.
_FAILED_LOADS = ("Internal", "MemoryAllocationFailed")


class Client:
    """Thread-safe. Every failure is a `torchless.Error` with the server's code, or `Unavailable` if none answered.

    Nothing is sent twice, since a call may change state. `admin_key` is sent only to load and unload.
    A forked child may go on using the client, and gets connections of its own.
    """

    def __init__(
        self,
        url: str = "http://127.0.0.1:8000",
        api_key: str | None = None,
        *,
        admin_key: str | None = None,
        timeout_s: float | None = None,
        ssl_context: ssl.SSLContext | None = None,
    ) -> None:
        self._admin = _bearer(admin_key)
        self._connect = functools.partial(
            httpx2.Client,
            base_url=url,
            headers=_bearer(api_key),
            timeout=httpx2.Timeout(timeout_s, connect=timeout_s or 10),
            verify=ssl_context or True,
            limits=httpx2.Limits(keepalive_expiry=2),  # so that the server is never closing one as we reuse it
        )
        self._pools = {os.getpid(): self._connect()}
        self._closed = False

    def load(
        self,
        path: str | PathLike[str],
        data: Sequence[str | PathLike[str]] = (),
        *,
        handle: str | None = None,
        version: int | None = None,
        upload: bool = True,
        assets: Sequence[str | PathLike[str]] | None = None,
        **options: Any,
    ) -> RemoteModule:
        """Uploads the files, or without `upload`, names files of the server's. `options` are those of the HTTP load.

        A `handle` replaces what was there, and outlives the module that is returned. An upload sends the `assets`,
        which by default are those beside the program. With a `version`, only that version of the handle is replaced,
        and the module that is returned is pinned to it.
        """
        verb = "POST" if handle is None else "PUT"
        route = "/v1/modules" if handle is None else _route(handle)
        if version is not None:
            if handle is None:
                raise torchless.InvalidArgumentError("a version needs a handle")
            route = _route(handle, "versions", str(version))
        options = {name: value for name, value in options.items() if value is not None}
        paths = [data] if isinstance(data, str | PathLike) else data
        if assets and not upload:
            raise torchless.InvalidArgumentError("assets are for an upload; the server finds its own")
        with ExitStack() as files:
            if upload:
                parts = [("program", path), *(("data", item) for item in paths)]
                opened = [(name, _opened(Path(item), files)) for name, item in parts]
                opened += [("assets", asset) for asset in _opened_assets(Path(path), assets, files)]
                if options.get("precision", "float32") != "float32":
                    samples = [item for item in torchless.companions(path) if item.parent.suffix == ".samples"]
                    opened += [("samples", _opened(item, files)) for item in samples]
                body = {"files": opened, "data": options}
            else:
                body = {"json": {"path": os.fspath(path), "data": [os.fspath(item) for item in paths], **options}}
            try:
                answer = self._request(verb, route, headers=self._admin, **body)
            except torchless.Error as error:
                if type(error) is torchless.Error and error.code in _FAILED_LOADS:
                    raise torchless.LoadError(str(error), error.code) from error
                raise
        return RemoteModule(self, answer.json()["handle"], owned=handle is None, version=version)

    def modules(self) -> list[dict[str, Any]]:
        """The server's description of each module, with its `handle`."""
        return list(self._request("GET", "/v1/modules").json()["modules"])

    def module(self, handle: str, *, version: int | None = None) -> RemoteModule:
        """A module that is already loaded, pinned to `version` if that is given. NotFoundError if there is none."""
        self._request("GET", _route(handle), params=_pin(version))
        return RemoteModule(self, handle, owned=False, version=version)

    def unload(self, handle: str, *, version: int | None = None) -> None:
        """Unloads a module, or one version of it, for everyone, once its running calls have finished."""
        route = _route(handle) if version is None else _route(handle, "versions", str(version))
        self._request("DELETE", route, headers=self._admin)

    def set_traffic(self, handle: str, shares: Mapping[int, float] | None) -> None:
        """Gives each version its percentage of the calls that pin none. With None, the highest version has them all."""
        if shares is None:
            self._request("DELETE", _route(handle, "traffic"), headers=self._admin)
        else:
            self._request("PUT", _route(handle, "traffic"), headers=self._admin, json=dict(shares))

    def close(self) -> None:
        """Closes the connections, and unloads nothing."""
        self._closed = True
        pool = self._pools.get(os.getpid())
        if pool is not None:
            pool.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    @property
    def _http(self) -> httpx2.Client:
        """This process's connections. On a connection inherited in a fork, it could read an answer meant for another.

        The inherited ones are not even closed, since that takes locks which another thread may have held at the fork.
        """
        pid = os.getpid()
        return self._pools.get(pid) or self._pools.setdefault(pid, self._connect())

    def _request(self, verb: str, route: str, **arguments: Any) -> httpx2.Response:
        if self._closed:
            raise torchless.InvalidStateError("the client is closed")
        try:
            answer = self._http.request(verb, route, **arguments)
        except httpx2.RequestError as error:
            place = self._http.base_url.netloc.decode()
            raise torchless.Error(f"no answer from {place}: {error!r}", "Unavailable") from error
        if not answer.is_success:
            raise _error(answer)
        return answer


class RemoteModule:
    """Made by a `Client`. Its calls are those of `torchless.Module`."""

    def __init__(self, client: Client, handle: str, owned: bool, version: int | None = None) -> None:
        self.handle = handle
        self._version = version
        self._client = client
        self._owner = os.getpid() if owned else None
        self._closed = False

    @property
    def format(self) -> str:
        return str(self._get()["format"])

    @property
    def digest(self) -> str:
        return str(self._get()["digest"])

    @property
    def method_names(self) -> list[str]:
        return list(self._get()["methods"])

    def method_meta(self, method: str = "forward") -> MethodMeta:
        return remote.RemoteMeta(self._get("methods", method))

    def num_outputs(self, method: str = "forward") -> int | None:
        return self.method_meta(method).num_outputs()

    def example_inputs(self, method: str = "forward") -> list[Value]:
        return remote.decode(self._get("methods", method, "example_inputs")["inputs"])

    def forward(self, *inputs: Value) -> list[Value]:
        return self.run("forward", *inputs)

    def run(self, method: str, *inputs: Value) -> list[Value]:
        content, headers = remote.encode_call(inputs)
        answer = self._request("POST", "methods", method, "execute", content=content, headers=headers)
        return remote.decode_answer(answer.content, answer.headers)

    def get_attribute(self, name: str, method: str = "forward") -> Array:
        (array,) = remote.decode([self._get("methods", method, "attributes", *name.split("/"))])
        return cast("Array", array)

    def bundled_inputs(self) -> dict[str, list[Bundle]]:
        return {method: [*map(remote.decode_bundle, sets)] for method, sets in self._get("bundled_inputs").items()}

    def verify(self, *, rtol: float | None = None, atol: float | None = None) -> dict[str, Any]:
        return dict(self._request("POST", "verify", content=json.dumps({"rtol": rtol, "atol": atol})).json())

    def profile(self, method: str = "forward", inputs: Sequence[Value] | None = None) -> dict[str, Any]:
        content, headers = (b"", {}) if inputs is None else remote.encode_call(inputs)
        return dict(self._request("POST", "methods", method, "profile", content=content, headers=headers).json())

    def reset(self) -> None:
        self._request("POST", "reset")

    def clone(self) -> RemoteModule:
        """Another module of the same program, with fresh state. The server drops it when it is idle for long."""
        return RemoteModule(self._client, self._request("POST", "clone").json()["handle"], owned=True)

    def close(self) -> None:
        """Unloads a clone, or what was loaded with no handle. Others may be using any other module, so it stays.

        A module that this process inherited in a fork stays too.
        """
        if self._owner == os.getpid() and not self._closed:
            with suppress(torchless.NotFoundError):
                self._client.unload(self.handle)
        self._closed = True

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _get(self, *names: str) -> Any:
        return self._request("GET", *names).json()

    def _request(self, verb: str, *names: str, **arguments: Any) -> httpx2.Response:
        if self._closed:
            raise torchless.InvalidStateError("the module is closed")
        return self._client._request(verb, _route(self.handle, *names), params=_pin(self._version), **arguments)


def _bearer(key: str | None) -> dict[str, str]:
    return {} if key is None else {"Authorization": f"Bearer {key}"}


def _pin(version: int | None) -> dict[str, int] | None:
    return None if version is None else {"version": version}


def _route(*names: str) -> str:
    for name in names:
        if name in ("", ".", "..") or "/" in name:  # it would lead to another route
            raise torchless.NotFoundError(f"nothing can be named {name!r}")
    return "/".join(["/v1/modules", *(quote(name, safe="") for name in names)])


def _opened(path: Path, files: ExitStack) -> tuple[str, Any]:
    try:
        return path.name, files.enter_context(path.open("rb"))
    except OSError as error:
        advice = "for a file of the server's, pass upload=False"
        raise torchless.NotFoundError(f"cannot read {path}: {error.strerror}; {advice}") from error


def _opened_assets(
    program: Path, given: Sequence[str | PathLike[str]] | None, files: ExitStack
) -> list[tuple[str, Any]]:
    if given is not None:
        paths = [Path(item) for item in ([given] if isinstance(given, str | PathLike) else given)]
        return [(f"{path.parent.name}/{path.name}", _opened(path, files)[1]) for path in paths]
    found = Assets.beside(program)
    unusable = [(name, b"") for name in found.faults]  # sent empty, so that they cost their task and are not overlooked
    return [(name, _opened(path, files)[1]) for name, path in found.files.items()] + unusable


def _error(answer: httpx2.Response) -> torchless.Error:
    try:
        content = answer.json()
        message = content["error"]
        code = content["code"]
    except (ValueError, LookupError, TypeError):  # a proxy's page, or another kind of server
        return torchless.Error(f"HTTP {answer.status_code}, not from torchless: {answer.text[:200]}", "Unavailable")
    if answer.status_code == 413 and code == torchless.TooLargeError.code:
        return torchless.TooLargeError(message)
    return _ERRORS.get(answer.status_code, torchless.Error)(message, code)
