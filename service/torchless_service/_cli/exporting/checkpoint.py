"""A model on the hub or in a folder. Only its weights and settings are used, and never code that comes with it."""

import json
import shutil
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import torch
import transformers

from torchless import NotFoundError
from torchless_service._cli.exporting.recipe import ExportError

NO_CODE = {"trust_remote_code": False}


@dataclass(frozen=True)
class Checkpoint:
    name: str
    config: dict[str, Any]
    requested_length: int | None

    @classmethod
    def open(cls, name: str, requested_length: int | None) -> Self:
        if name.startswith((".", "/")) and not Path(name).is_dir():
            raise NotFoundError(f"{name} is not a folder")
        try:
            config = _read_json(_find(name, "config.json"))
        except OSError as error:
            reason = str(error).partition("\n")[0]
            raise NotFoundError(f"{name} is not a folder, or a model that the hub will give: {reason}") from error
        if not config and Path(name).is_dir():
            raise NotFoundError(f"the folder {name} has no config.json")
        if not config:
            raise NotFoundError(f"{name} is not a folder, and the hub gives no config.json for a model of that name")
        checkpoint = cls(name, config, requested_length)
        checkpoint._refuse_code()
        return checkpoint

    def json(self, file: str) -> Any:
        """None if the model has no such file."""
        return _read_json(_find(self.name, file))

    def copy(self, file: str, folder: Path) -> None:
        """Does nothing if the model has no such file."""
        found = _find(self.name, file)
        if found:
            (folder / file).parent.mkdir(exist_ok=True)
            shutil.copyfile(found, folder / file)

    def task(self) -> str:
        architecture = (self.config.get("architectures") or ["an unnamed architecture"])[0]
        if architecture.endswith("ForSequenceClassification"):
            num_labels = len(self.config.get("id2label") or ()) or self.config.get("num_labels")
            return "rerank" if num_labels == 1 else "classify-text"
        if "ForImageClassification" in architecture or "pretrained_cfg" in self.config:
            return "classify-image"
        if self.json("modules.json"):
            return "embed"
        if architecture.endswith(("ForCausalLM", "LMHeadModel")):
            return "generate"
        is_encoder = architecture.endswith(("Model", "ForMaskedLM", "ForPreTraining"))
        if is_encoder and "vocab_size" in self.config and not self.config.get("is_encoder_decoder"):
            return "embed"
        raise ExportError(
            f"{self.name} is {architecture}, which is not an embedder, a reranker, a text or image classifier, or a "
            "causal language model. If it is one, say which with --task. Otherwise, save it with torch.export, and "
            "give it a handler with `serve --plugin`."
        )

    def model(self, auto_class: Any, unused: tuple[str, ...] = ()) -> Any:
        """In float32, whatever its weights were saved in. Those whose names begin as in `unused` may be missing."""
        model, report = auto_class.from_pretrained(self.name, dtype=torch.float32, output_loading_info=True, **NO_CODE)
        missing = sorted(key for key in report["missing_keys"] if not key.startswith(unused))
        if missing:  # transformers has filled them with random numbers
            kind = type(model).__name__
            raise ExportError(f"{self.name} is not a trained {kind}: it has no weights for {', '.join(missing[:4])}")
        return model.eval()

    def tokenizer(self) -> Any:
        return transformers.AutoTokenizer.from_pretrained(self.name, **NO_CODE)

    def max_length(self, limit: int | None, default: int | None) -> int:
        """The most tokens that the program is to take. `limit` is the most that the model can."""
        length = self.requested_length or default
        if length is None:
            raise ExportError(f"{self.name} does not say how many tokens it takes; give --max-length")
        if limit is not None and length > limit:
            raise ExportError(f"--max-length is {length}, but {self.name} has only {limit} positions")
        return length

    def _refuse_code(self) -> None:
        has_own_model = "auto_map" in self.config and self.config.get("model_type") not in transformers.CONFIG_MAPPING
        modules = self.json("modules.json") or ()
        if has_own_model or not all(module["type"].startswith("sentence_transformers.") for module in modules):
            raise ExportError(
                f"{self.name} needs Python code of its own, which torchless never runs. If you trust that code, load "
                "the model yourself and save it with torch.export."
            )


def _find(name: str, file: str) -> Path | None:
    if Path(name).is_dir():
        return Path(name, file) if Path(name, file).is_file() else None
    found = transformers.utils.cached_file(name, file, _raise_exceptions_for_missing_entries=False)
    return Path(found) if found else None


def _read_json(path: Path | None) -> Any:
    if path is None:
        return None
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ExportError(f"{path} is not valid JSON: {error}") from error
