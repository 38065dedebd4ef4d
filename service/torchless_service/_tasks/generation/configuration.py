"""What a language model's assets say about generating with it."""

from typing import Annotated, Any

import msgspec

from torchless_service._host.assets import Assets
from torchless_service._tasks.generation.requests import GenerationRequest
from torchless_service._tasks.generation.sampling import Sampling

_Fraction = Annotated[float, msgspec.Meta(ge=0, le=1)]
_Count = Annotated[int, msgspec.Meta(ge=1)]

# Settings that change transformers' text and have no effect here, each with the value at which they change nothing.
_NOT_APPLIED: dict[str, Any] = {
    "num_beams": 1,
    "no_repeat_ngram_size": 0,
    "min_length": 0,
    "min_new_tokens": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "guidance_scale": 1,
    "top_h": None,
    "bad_words_ids": [],
    "suppress_tokens": [],
    "begin_suppress_tokens": [],
    "sequence_bias": [],
    "stop_strings": [],
    "forced_bos_token_id": None,
    "forced_eos_token_id": None,
}


class TokenIds(msgspec.Struct):
    """Those that `config.json` names."""

    bos_token_id: int | None = None
    eos_token_id: int | list[int] | None = None


class GenerationConfig(msgspec.Struct):
    """The part of `generation_config.json` that is applied."""

    eos_token_id: int | list[int] | None = None
    max_new_tokens: _Count | None = None
    do_sample: bool | None = None
    temperature: Annotated[float, msgspec.Meta(ge=0, le=100)] | None = None
    top_k: int | None = None
    top_p: _Fraction | None = None
    min_p: _Fraction | None = None
    repetition_penalty: Annotated[float, msgspec.Meta(ge=0.01, le=100)] | None = None

    def sampling_for(self, request: GenerationRequest) -> Sampling:
        """The request outranks this file, which outranks OpenAI's defaults."""
        names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        settings = {name: getattr(self, name) for name in names if getattr(self, name) is not None}
        if self.do_sample is False:
            settings["temperature"] = 0
        settings |= request.model_dump(include=set(names), exclude_none=True)
        return Sampling(
            **settings,
            frequency_penalty=request.frequency_penalty,
            presence_penalty=request.presence_penalty,
            logit_bias={int(token): bias for token, bias in request.logit_bias.items()},
            seed=request.seed,
        )


def settings_not_applied(assets: Assets) -> list[str]:
    settings = assets.json("generation_config.json")
    return [name for name, neutral in _NOT_APPLIED.items() if settings.get(name) not in (None, neutral)]


def special_tokens(assets: Assets) -> dict[str, str]:
    """By names such as `eos_token`, which are also variables of the chat template."""
    settings = assets.json("tokenizer_config.json")
    if "added_tokens_decoder" not in settings:  # only then does transformers read the older file
        settings |= assets.json("special_tokens_map.json")
    tokens = {}
    for name, value in settings.items():
        match value:
            case str(token) | {"content": str(token)} if name.endswith("_token"):
                tokens[name] = token
    return tokens


class _NamedTemplate(msgspec.Struct):
    name: str
    template: str


class _TokenizerConfig(msgspec.Struct):
    chat_template: str | list[_NamedTemplate] | None = None


def template_source(assets: Assets) -> str | None:
    if "chat_template.jinja" in assets:
        return assets.text("chat_template.jinja")
    found = assets.json("tokenizer_config.json", _TokenizerConfig).chat_template
    if isinstance(found, list):
        return next((named.template for named in found if named.name == "default"), None)
    return found
