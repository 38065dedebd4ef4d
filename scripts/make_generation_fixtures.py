"""Gives the tiny decoders their assets, and stores what transformers renders and generates with them.

    python -m scripts.make_generation_fixtures

`tests/fixtures/generation` gets the assets of two tokenizers, each of which fits any program in
`tests/fixtures/decoders`, and `expected.json`.
"""

import json
import shutil
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers, processors, trainers
from transformers import (
    AutoTokenizer,
    LogitsProcessorList,
    MinPLogitsWarper,
    PreTrainedModel,
    PreTrainedTokenizerFast,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
)

from scripts.make_decoder_fixtures import CONTEXT, VOCABULARY, tiny_model

FOLDER = Path(__file__).parents[1] / "tests/fixtures/generation"
SPECIAL = ["<unk>", "<s>", "</s>"]
NEW_TOKENS = 24

CORPUS = """The river leaves the hills in spring, and carries the winter's snow down to the sea. What is a river? It is
water that has found the lowest road. Fishermen wait on its banks in the morning, and children throw stones into it at
noon. A user asks a question, the assistant answers, and the system watches them both. Bridges cross it in three towns,
where mills once ground wheat into flour for bread. Why does it never run dry? Rain falls on the mountains every week,
sinks through the rock, and rises again as springs. Boats bring timber, coal and apples; they take back cloth and salt.
Nobody who lives beside the water would choose another home, although the floods come every seventh year."""
QUESTIONS = [
    "What is a river?",
    "Why?",
    "Name three towns, and the bridge in each.",
    "Où est le moulin ? 🌊",
    "河はどこですか",
    "Boats bring timber. " * 14,
    "  two spaces, and\na second line ",
    "Count: 1, 2, 3",
]
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ bos_token + message.role + '\\n' + message.content + eos_token }}{% endfor %}"
    "{% if add_generation_prompt %}{{ bos_token }}assistant\n{% endif %}"
)
MESSAGES = [
    {"role": "system", "content": " Be <brief> & kind. "},
    {"role": "user", "content": "Où {{ 1 + 1 }} ?\r\n", "name": "ann"},
    {"role": "assistant", "content": "<think>hm</think>Ici 🌊", "reasoning_content": "a map"},
    {"role": "user", "content": ""},
]
TEMPLATES = {
    "blocks": "{% for m in messages %}\n  {% if m.name is defined %}\n[{{ m.name }}]\n  {% endif %}\n{{ m.content }}\n"
    "{% endfor %}\nend\n",
    "json": "{{ messages | tojson }}{{ messages[1] | tojson(indent=2, sort_keys=true) }}",
    "loop-controls": "{% for m in messages %}{% if loop.first %}{% continue %}{% endif %}{{ m.content | trim }}"
    "{% if m.role == 'assistant' %}{% break %}{% endif %}{% endfor %}",
    "namespace": "{% set ns = namespace(n=0) %}{% for m in messages[::-1] %}{% set ns.n = ns.n + 1 %}"
    "{{ m.content.split('</think>')[-1].strip() }}{% endfor %}{{ ns.n }}{{ dict(a=1) }}",
    "generation-tag": "{% for m in messages %}{% generation %}\n{{ m.content }}{% set x = 1 %}{% endgeneration %}\n"
    "{{ x }}{% endfor %}",
    "variables": "{{ bos_token }}{{ eos_token }}{{ unk_token }}{{ pad_token is defined }}{{ tools }}{{ documents }}"
    "{{ add_generation_prompt }}{{ absent }}{{ strftime_now('%Y') | length }}{{ messages[2].thinking }}",
    "macro": "{% macro turn(m) -%}\r\n<{{ m['role'] | upper }}>\r\n{%- endmacro %}\r\n{{ turn(messages | last) }}",
}
FILTERS = [
    {"temperature": 1.0},
    {"temperature": 0.5},
    {"temperature": 2.0, "top_k": 7},
    {"temperature": 0.7, "top_p": 0.6},
    {"temperature": 1.0, "top_k": 20, "top_p": 0.8},
    {"temperature": 1.0, "min_p": 0.2},
]


def byte_level() -> Tokenizer:
    """As GPT-2's."""
    tokenizer = Tokenizer(models.BPE())
    tokenizer.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    tokenizer.decoder = decoders.ByteLevel()
    alphabet = pre_tokenizers.ByteLevel.alphabet()
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY, special_tokens=SPECIAL, initial_alphabet=alphabet)
    tokenizer.train_from_iterator([CORPUS, "été 🌊🌊 河河 川"], trainer)
    return tokenizer


def sentencepiece() -> Tokenizer:
    """As Llama 2's. A token for each byte follows the special ones, and a few logits have no token."""
    trained = Tokenizer(models.BPE())
    trained.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    first = [*SPECIAL, *(f"<0x{byte:02X}>" for byte in range(256))]
    trainer = trainers.BpeTrainer(vocab_size=VOCABULARY - 4, special_tokens=first)
    trained.train_from_iterator(CORPUS.splitlines(), trainer)
    merges = [tuple(pair) for pair in json.loads(trained.to_str())["model"]["merges"]]
    tokenizer = Tokenizer(models.BPE(trained.get_vocab(), merges, unk_token="<unk>", byte_fallback=True))
    tokenizer.add_special_tokens(SPECIAL)
    tokenizer.pre_tokenizer = trained.pre_tokenizer
    tokenizer.post_processor = processors.TemplateProcessing(single="<s> $A", special_tokens=[("<s>", 1)])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", left=1)]
    tokenizer.decoder = decoders.Sequence(steps)
    return tokenizer


