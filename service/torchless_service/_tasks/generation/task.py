"""The task `generate`: which modules have it, and what it keeps of their assets."""

from __future__ import annotations

import logging
import weakref
from typing import TYPE_CHECKING

import torchless
from torchless_service._errors import BusyError
from torchless_service._host.assets import AssetError, Assets
from torchless_service._host.logs import log
from torchless_service._models.loaded import LoadedModule
from torchless_service._tasks.config import ModelConfig
from torchless_service._tasks.generation import configuration
from torchless_service._tasks.generation.answers import Answer
from torchless_service._tasks.generation.configuration import GenerationConfig, TokenIds
from torchless_service._tasks.generation.conversation import Conversation
from torchless_service._tasks.generation.detokenizing import Detokenizer, StopStrings
from torchless_service._tasks.generation.engine import Engine
from torchless_service._tasks.generation.prompts import Prompter
from torchless_service._tasks.generation.requests import ChatRequest, CompletionRequest
from torchless_service._tasks.generation.sampling import Sampler
from torchless_service._tasks.generation.templates import ChatTemplate, TemplateError
from torchless_service._tasks.tokenizer import load_tokenizer

if TYPE_CHECKING:
    from tokenizers import Tokenizer

_COMPLETION_TOKENS = 16  # OpenAI's default; a chat's answer may fill the context


def is_language_model(loaded: LoadedModule, assets: Assets) -> bool:
    """Without a cache, a decoder has the signature of a masked language model, so only config.json can tell."""
    if "modules.json" in assets:  # sentence-transformers makes embedders of language models too
        return False
    if ModelConfig.of(assets).has_head("ForCausalLM", "LMHeadModel"):
        return True
    try:
        return "tokenizer.json" in assets and loaded.module.decoder().has_cache
    except torchless.NotFoundError:
        return False


class TextGenerator:
    """A module shares it with its clones."""

    def __init__(self, loaded: LoadedModule, assets: Assets) -> None:
        """Raises AssetError. What only limits the task becomes one of the module's warnings."""
        ids = assets.json("config.json", TokenIds)
        special = configuration.special_tokens(assets)
        tokenizer = load_tokenizer(assets)
        vocabulary = tokenizer.get_vocab()
        try:
            decoder = loaded.memory.run(loaded.module.decoder, None)
            self._vocabulary_size = loaded.memory.run(lambda: _warm_up(decoder), None)
        except BusyError:
            raise  # the load may work later, and must not succeed without the task
        except torchless.Error as error:
            raise AssetError(f"the program cannot decode: {error}") from error
        self._engines = weakref.WeakKeyDictionary({loaded: Engine(decoder, loaded.memory)})
        _require_same_vocabulary(tokenizer, self._vocabulary_size)
        self._defaults = assets.json("generation_config.json", GenerationConfig)
        self._end_tokens = _end_tokens(loaded, self._defaults, ids, vocabulary.get(special.get("eos_token", "")))
        added = tokenizer.get_added_tokens_decoder()
        self._special_ids = {token.content: number for number, token in added.items() if token.special}
        self._prompter = Prompter(
            tokenizer,
            _template(loaded, assets, _tokens_in_config(ids, tokenizer) | special),
            _context_length(decoder, ModelConfig.of(assets)),
            longest_token=max(map(len, vocabulary), default=1),
            start_token=vocabulary.get(special.get("bos_token", ""), ids.bos_token_id),
        )
        if decoder.takes_turns:
            _warn(loaded, f"conversations take turns: {decoder.takes_turns}")
        not_applied = configuration.settings_not_applied(assets)
        if not_applied:
            _warn(loaded, f"generation_config.json has settings that are not applied: {', '.join(not_applied)}")

    def engine_of(self, loaded: LoadedModule) -> Engine:
        """A clone has its own, since it may outlive the original."""
        if loaded not in self._engines:
            self._engines[loaded] = Engine(loaded.module.decoder(), loaded.memory)
        return self._engines[loaded]

    def begin(self, request: ChatRequest | CompletionRequest, answer: Answer) -> Conversation:
        """Renders and tokenises the prompt, so it belongs on a thread. Raises InvalidArgumentError."""
        prompt = self._prompter.tokens_of(request)
        sampling = self._defaults.sampling_for(request)
        for field, tokens in (("prompt", prompt), ("logit_bias", sampling.logit_bias)):
            for token in tokens:
                if not 0 <= token < self._vocabulary_size:
                    known = f"the model's tokens are 0 to {self._vocabulary_size - 1}"
                    raise torchless.InvalidArgumentError(f"{field!r} has the token {str(token)[:20]}, but {known}")
        is_chat = isinstance(request, ChatRequest)
        context_length = self._prompter.context_length
        usual = self._defaults.max_new_tokens or (context_length if is_chat else _COMPLETION_TOKENS)
        max_tokens = request.max_completion_tokens or request.max_tokens or usual
        # A special token adds no text, so a stop string that spells one would never be found.
        stop_tokens = {self._special_ids[stop] for stop in request.stop if stop in self._special_ids}
        return Conversation(
            tokens=list(prompt),
            max_length=min(len(prompt) + max_tokens, context_length),
            end_tokens=stop_tokens if request.ignore_eos else stop_tokens | self._end_tokens,
            alternatives=request.alternatives,
            sampler=Sampler(sampling, prompt, self._vocabulary_size),
            detokenizer=Detokenizer(self._prompter.tokenizer, () if is_chat else prompt),
            stop_strings=StopStrings(request.stop),
            answer=answer,
        )


