"""Triton's model repository calls, over the same registry."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from pathlib import Path, PureWindowsPath
from typing import NamedTuple

from torchless import InvalidArgumentError, InvalidStateError, NotFoundError
from torchless_service._host.settings import Settings, Source
from torchless_service._models.handles import State, Version, version_number
from torchless_service._models.repository import list_repositories
from torchless_service._models.scratch import new_file, scratch_folder
from torchless_service._models.sources import find_by_name, source_among
from torchless_service._models.version_policy import VersionPolicy
from torchless_service._server import Server

FILE_PREFIX = "file:"


class _Found(NamedTuple):
    sources: Mapping[int, Source]
    is_named: bool = False
    """A start would find the same files by itself."""
    excluded: Collection[int] = ()


async def index(server: Server, only_ready: bool) -> list[dict[str, str]]:
    """A row for each version. Unless `only_ready`, those that are known and not loaded have one too."""
    await server.registry.refresh()
    listing = server.watcher.listing
    handles = [*server.settings.programs, *server.registry.handles, *server.reloads.faults, *listing.programs]
    handles += [handle for handle, _ in listing.faults]
    rows = [row for handle in dict.fromkeys(handles) for row in _rows_of(server, handle)]
    return [row for row in rows if row["state"] == "READY" or not only_ready]


async def load(server: Server, handle: str, parameters: Mapping[str, object]) -> None:
    """Loads the `file:` parameters, or else the model of that name: named at start, or in a repository or a root.

    The caller has reserved a place for the load, and has checked that the request is the admin's.
    """
    async with scratch_folder() as folder:
        found = await server.loader.in_thread(lambda: _find(handle, parameters, folder, server.settings))
        await server.reloads.load(handle, found.sources, found.is_named, found.excluded)
    server.sweep()


async def unload(server: Server, handle: str) -> None:
    """As in Triton, it succeeds for a model that is not loaded."""
    with suppress(NotFoundError):
        await server.changes.remove(handle)
    server.reloads.faults.pop(handle, None)
    server.sweep()


def no_shared_memory() -> InvalidArgumentError:
    return InvalidArgumentError("shared memory is not supported; send the bytes in the request", "NotSupported")


def _rows_of(server: Server, handle: str) -> Iterator[dict[str, str]]:
    """A READY version has a reason if the files that were to replace it did not load."""
    versions = server.registry.handles.get(handle)
    served = versions.by_number if versions else {}
    listing = server.watcher.listing
    faults = listing.faults_of(handle)
    faults |= {number: str(error) for number, error in server.reloads.faults.get(handle, {}).items()}
    known = {*served, *listing.programs.get(handle, ()), *(number for number in faults if number is not None)}
    if not known and (faults or handle in server.settings.programs):
        known = {1}
    for number in sorted(known):
        reason = faults.get(number) or faults.get(None)
        state = _state_of(served.get(number))
        yield {"name": handle, "version": str(number)} | state | ({"reason": reason} if reason else {})


def _state_of(version: Version | None) -> dict[str, str]:
    if version is None:
        return {"state": "UNAVAILABLE", "reason": "unloaded"}
    if version.has_failed:
        return {"state": "UNAVAILABLE", "reason": version.reason}
    return {"state": "READY" if version.state is State.READY else "LOADING"}


def _find(handle: str, parameters: Mapping[str, object], folder: Path, settings: Settings) -> _Found:
    config = parameters.get("config") or ""
    if not isinstance(config, str):
        raise InvalidArgumentError("the parameter config must be a string that holds JSON")
    policy = VersionPolicy.in_config(config)
    if sent := _save_sent_files(parameters, folder):
        return _Found((policy or VersionPolicy()).select(sent))
    if named := _named_or_in_repository(handle, settings, VersionPolicy() if policy else None):
        selected = (policy or VersionPolicy()).select(named)
        return _Found(selected, is_named=True, excluded=named.keys() - selected.keys())
    return _Found(find_by_name(handle, settings.model_roots, policy))


def _named_or_in_repository(
    handle: str, settings: Settings, policy: VersionPolicy | None
) -> Mapping[int, Source] | None:
    """A repository is read again, since the model may be new or have a new version."""
    at_start = settings.programs.get(handle)
    if at_start and not at_start[max(at_start)].is_optional:
        return at_start
    try:
        listing = list_repositories(settings.model_repositories, policy=policy)
    except OSError as error:
        raise InvalidStateError(f"the repository {error.filename} cannot be read: {error.strerror}") from error
    found = listing.programs.get(handle, {})
    for number, reason in listing.faults_of(handle).items():
        if number is None or number > max(found, default=-1):
            raise InvalidArgumentError(reason)
    return found


def _save_sent_files(parameters: Mapping[str, object], folder: Path) -> dict[int, Source]:
    """A file's name may begin with its version, as in `file:2/model.pt2`. Any other file is of every version."""
    files: dict[int | None, list[Path]] = {}
    for index, (key, content) in enumerate(parameters.items()):
        if not key.startswith(FILE_PREFIX):
            continue
        if not isinstance(content, bytes):
            raise InvalidArgumentError(f"the parameter {key[:80]!r} must be bytes")
        name = key.removeprefix(FILE_PREFIX)
        *folders, _ = PureWindowsPath(name).parts or [""]
        path = new_file(folder / str(index), name)
        path.write_bytes(content)
        files.setdefault(version_number(folders[0]) if folders else None, []).append(path)
    common = files.pop(None, [])
    numbered = {number: paths for number, paths in files.items() if number is not None} or ({1: []} if common else {})
    return {number: source_among([*paths, *common]) for number, paths in numbered.items()}
