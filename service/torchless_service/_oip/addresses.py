"""What a model's version stands for: a version of the handle if it is a number, and otherwise a method."""

from collections.abc import Callable, Collection
from typing import NamedTuple

from torchless import InvalidArgumentError, NotFoundError
from torchless_service._models.handles import Versions, version_number
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.registry import Registry
from torchless_service._wire.oip_outputs import Answerer


class Model(NamedTuple):
    handle: str
    loaded: LoadedModule
    named_method: str | None
    """The method that was given as the version."""

    @property
    def version(self) -> str:
        """As an answer gives it."""
        return self.named_method or str(self.loaded.program.version)

    def method(self) -> str:
        method = self.named_method or default_method(self.loaded.methods)
        if method is None:
            raise NotFoundError(f"there is no forward; name one of {list(self.loaded.methods)} as the model's version")
        return method

    def require_named_method(self) -> None:
        if self.named_method:
            self.loaded.meta(self.named_method)

    def as_answerer(self) -> Answerer:
        return Answerer(self.handle, self.version, self.loaded.program.labels)


async def find_model(
    registry: Registry,
    handle: str,
    version: str | None,
    pinned: int | None = None,
    choose: Callable[[Versions], int] = Versions.main,
) -> Model:
    """`pinned` is a version that the request gives in another way, as it must if `version` names a method."""
    number = version_number(version) if version else None
    if number is None:
        return Model(handle, await registry.find(handle, pinned, choose), version or None)
    if await _is_only_a_method(registry, handle, number, version):
        return Model(handle, await registry.find(handle, pinned, choose), version)
    if pinned not in (None, number):
        raise InvalidArgumentError(f"the request asks for both version {number} and version {pinned}")
    loaded = await registry.find(handle, number)
    return Model(handle, loaded, version if version in loaded.methods else None)


def default_method(methods: Collection[str]) -> str | None:
    """`forward`, or else the only method."""
    if "forward" in methods:
        return "forward"
    return next(iter(methods)) if len(methods) == 1 else None


async def _is_only_a_method(registry: Registry, handle: str, number: int, version: str | None) -> bool:
    """An ExecuTorch method may have a number for its name, such as the length that it takes."""
    versions = await registry.versions_of(handle)
    if versions and number in versions.by_number:
        return False
    loaded = registry.peek(handle)
    return loaded is not None and version in loaded.methods
