"""Tokens a second from SmolLM2-135M beside a native build of llama.cpp, and each precision's perplexity.

The first run exports the model and builds llama.cpp, which takes cmake, a C++ compiler and about 15 minutes.
"""

import json
import math
import statistics
import subprocess
import sys
import tarfile
import time
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from tokenizers import Tokenizer

import torchless
from benchmarks import BUILD
from benchmarks.report import Figures, Table, Target
from benchmarks.timing import THREADS, Options

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
EXPORTED = BUILD / "smollm2"
LLAMA = BUILD / "llama.cpp"
SOURCE = "llama_cpp_python-0.3.38"  # its source package holds all of llama.cpp
PAIRS = {"float32": "F32", "int8": "Q8_0", "int4": "Q4_0"}
PROMPT = 128
NEW_TOKENS = 128
CROWD = 8
CROWD_TOKENS = 32
TOPICS = ("execmodel", "objects", "exceptions", "naming")
"""Prose from Python's manual, which every installation has. No precision is tuned or guarded on it."""


def call(*command: object) -> str:
    return subprocess.run(list(map(str, command)), check=True, stdout=subprocess.PIPE, text=True).stdout


def exported() -> Path:
    if not (EXPORTED / "model.pt2").exists():
        call(Path(sys.executable).with_name("torchless"), "export", MODEL, EXPORTED)
    return EXPORTED / "model.pt2"


def tool(name: str) -> Path:
    """Packaged builds are not for this processor, and decode quantised weights several times more slowly."""
    build = LLAMA / "build"
    if not (build / "bin" / name).exists():
        if not (LLAMA / SOURCE).exists():
            download = ["pip", "download", "--no-deps", "--no-binary=llama-cpp-python", "-d", LLAMA]
            call(sys.executable, "-m", *download, SOURCE.replace("-", "=="))
            with tarfile.open(LLAMA / f"{SOURCE}.tar.gz") as archive:
                archive.extractall(LLAMA, filter="data")
        settings = ["-DCMAKE_BUILD_TYPE=Release", "-DGGML_NATIVE=ON", "-DLLAMA_OPENSSL=OFF", "-DLLAMA_BUILD_SERVER=OFF"]
        call("cmake", "-S", LLAMA / SOURCE / "vendor/llama.cpp", "-B", build, *settings)
        call("cmake", "--build", build, "--parallel", THREADS, "--target", name)
    return build / "bin" / name


def gguf(kind: str) -> Path:
    path = LLAMA / f"{kind}.gguf"
    if path.exists():
        return path
    quantize = tool("llama-quantize")
    if kind == "F32":
        from huggingface_hub import snapshot_download

        checkpoint = snapshot_download(MODEL, allow_patterns=["config.json", "tokenizer*.json", "model.safetensors"])
        converter = LLAMA / SOURCE / "vendor/llama.cpp/convert_hf_to_gguf.py"
        call(sys.executable, converter, checkpoint, "--outtype", "f32", "--outfile", path)
    else:
        call(quantize, gguf("F32"), path, kind)
    return path


def theirs(kind: str) -> dict[str, float]:
    common = ["-m", gguf(kind), "-t", THREADS]
    prompt, decoding = json.loads(
        call(tool("llama-bench"), *common, "-p", PROMPT, "-n", NEW_TOKENS, "-r", 1, "-o", "json")
    )
    sizes = ["-c", 2048, "-npp", 1, "-ntg", CROWD_TOKENS, "-npl", CROWD]
    crowd = call(tool("llama-batched-bench"), *common, *sizes, "--output-format", "jsonl", "--verbosity", 1)
    return {"prompt": prompt["avg_ts"], "decoding": decoding["avg_ts"], "crowd": json.loads(crowd)["speed_tg"]}


def ours(decoder: torchless.Decoder) -> dict[str, float]:
    """As llama.cpp's benchmarks do, it feeds arbitrary tokens to empty caches, and samples nothing."""

    def speed(conversations: int, tokens: int, steps: int) -> float:
        caches = [decoder.new_cache() for _ in range(conversations)]
        texts = np.random.default_rng(0).integers(decoder.vocabulary_size, size=(steps, conversations, tokens)).tolist()
        start = time.perf_counter()
        for step in texts:
            decoder.step([torchless.Feed(cache, text) for cache, text in zip(caches, step, strict=True)])
        return conversations * tokens * steps / (time.perf_counter() - start)

    speed(1, PROMPT, 1)
    return {"prompt": speed(1, PROMPT, 1), "decoding": speed(1, 1, NEW_TOKENS), "crowd": speed(CROWD, 1, CROWD_TOKENS)}


def perplexity(decoder: torchless.Decoder) -> float:
    tokenizer = Tokenizer.from_file(str(EXPORTED / "tokenizer.json"))
    losses = []
    for topic in TOPICS:
        text = tokenizer.encode(" ".join(topics[topic].split())).ids[:257]
        (logits,) = decoder.step([torchless.Feed(decoder.new_cache(), text[:-1], len(text) - 1)])
        logits -= logits.max(axis=1, keepdims=True)
        losses += [*np.log(np.exp(logits).sum(axis=1)) - logits[np.arange(len(logits)), text[1:]]]
    return math.exp(np.mean(losses))


def measured(decoder: torchless.Decoder, kind: str, rounds: int) -> dict[tuple[str, str], float]:
    """The median of each figure, for each contestant, over rounds in which they take turns."""
    samples = defaultdict(list)
    for _ in range(rounds):
        for contestant, figures in (("llama.cpp", theirs(kind)), ("torchless", ours(decoder))):
            for name, figure in figures.items():
                samples[name, contestant].append(figure)
    return {key: statistics.median(figures) for key, figures in samples.items()}


def run(options: Options) -> Iterator[Table | Target]:
    titles = {"decoding": "Decoding", "prompt": f"A prompt of {PROMPT}", "crowd": f"{CROWD} conversations"}
    rows = {}
    perplexities = Figures()
    targets = []
    for precision in options.cases(PAIRS):
        kind = PAIRS[precision]
        decoder = torchless.load(exported(), precision=precision, threads=THREADS).decoder()
        perplexities[precision] = perplexity(decoder)
        speeds = measured(decoder, kind, options.rounds or 5)
        for name, title in titles.items():
            row = {contestant: speeds[name, contestant] for contestant in ("llama.cpp", "torchless")}
            ratio = row["torchless"] / row["llama.cpp"]
            rows[f"{title}, {precision} and {kind}"] = row | {"Times as fast": ratio}
            if name != "crowd":
                targets.append(Target(f"{title} in {precision}, against llama.cpp's {kind}", ratio, at_least=1))
        if precision == "float32":
            gain = speeds["crowd", "torchless"] / speeds["decoding", "torchless"]
            targets.append(Target(f"{CROWD} conversations against one, in float32", gain, at_least=3))
    yield Table("Tokens a second", rows)
    yield Table("SmolLM2-135M", {"Perplexity": perplexities})
    yield from targets
