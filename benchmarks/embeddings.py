"""MiniLM on texts of mixed lengths over HTTP, beside infinity-emb and sentence-transformers behind FastAPI."""

import asyncio
import base64
import functools
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import ExitStack
from pathlib import Path
from typing import NamedTuple

import numpy as np
import orjson
from huggingface_hub import hf_hub_download

from benchmarks import BUILD, PRODUCT, ROOT, launching
from benchmarks.launching import HOST, PEERS, Setup
from benchmarks.report import Table, Target
from benchmarks.timing import Options
from benchmarks.traffic import ServerError

MODEL = "sentence-transformers/all-MiniLM-L6-v2"
ONNX_MODEL = "Xenova/all-MiniLM-L6-v2"
NUM_TEXTS = 512
SPEEDUPS = {"torchless": 1.3, "torchless int8": 2.5}


class Load(NamedTuple):
    callers: int
    texts_a_request: int


LOADS = {"single texts, 32 callers": Load(32, 1), "64 texts, 1 caller": Load(1, 64), "64 texts, 4 callers": Load(4, 64)}


def torchless(precision: str, setup: Setup) -> list[object]:
    flags = [f"--host={HOST}", f"--port={setup.port}", f"--precision={precision}"]
    return [PRODUCT / "torchless", "serve", setup.model / "model.pt2", *flags]


def onnx_folder() -> Path:
    """The float32 graph with its assets beside it, since with optimum 2 infinity-emb finds one only in `.`."""
    folder = BUILD / "embeddings/onnx"
    folder.mkdir(exist_ok=True)
    for name in ("onnx/model.onnx", "config.json", "tokenizer.json", "tokenizer_config.json"):
        if not (folder / Path(name).name).exists():
            shutil.copy(hf_hub_download(ONNX_MODEL, name), folder)
    return folder


def infinity(engine: str, setup: Setup) -> list[object]:
    packages = ("torch==2.13.0", "infinity-emb[torch,server,optimum,logging]==0.0.78")
    model = "." if engine == "optimum" else MODEL
    return [
        *("env", f"--chdir={onnx_folder()}"),
        *("DO_NOT_TRACK=1", "INFINITY_ANONYMOUS_USAGE_STATS=0", "HF_HUB_DISABLE_TELEMETRY=1"),
        *(launching.environment("infinity", *packages) / "bin/infinity_emb", "v2", f"--engine={engine}"),
        *(f"--model-id={model}", "--served-model-name=model", "--dtype=float32", "--onnx-do-not-prefer-quantized"),
        *("--device=cpu", "--pooling-method=mean", "--no-model-warmup", "--no-bettertransformer", "--log-level=error"),
        *(f"--host={HOST}", f"--port={setup.port}", "--url-prefix=/v1"),
    ]


def sentence_transformers(setup: Setup) -> list[object]:
    return [sys.executable, PEERS / "sentence_transformers_app.py", HOST, setup.port, MODEL]


SERVERS = {
    "torchless": functools.partial(torchless, "float32"),
    "torchless int8": functools.partial(torchless, "int8"),
    "infinity, torch": functools.partial(infinity, "torch"),
    "infinity, ONNX": functools.partial(infinity, "optimum"),
    "sentence-transformers": sentence_transformers,
}


def mixed_texts() -> list[str]:
    """Passages of the licence, from 2 words to 160. They have about 25 tokens on average."""
    words = re.findall(r"\w+[,.]?", (ROOT / "LICENSE").read_text())
    random = np.random.default_rng(0)
    lengths = random.lognormal(2.6, 0.8, NUM_TEXTS).clip(2, 160).astype(int)
    starts = random.integers(len(words) - 160, size=NUM_TEXTS)
    return [" ".join(words[start : start + length]) for start, length in zip(starts, lengths, strict=True)]


