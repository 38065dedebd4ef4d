"""torchless beside Triton, MLServer and the raw ASGI floor, under wrk on loopback."""

import statistics
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import numpy as np

from benchmarks import BUILD, launching
from benchmarks.report import Figures, Table, Target
from benchmarks.timing import Options
from benchmarks.traffic import Request, ServerError, Turn, encoded

Entry = tuple[str, str]  # a case and a contestant


@dataclass(frozen=True)
class Case:
    model: str
    connections: int = 1
    rows: int = 1
    binary: bool = False
    batched: bool = False


CASES = {
    "tiny-1": Case("tiny"),
    "tiny-16": Case("tiny", connections=16),
    "mlp-plain": Case("mlp", connections=32),
    "mlp-batched": Case("mlp", connections=32, batched=True),
    "image-json": Case("image"),
    "image-binary": Case("image", binary=True),
    "large-json": Case("image", rows=10),
    "large-binary": Case("image", rows=10, binary=True),
}
CONTESTANTS = {
    "torchless": launching.torchless,
    "torchless-v2": launching.torchless,
    "Triton": launching.triton,
    "MLServer": launching.mlserver,
    "floor": launching.floor,
}


def exported(model: str) -> Path:
    folder = BUILD / "served" / model
    if not (folder / "answers.npz").exists():
        from benchmarks.synthetic import export_served  # here, so that a short run need not wait for torch

        export_served(model, folder)
    return folder


def entries(options: Options) -> Iterator[Entry]:
    """MLServer has no binary tensors, and the floor no batching."""
    for name in options.cases(CASES):
        unable = ["MLServer"] * CASES[name].binary + ["floor"] * CASES[name].batched
        yield from ((name, contestant) for contestant in options.contestants(CONTESTANTS) if contestant not in unable)


def measure(options: Options, stack: ExitStack) -> tuple[dict[Entry, list[Turn]], dict[Entry, ServerError]]:
    """Every round gives each entry a turn, so that ratios between cases are interleaved too."""
    bodies = Path(stack.enter_context(tempfile.TemporaryDirectory()))
    started = cache(lambda *arguments: stack.enter_context(launching.serving(*arguments)))

    @cache
    def checked_request(name: str, contestant: str) -> Request:
        case, native, body = CASES[name], contestant == "torchless", bodies / f"{name}-{contestant}"
        address, _ = started(CONTESTANTS[contestant], exported(case.model), case.batched)
        answers = np.load(exported(case.model) / "answers.npz")
        headers, content = encoded(answers["inputs"][: case.rows], native, case.binary)
        body.write_bytes(content)
        route = "/v1/modules/model/forward" if native else "/v2/models/model/infer"
        request = Request(address + route, headers, body, answers["outputs"][: case.rows])
        request.check()
        return request

    turns, failures = {entry: [] for entry in entries(options)}, {}
    for _ in range(options.rounds or 7):
        for entry in list(turns):
            case = CASES[entry[0]]
            try:
                turns[entry].append(checked_request(*entry).repeat(case.connections, probed=case.rows > 1))
            except ServerError as error:
                del turns[entry]
                failures[entry] = error
    return turns, failures


def targets(rate: Figures, ms: Figures, probe: Figures, us: str) -> Iterator[Target]:
    for case, bound in (("tiny-1", 1.5), ("tiny-16", 1)):
        yield Target(f"{case}: {us} against Triton", rate[case, us] / rate[case, "Triton"], at_least=bound)
    for case, bound in (("image-json", 3), ("image-binary", 1.5)):
        yield Target(f"{case}: {us} against Triton", ms[case, "Triton"] / ms[case, us], at_least=bound)
    yield Target(f"mlp: {us} batched against plain", rate["mlp-batched", us] / rate["mlp-plain", us], at_least=3)
    for form in ("json", "binary"):
        growth = ms[f"large-{form}", us] / ms[f"image-{form}", us]
        yield Target(f"large-{form}: {us}'s time over one image's", growth, at_most=15)
        yield Target(f"large-{form}: {us}'s slowest probe, ms", probe[f"large-{form}", us], at_most=100)


def run(options: Options) -> Iterator[Table | Target]:
    with ExitStack() as stack:
        turns, failures = measure(options, stack)
    rate, ms, probe = (
        Figures({entry: statistics.median(getattr(turn, field) for turn in taken) for entry, taken in turns.items()})
        for field in ("per_second", "median_ms", "slowest_probe_ms")
    )
    for title, figures, prefixes in (
        ("Requests a second", rate, ("tiny", "mlp")),
        ("Median ms", ms, ("image", "large")),
        ("Slowest probe meanwhile, ms", probe, "large"),
    ):
        cases = [case for case in CASES if case.startswith(prefixes)]
        yield Table(title, {case: {name: figures[case, name] for name in CONTESTANTS} for case in cases})
    yield from targets(rate, ms, probe, "torchless")
    yield from targets(rate, ms, probe, "torchless-v2")
    if failures:
        raise ServerError("".join(f"\n{case}, {name}: {error}" for (case, name), error in failures.items()))
