"""Tokens a second through the streaming route, beside the library's bare steps.

    python -m benchmarks.streaming FOLDER [--precision int8]

FOLDER is what `torchless export` wrote. The prompt is cached on both sides, so only decoding counts.
"""

import argparse
import http.client
import json
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial
from pathlib import Path

import torchless
from benchmarks.report import Table
from benchmarks.timing import THREADS, interleaved
from tests.service.process import ready

PROMPT = list(range(1000, 1032))
NEW_TOKENS = 32
GREEDY = {"temperature": 0}
SAMPLED = {"temperature": 0.8, "top_p": 0.95, "seed": 0}


def bare_steps(decoder: torchless.Decoder, caches: list[torchless.Cache]) -> None:
    tokens = PROMPT[-1:] * len(caches)
    for cache in caches:
        if not len(cache):
            decoder.step([torchless.Feed(cache, PROMPT)])
        cache.truncate(len(PROMPT) - 1)
    for _ in range(NEW_TOKENS):
        feeds = [torchless.Feed(cache, [token]) for cache, token in zip(caches, tokens, strict=True)]
        tokens = [int(logits.argmax()) for logits in decoder.step(feeds)]


def stream(port: int, handle: str, settings: dict[str, float]) -> None:
    """The client shares the server's cores, so it parses only the last events."""
    body = {"model": handle, "prompt": PROMPT, "max_tokens": NEW_TOKENS, "ignore_eos": True, "stream": True, **settings}
    with closing(http.client.HTTPConnection("127.0.0.1", port)) as connection:
        connection.request("POST", "/v1/completions", json.dumps(body | {"stream_options": {"include_usage": True}}))
        *_, usage, _done = connection.getresponse().read().strip().split(b"\n\n")
    assert json.loads(usage.removeprefix(b"data: "))["usage"]["completion_tokens"] == NEW_TOKENS


def streams(port: int, handle: str, settings: dict[str, float], count: int) -> None:
    with ThreadPoolExecutor(count) as threads:
        for answer in [threads.submit(stream, port, handle, settings) for _ in range(count)]:
            answer.result()


def over_http(program: Path, precision: str = "float32", rounds: int = 3) -> Table:
    decoder = torchless.load(program, threads=THREADS, precision=precision).decoder()
    rows = {}
    with ready(program, "--threads", THREADS, "--precision", precision) as (_, client):
        port = client.base_url.port
        for count in (1, 8):
            contestants = {
                "Bare steps": partial(bare_steps, decoder, [decoder.new_cache() for _ in range(count)]),
                "HTTP, greedy": partial(streams, port, program.stem, GREEDY, count),
                "HTTP, top_p": partial(streams, port, program.stem, SAMPLED, count),
            }
            seconds = interleaved(contestants, rounds, calls=1)
            speeds = {name: count * NEW_TOKENS / taken for name, taken in seconds.items()}
            rows[str(count)] = speeds | {"Greedy over bare": speeds["HTTP, greedy"] / speeds["Bare steps"]}
    return Table(f"Tokens a second in {precision}, by conversations", rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--precision", default="float32")
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    print(over_http(arguments.folder / "model.pt2", arguments.precision, arguments.rounds), end="")


if __name__ == "__main__":
    main()