def prepared() -> tuple[Path, np.ndarray]:
    """The exported model's folder, and sentence-transformers' vectors of the texts."""
    folder = BUILD / "embeddings/minilm"
    vectors = folder.with_name("vectors.npy")
    if not folder.exists():
        subprocess.run([Path(sys.executable).with_name("torchless"), "export", MODEL, folder], check=True)
    if not vectors.exists():
        from sentence_transformers import SentenceTransformer

        np.save(vectors, SentenceTransformer(MODEL, device="cpu").encode(mixed_texts()))
    return folder, np.load(vectors)


async def post_all(port: int, bodies: list[bytes], callers: int) -> list[bytes]:
    """The answers. It speaks HTTP by hand, since a client library would take much of the CPU that is being measured."""
    answers = [b""] * len(bodies)
    unsent = iter(enumerate(bodies))
    head = f"POST /v1/embeddings HTTP/1.1\r\nHost: {HOST}\r\nContent-Type: application/json\r\n".encode()

    async def call() -> None:
        reader, writer = await asyncio.open_connection(HOST, port)
        for index, body in unsent:
            writer.write(b"%bContent-Length: %d\r\n\r\n%b" % (head, len(body), body))
            headers = await reader.readuntil(b"\r\n\r\n")
            answers[index] = await reader.readexactly(int(re.search(rb"(?i)content-length: (\d+)", headers)[1]))
            if not headers.startswith(b"HTTP/1.1 200"):
                raise ServerError(answers[index][:200])
        writer.close()

    await asyncio.gather(*(call() for _ in range(callers)))
    return answers


def turn(address: str, load: Load, texts: list[str]) -> tuple[float, np.ndarray]:
    """Texts a second, and their vectors. They come as base64, which OpenAI's client asks for."""
    size = load.texts_a_request
    requests = [{"model": "model", "input": texts[start : start + size]} for start in range(0, len(texts), size)]
    bodies = [orjson.dumps(request | {"encoding_format": "base64"}) for request in requests]
    start = time.perf_counter()
    answers = asyncio.run(post_all(int(address.rpartition(":")[2]), bodies, load.callers))
    seconds = time.perf_counter() - start
    items = [item for answer in answers for item in orjson.loads(answer)["data"]]
    return len(texts) / seconds, np.array([np.frombuffer(base64.b64decode(item["embedding"]), "<f4") for item in items])


def check(name: str, found: np.ndarray, wanted: np.ndarray) -> float:
    """The least cosine similarity to sentence-transformers."""
    similarity = float((found * wanted).sum(axis=1).min())
    if similarity < 0.97 or (name == "torchless" and np.abs(found - wanted).max() > 1e-4):
        raise ServerError(f"{name} gives other vectors than sentence-transformers")
    return similarity


def run(options: Options) -> Iterator[Table | Target]:
    folder, wanted = prepared()
    texts = mixed_texts()
    turns = defaultdict(lambda: defaultdict(list))
    similarities = {}
    with ExitStack() as stack:
        addresses = {}
        for name in options.contestants(SERVERS):
            probe = "/health" if name.startswith("infinity") else "/v2/health/ready"
            addresses[name], _ = stack.enter_context(launching.serving(SERVERS[name], folder, probe=probe))
            turn(addresses[name], Load(2, 32), texts[:64])
        for _ in range(options.rounds or 3):
            for load in options.cases(LOADS):
                for name, address in addresses.items():
                    time.sleep(0.2)  # the previous server's threads spin for a while before they sleep
                    per_second, found = turn(address, LOADS[load], texts)
                    turns[load][name].append(per_second)
                    similarities[name] = min(check(name, found, wanted), similarities.get(name, 1))

    rows = {load: {name: statistics.median(taken) for name, taken in row.items()} for load, row in turns.items()}
    least = {name: f"{similarity:.4f}" for name, similarity in similarities.items()}
    yield Table("MiniLM, texts a second", rows | {"least cosine similarity": least})
    for load, row in rows.items():
        fastest_peer = max((speed for name, speed in row.items() if name not in SPEEDUPS), default=np.nan)
        for name in sorted(SPEEDUPS.keys() & row.keys()):
            yield Target(f"{load}: {name} over the fastest peer", row[name] / fastest_peer, at_least=SPEEDUPS[name])
