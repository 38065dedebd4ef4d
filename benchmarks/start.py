"""From the start of a process to its first answer, and how a load's time grows with the graph."""

import compileall
import os
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from unittest.mock import patch

import torchless
from benchmarks import ROOT, launching
from benchmarks.models import MODELS
from benchmarks.processes import first_answer, served_answer
from benchmarks.report import Figures, Table, Target
from benchmarks.synthetic import encoder
from benchmarks.timing import THREADS, Options

LAYERS = (12, 120)


def server_seconds(folder: Path) -> float:
    start = time.monotonic()
    with launching.serving(launching.torchless, folder, arguments=[f"--threads={THREADS}"]) as (address, _):
        return served_answer(address, folder) - start


def cold(measure: Callable[..., float], *arguments: object) -> float:
    with tempfile.TemporaryDirectory() as cache, patch.dict(os.environ, TORCHLESS_CACHE_DIR=cache):
        return measure(*arguments)


CONTESTANTS = {
    "torch.export.load": lambda folder: first_answer("torch", folder)[0],
    "onnxruntime": lambda folder: first_answer("onnxruntime", folder)[0],
    "torchless": lambda folder: first_answer("torchless", folder)[0],
    "torchless-serve": server_seconds,
}


def medians(measures: Mapping[str, Callable[[], float]], rounds: int) -> Figures:
    turns = [{name: measure() for name, measure in measures.items()} for _ in range(rounds)]
    return Figures({name: statistics.median(turn[name] for turn in turns) for name in measures})


def start_seconds(folder: Path, options: Options) -> Figures:
    names = options.contestants([*CONTESTANTS, "torchless-serve-cold"])
    first_answer("torchless", folder)  # fills the cache
    seconds = medians(
        {name: partial(CONTESTANTS[name], folder) for name in CONTESTANTS if name in names}, options.rounds or 3
    )
    if "torchless-serve-cold" in names:
        seconds["torchless-serve-cold"] = cold(server_seconds, folder)
    return seconds


def load_seconds(program: Path) -> float:
    start = time.perf_counter()
    with torchless.load(program, threads=THREADS):
        return time.perf_counter() - start


def growth(options: Options) -> Iterator[Table | Target]:
    programs = {f"{layers} layers": encoder(layers) for layers in LAYERS}
    cold(load_seconds, encoder(LAYERS[0]))  # imports the compiler
    for program in programs.values():
        load_seconds(program)
    rows = {
        state: medians({name: partial(load, program) for name, program in programs.items()}, options.rounds or 2)
        for state, load in (("empty cache", partial(cold, load_seconds)), ("warm cache", load_seconds))
    }
    yield Table("Seconds to load", rows)
    for state, seconds in rows.items():
        few, many = seconds.values()
        yield Target(f"Load time at ten times the layers, {state}", many / few, at_most=15)


def run(options: Options) -> Iterator[Table | Target]:
    for package in ("runtime", "service"):  # as an installed package is, and torch is
        compileall.compile_dir(ROOT / package, quiet=1)
    cases = options.cases([*MODELS, "layers"])
    rows = {name: start_seconds(MODELS[name].exported(), options) for name in cases if name in MODELS}
    yield Table("Seconds to the first answer", rows)
    for name, seconds in rows.items():
        for us in ("torchless", "torchless-serve"):
            yield Target(
                f"{name}: start of {us} against torch.export.load",
                seconds["torch.export.load"] / seconds[us],
                at_least=3,
            )
    if "layers" in cases:
        yield from growth(options)