def save_assets(name: str, tokenizer: Tokenizer, model: PreTrainedModel) -> Any:
    """Returns the tokenizer as transformers reads it back."""
    folder = FOLDER / name
    names = dict(zip(("unk_token", "bos_token", "eos_token"), SPECIAL, strict=True))
    PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=CHAT_TEMPLATE, **names).save_pretrained(folder)
    tokenizer.save(str(folder / "tokenizer.json"), pretty=False)
    loaded = AutoTokenizer.from_pretrained(folder)
    model.config.architectures = [type(model).__name__]
    model.config.save_pretrained(folder)
    model.generation_config.save_pretrained(folder)
    return loaded


def generate(model: PreTrainedModel, tokenizer: Any, prompt: list[int], is_chat: bool, **settings: Any) -> dict:
    settings = {"max_new_tokens": NEW_TOKENS, "do_sample": False} | settings
    with torch.no_grad():
        tokens = model.generate(torch.tensor([prompt]), **settings)[0].tolist()
    new = tokens[len(prompt) :]
    before = "" if is_chat else tokenizer.decode(prompt, skip_special_tokens=True)
    text = tokenizer.decode(new if is_chat else tokens, skip_special_tokens=True)[len(before) :]
    return {"prompt_tokens": len(prompt), "tokens": new, "text": text}


def chat_prompt(tokenizer: Any, *turns: str) -> list[int]:
    messages = [{"role": ("user", "assistant")[index % 2], "content": turn} for index, turn in enumerate(turns)]
    return tokenizer.apply_chat_template(messages, add_generation_prompt=True)["input_ids"]


def generations(model: PreTrainedModel, tokenizer: Any, banned: list[int]) -> dict[str, Any]:
    """A random model's stray bytes are `banned` where transformers would drop the good characters beside them."""
    settings = {"suppress_tokens": banned or None}
    chats = [generate(model, tokenizer, chat_prompt(tokenizer, text), True, **settings) for text in QUESTIONS]
    first = chat_prompt(tokenizer, QUESTIONS[0])
    second = chat_prompt(tokenizer, QUESTIONS[0], chats[0]["text"], QUESTIONS[1])
    with torch.no_grad():
        logits = model(torch.tensor([first + chats[0]["tokens"]])).logits[0, len(first) - 1 : -1]
    logprobs = logits.log_softmax(-1)
    return {
        "banned": banned,
        "chats": chats,
        "completions": [generate(model, tokenizer, tokenizer.encode(text), False, **settings) for text in QUESTIONS],
        "second_turn": generate(model, tokenizer, second, True, **settings),
        "penalised": generate(model, tokenizer, first, True, repetition_penalty=1.8, **settings),
        "whole_context": generate(
            model, tokenizer, first, True, max_new_tokens=CONTEXT - len(first), eos_token_id=None, **settings
        ),
        "logprobs": logprobs[range(len(logprobs)), chats[0]["tokens"]].tolist(),
        "top_logprobs": logprobs.topk(3).values.tolist(),
    }


def distributions() -> dict[str, Any]:
    """For 600 logits, the tokens that each set of filters leaves, and their probabilities."""
    logits = (3 * torch.randn(1, 600, generator=torch.Generator().manual_seed(0))).round(decimals=3)
    kinds = {
        "temperature": TemperatureLogitsWarper,
        "top_k": TopKLogitsWarper,
        "top_p": TopPLogitsWarper,
        "min_p": MinPLogitsWarper,
    }
    cases = []
    for settings in FILTERS:
        warpers = LogitsProcessorList(kinds[name](value) for name, value in settings.items())
        probabilities = warpers(None, logits).softmax(-1)[0].tolist()
        kept = {token: round(probability, 4) for token, probability in enumerate(probabilities) if probability}
        cases.append({"settings": settings, "probabilities": kept})
    return {"logits": [round(logit, 3) for logit in logits[0].tolist()], "cases": cases}


def main() -> None:
    shutil.rmtree(FOLDER, ignore_errors=True)
    gpt2 = tiny_model("gpt2")
    llama = tiny_model("llama")
    tokenizer = save_assets("byte_level", byte_level(), gpt2)
    pieces = save_assets("sentencepiece", sentencepiece(), llama)
    high_bytes = pieces.convert_tokens_to_ids([f"<0x{byte:02X}>" for byte in range(128, 256)])
    rendered = {
        name: tokenizer.apply_chat_template(MESSAGES, chat_template=source, add_generation_prompt=True, tokenize=False)
        for name, source in TEMPLATES.items()
    }
    expected = {
        "questions": QUESTIONS,
        "gpt2": generations(gpt2, tokenizer, []),
        "llama": generations(llama, pieces, high_bytes),
        "messages": MESSAGES,
        "templates": {name: {"source": TEMPLATES[name], "text": text} for name, text in rendered.items()},
        "distributions": distributions(),
    }
    (FOLDER / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
