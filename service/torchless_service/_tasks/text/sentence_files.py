"""What sentence-transformers' files ask for. Whatever is not implemented here costs the task."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Self

import msgspec
import numpy as np

from torchless_service._host.assets import POOLING, AssetError, Assets
from torchless_service._tasks.config import Size
from torchless_service._tasks.signature import Array

# Each takes the states of one text's tokens, and the position of the first. Several modes are joined in this order.
_MODES: dict[str, Callable[[Array, int], Array]] = {
    "cls": lambda states, _: states[0],
    "max": lambda states, _: states.max(axis=0),
    "mean": lambda states, _: states.sum(axis=0) / len(states),
    "mean_sqrt_len_tokens": lambda states, _: states.sum(axis=0) / len(states) ** 0.5,
    "weightedmean": lambda states, start: np.average(states, axis=0, weights=start + 1 + np.arange(len(states))),
    "lasttoken": lambda states, _: states[-1],
}
_OLD_MODE_KEYS = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}
_TOKENIZER_KEYS = ("tokenizer_args", "processor_kwargs", "processing_kwargs", "query_expansion")


class _Module(msgspec.Struct):
    type: str
    path: str = ""


class _TransformerFile(msgspec.Struct):
    max_seq_length: Size | None = None
    do_lower_case: bool = False
    modality_config: dict[str, Any] = {}


class _ModelFile(msgspec.Struct):
    prompts: dict[str, str | None] = {}
    default_prompt_name: str | None = None
    truncate_dim: Size | None = None


class _PoolingFile(msgspec.Struct):
    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True
    embedding_dimension: Size | None = None
    word_embedding_dimension: Size | None = None


@dataclass(frozen=True)
class Pooling:
    modes: tuple[str, ...] = ("mean",)
    includes_prompt: bool = True
    width: int | None = None

    @classmethod
    def of(cls, assets: Assets) -> Self:
        given = assets.json(POOLING)
        file = assets.json(POOLING, _PoolingFile)
        unknown = given.keys() - {*_PoolingFile.__struct_fields__, *_OLD_MODE_KEYS}
        named = [file.pooling_mode] if isinstance(file.pooling_mode, str) else file.pooling_mode
        modes = named or [mode for key, mode in _OLD_MODE_KEYS.items() if given.get(key)] or ["mean"]
        unimplemented = [*(key for key in sorted(unknown) if given[key]), *(set(modes) - _MODES.keys())]
        if unimplemented:
            raise AssetError(f"{POOLING} asks for {unimplemented[0][:80]!r}, which is not implemented")
        return cls(tuple(modes), file.include_prompt, file.embedding_dimension or file.word_embedding_dimension)

    def apply(self, states: Array, start: int) -> Array:
        """One vector from the states of a text's tokens, of which the first `start` are left out."""
        start = min(start, len(states) - 1)
        return np.concatenate([_MODES[mode](states[start:], start) for mode in self.modes], dtype=np.float32)


@dataclass(frozen=True)
class SentenceFiles:
    modules: list[str]
    """The classes after the transformer, such as `Pooling` and `Normalize`."""
    max_tokens: int | None
    lowercase: bool
    prompt: str
    """It goes before each text."""
    max_width: int | None
    """Each vector is cut to this many numbers, after any normalising."""

    @classmethod
    def of(cls, assets: Assets) -> Self:
        transformer = assets.json("sentence_bert_config.json", _TransformerFile)
        given = assets.json("sentence_bert_config.json")
        asked = [key for key in _TOKENIZER_KEYS if given.get(key)]
        if "message" in transformer.modality_config:
            asked.append("a chat template")
        if asked:
            raise AssetError(f"sentence_bert_config.json asks for {asked[0]}, which is not implemented")
        model = assets.json("config_sentence_transformers.json", _ModelFile)
        modules = _modules(assets)
        return cls(modules, transformer.max_seq_length, transformer.do_lower_case, _prompt(model), model.truncate_dim)

    def pooling(self, assets: Assets) -> Pooling:
        """For a program that gives hidden states, and so leaves all the modules to the server."""
        if "modules.json" in assets:
            if self.modules not in (["Pooling"], ["Pooling", "Normalize"]):
                found = ", ".join(self.modules)[:200] or "no pooling"
                advice = "export the whole model, as `torchless export` does"
                raise AssetError(f"modules.json has {found}; only Pooling and Normalize are implemented, so {advice}")
            if POOLING not in assets:
                raise AssetError(f"modules.json has a Pooling, but {POOLING} is missing")
        return Pooling.of(assets)


def _modules(assets: Assets) -> list[str]:
    if "modules.json" not in assets:
        return []
    classes = [
        module.type.rpartition(".")[2] if module.type.startswith("sentence_transformers.") else module.type
        for module in assets.json("modules.json", list[_Module])
    ]
    if classes[:1] != ["Transformer"]:
        found = "".join(classes[:1])[:80] or "nothing"
        raise AssetError(f"modules.json begins with {found}, and only a Transformer's inputs are implemented")
    return classes[1:]


def _prompt(file: _ModelFile) -> str:
    if file.default_prompt_name is None:
        return ""
    if file.default_prompt_name not in file.prompts:
        raise AssetError("config_sentence_transformers.json has no prompt of its default_prompt_name")
    return file.prompts[file.default_prompt_name] or ""
