"""Triton's `version_policy`, from a model's `config.pbtxt` or from the `config` of a load."""

import functools
import re
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from torchless import InvalidArgumentError
from torchless_service._models.handles import MAX_VERSIONS

_Version = TypeVar("_Version")

_CONFIG = "config.pbtxt"
# Only this field is parsed, since protobuf cannot skip every spelling of the fields that it does not know.
_POLICY_TEXT = re.compile(r"\bversion_policy\b(\s*:?\s*\{([^{}]|\{[^{}]*\})*\})?")
_COMMENT = re.compile(r"#.*")
_KINDS = 'one of {"all": {}}, {"latest": {"num_versions": N}} and {"specific": {"versions": [N]}}'


@dataclass(frozen=True)
class VersionPolicy:
    """By default it selects all the versions that a handle has room for."""

    latest: int = MAX_VERSIONS
    specific: frozenset[int] | None = None

    @classmethod
    def in_folder(cls, folder: Path) -> Self:
        path = folder / _CONFIG
        text = path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
        found = _POLICY_TEXT.search(_COMMENT.sub("", text))
        return cls._of(_parse(found[0], str(path), is_json=False)) if found else cls()

    @classmethod
    def in_config(cls, text: str) -> Self | None:
        """`text` is a model's configuration as JSON. The rest of it follows from the program, and is ignored."""
        if "version_policy" not in text and "versionPolicy" not in text:
            return None
        return cls._of(_parse(text, "the parameter config", is_json=True))

    def select(self, versions: Mapping[int, _Version]) -> dict[int, _Version]:
        if self.specific and not self.specific <= versions.keys():
            absent = min(self.specific - versions.keys())
            raise InvalidArgumentError(f"version_policy names version {absent}, and there are only {sorted(versions)}")
        return {number: versions[number] for number in sorted(self.specific or versions)[-self.latest :]}

    @classmethod
    def _of(cls, config: Any) -> Self:
        policy = config.version_policy
        if policy.HasField("all") or not config.HasField("version_policy"):
            return cls()
        if 1 <= policy.latest.num_versions <= MAX_VERSIONS:
            return cls(latest=policy.latest.num_versions)
        if 1 <= len(policy.specific.versions) <= MAX_VERSIONS:
            return cls(specific=frozenset(policy.specific.versions))
        raise InvalidArgumentError(f"version_policy must be {_KINDS}, and select from 1 to {MAX_VERSIONS} versions")


@functools.lru_cache(256)
def _parse(text: str, place: str, is_json: bool) -> Any:
    from google.protobuf import json_format, text_format  # here, since few models have a policy

    from torchless_service._wire.protocol import message_type

    config = message_type("PolicyOfModelConfig")()
    try:
        if is_json:
            return json_format.Parse(text, config, ignore_unknown_fields=True)
        return text_format.Parse(text, config)
    except (json_format.ParseError, text_format.ParseError, RecursionError) as error:
        raise InvalidArgumentError(f"the version_policy in {place} cannot be read: {str(error)[:200]}") from error
