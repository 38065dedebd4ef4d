"""Generates text over HTTP from the program that `export_llm.py` writes, taking the likeliest token each time.

    torchless serve smollm2.pte
    python examples/generate.py smollm2 "What is gravity?"

It needs `numpy` and `tokenizers`.
"""

import argparse
import io
import json
from collections.abc import Generator
from contextlib import closing
from typing import Any
from urllib.request import Request, urlopen

import numpy as np
from tokenizers import Tokenizer
from tokenizers.decoders import DecodeStream

CHAT = "<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"


def post(url: str, *inputs: Any, accept: str = "application/json") -> bytes:
    with urlopen(Request(url, json.dumps({"inputs": inputs}).encode(), {"Accept": accept})) as response:
        return bytes(response.read())


def constants(module: str, method: str) -> list[int]:
    """The exporter stores its settings as methods that take nothing."""
    return [output["value"] for output in json.loads(post(f"{module}/methods/{method}/execute"))["outputs"]]


def generate(modules: str, handle: str, prompt: list[int], limit: int) -> Generator[int, None, None]:
    # A clone shares the weights and has a KV cache of its own, so conversations do not disturb each other.
    module = f"{modules}/{json.loads(post(f'{modules}/{handle}/clone'))['handle']}"
    try:
        stops = constants(module, "get_eos_ids")
        chunk = constants(module, "get_max_seq_len")[0] - 1
        end = min(len(prompt) + limit, *constants(module, "get_max_context_len"))
        tokens, cached = list(prompt), 0
        while len(tokens) < end:
            while fresh := tokens[cached : cached + chunk]:  # the prompt in chunks, then one token at a time
                logits = post(f"{module}/forward", [fresh], [cached], accept="application/x-npy")
                cached += len(fresh)
            tokens.append(int(np.load(io.BytesIO(logits)).argmax()))
            if tokens[-1] in stops:
                return
            yield tokens[-1]
    finally:
        urlopen(Request(module, method="DELETE")).close()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("handle")
    parser.add_argument("question")
    parser.add_argument("--url", default="http://127.0.0.1:8000")
    parser.add_argument("--tokenizer", default="tokenizer.json")
    parser.add_argument("--max-tokens", type=int, default=100)
    arguments = parser.parse_args()
    tokenizer, text = Tokenizer.from_file(arguments.tokenizer), DecodeStream()
    prompt = tokenizer.encode(CHAT.format(arguments.question)).ids
    with closing(generate(f"{arguments.url}/v1/modules", arguments.handle, prompt, arguments.max_tokens)) as tokens:
        for token in tokens:
            print(text.step(tokenizer, token) or "", end="", flush=True)
    print()


if __name__ == "__main__":
    main()
