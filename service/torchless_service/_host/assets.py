"""The files that Hugging Face and TorchServe keep beside a model."""

import json
import os
from collections.abc import Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Self, TypeVar, overload

import msgspec

_Shape = TypeVar("_Shape")

POOLING = "1_Pooling/config.json"
NAMES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "chat_template.jinja",
    "config.json",
    "generation_config.json",
    "preprocessor_config.json",
    "modules.json",
    POOLING,
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "index_to_name.json",
)

MAX_BYTES = 100 * 10**6
TOO_LARGE = f"is larger than {MAX_BYTES // 10**6} MB"


class AssetError(Exception):
    """An asset is missing or damaged, or does not fit the program. It costs a task, and never the load."""


@dataclass(frozen=True)
class Assets:
    """One program's assets, by name. Their files may be gone once the program has loaded."""

    files: Mapping[str, Path] = field(default_factory=dict)
    faults: Mapping[str, str] = field(default_factory=dict)
    """The assets that are there and cannot be used, each with the end of a sentence that says why."""

    @classmethod
    def beside(cls, program: Path) -> Self:
        """Those in the program's folder, and then in its parent if that folder is `onnx` or a version number.

        The program's path is taken as it is given, since in a Hugging Face snapshot it is a link to a bare blob.
        """
        folder = Path(os.path.abspath(program)).parent  # noqa: PTH100  (`resolve` would follow links)
        is_subfolder = folder.name.lower() == "onnx" or folder.name.isdecimal()
        folders = [folder.parent, folder] if is_subfolder else [folder]
        found = {name: place / name for place in folders for name in NAMES if os.path.lexists(place / name)}
        faults = {name: fault for name, path in found.items() if (fault := _fault_of(path))}
        return cls(found).without(faults)

    def without(self, faults: Mapping[str, str]) -> Self:
        files = {name: path for name, path in self.files.items() if name not in faults}
        return type(self)(files, {**self.faults, **faults})

    def __contains__(self, name: str) -> bool:
        return name in self.files or name in self.faults

    def __len__(self) -> int:
        return len(self.files) + len(self.faults)

    def text(self, name: str) -> str:
        """Raises AssetError if the asset is missing or damaged."""
        if name not in self.files:
            raise AssetError(f"{name} {self.faults.get(name, 'is missing')}")
        try:
            return self.files[name].read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise AssetError(f"{name} is not UTF-8 text") from error
        except OSError as error:
            raise AssetError(f"{name} cannot be read: {error.strerror}") from error

    @overload
    def json(self, name: str) -> dict[str, Any]: ...

    @overload
    def json(self, name: str, shape: type[_Shape]) -> _Shape: ...

    def json(self, name: str, shape: Any = dict[str, Any]) -> Any:
        """The asset as a msgspec type. One that is missing counts as `{}`. Raises AssetError if it is damaged."""
        try:
            # Python's parser, since transformers writes `Infinity` in some configurations.
            return msgspec.convert(json.loads(self.text(name)) if name in self else {}, shape)
        except msgspec.ValidationError as error:
            raise AssetError(f"{name} is not as expected: {error}") from error
        except (ValueError, RecursionError) as error:
            raise AssetError(f"{name} is not valid JSON: {error}") from error


def _fault_of(path: Path) -> str | None:
    if not (os.path.isfile(path) and os.access(path, os.R_OK)):  # noqa: PTH113  (pathlib raises on some failures)
        return "is not a file that can be read"
    size = path.stat().st_size
    if size > MAX_BYTES:
        return TOO_LARGE
    return None if size else "is empty"