def _warm_up(decoder: torchless.Decoder) -> int:
    """Takes a step, so that the first request does not wait for a session. Returns the number of logits."""
    [logits] = decoder.step([torchless.Feed(decoder.new_cache(), [0])])
    return int(logits.shape[-1])


def _require_same_vocabulary(tokenizer: Tokenizer, num_logits: int) -> None:
    """Added tokens do not count, since some tokenizers have a few that their model never learned."""
    size = tokenizer.get_vocab_size(with_added_tokens=False)
    if not num_logits / 2 <= size <= num_logits:
        raise AssetError(
            f"tokenizer.json has {size:,} tokens and the program has {num_logits:,}; is it another model's?"
        )


def _context_length(decoder: torchless.Decoder, config: ModelConfig) -> int:
    limits = [limit for limit in (decoder.context_length, config.max_tokens) if limit]
    if not limits:
        raise AssetError("neither the program nor config.json (max_position_embeddings) gives the context's length")
    return min(limits)


def _end_tokens(loaded: LoadedModule, defaults: GenerationConfig, config: TokenIds, named: int | None) -> set[int]:
    """`named` is the tokenizer's own. ExecuTorch's exporter stores them in the program too."""
    listed = config.eos_token_id if defaults.eos_token_id is None else defaults.eos_token_id
    tokens = {*listed, named} if isinstance(listed, list) else {listed, named}
    if listed is None and "get_eos_ids" in loaded.methods:
        tokens.update(value for value in loaded.run("get_eos_ids") if isinstance(value, int))
    return {token for token in tokens if token is not None}


def _tokens_in_config(config: TokenIds, tokenizer: Tokenizer) -> dict[str, str]:
    """They stand in for the defaults of transformers' tokenizer classes, which files such as GPT-2's leave out."""
    ids = {"bos_token": config.bos_token_id, "eos_token": config.eos_token_id}
    added = tokenizer.get_added_tokens_decoder()
    return {name: added[token].content for name, token in ids.items() if isinstance(token, int) and token in added}


def _template(loaded: LoadedModule, assets: Assets, special_tokens: dict[str, str]) -> ChatTemplate | str:
    """The template, or why there is none. A damaged one costs only chat."""
    try:
        source = configuration.template_source(assets)
        if source is None:
            return "it has no chat_template.jinja, and no chat_template in tokenizer_config.json"
        return ChatTemplate(source, special_tokens)
    except (AssetError, TemplateError) as error:
        _warn(loaded, f"the module cannot chat: {error}")
        return str(error)


def _warn(loaded: LoadedModule, warning: str) -> None:
    loaded.warnings.append(warning)
    log("Generation is limited", logging.WARNING, reason=warning)
