"""Shows whether tenants can share a server: 30 models that total three times its budget, one of them saturated.

A tiny model is called beside them, and one fault after another is injected. It fails on a wrong answer, a 500, an error
of the tiny model, or a peak past 1.2 times the budget.
"""

import multiprocessing
import shutil
import tempfile
import time
from collections import Counter
from collections.abc import Iterable
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

import numpy as np

from scripts.soak import traffic
from scripts.soak.faults import Disk, Faults
from scripts.soak.traffic import MODELS, WRONG, Outcome
from tests.large_programs import LAYER_MB, peak_mb, range_program, rolling_program, swelling_program
from tests.programs import FIXTURES, program
from tests.service.process import metric, ready, records

_MOST_PEAK = 1.2


class Phase(NamedTuple):
    name: str
    start: float
    end: float
    statuses: Counter[int | str]
    peak_mb: float


def soak(budget_mb: int, seconds: float) -> list[str]:
    """Returns what went wrong."""
    model_mb = -(-3 * budget_mb // (MODELS * LAYER_MB)) * LAYER_MB
    with tempfile.TemporaryDirectory() as scratch:
        folder = _write_programs(Path(scratch, "programs"), model_mb)
        disk = Disk(Path(scratch, "disk"), megabytes=2 * MODELS * model_mb + 100)
        flags = [f"--memory-budget-mb={budget_mb}", f"--model-root={FIXTURES}", "--stall-timeout=3"]
        with (
            multiprocessing.Manager() as manager,
            ProcessPoolExecutor(3, multiprocessing.get_context("spawn")) as pool,
            ready(folder, *flags, launcher=disk.launcher if disk.is_allowed else ()) as (process, client),
        ):
            print(f"\n{MODELS} models of {model_mb} MB, under a budget of {budget_mb} MB", flush=True)
            phases = [Phase("loading", 0, 0, Counter(), peak_mb(process.pid))]
            done = manager.Event()
            kinds = [traffic.tiny, traffic.saturated, traffic.others]
            tenants = [pool.submit(kind, client.base_url.port, done) for kind in kinds]
            try:
                while not metric(client, "torchless_calls_total", module="tiny"):
                    time.sleep(0.2)
                phases += _inject(Faults(process, client, disk, budget_mb, seconds))
            finally:
                done.set()
            tiny, saturated, others = (tenant.result() for tenant in tenants)
            wakes = metric(client, "torchless_wakes_total")
            internal_errors = [record for record in records(process) if record["message"] == "Internal error"]
    _print_table(phases, tiny, saturated, others)
    print(*internal_errors[:3], sep="\n", end="")
    peak = max(phase.peak_mb for phase in phases)
    errors = sum(outcome.status != 200 for outcome in tiny)
    print(f"\nThe peak was {peak:.0f} MB, {peak / budget_mb:.2f} times the budget. Programs woke {wakes:,.0f} times.")
    print(f"The tiny model had {errors} errors in {len(tiny):,} calls, and a p99 of {_p99_ms(tiny)} ms.")
    statuses = sum((phase.statuses for phase in phases), Counter(o.status for o in (*tiny, *saturated, *others)))
    failures = {
        "an answer was wrong": statuses[WRONG],
        "there was a 500": statuses[500] or internal_errors,
        "the tiny model had errors": errors,
        f"the peak was past {_MOST_PEAK} times the budget": peak > _MOST_PEAK * budget_mb,
    }
    return [failure for failure, has_happened in failures.items() if has_happened]


def _write_programs(folder: Path, model_mb: int) -> Path:
    folder.mkdir()
    for model in range(MODELS):
        rolling_program(folder / f"roll-{model}.onnx", model_mb, shift=model)
    range_program(folder / "range.onnx")
    swelling_program(folder / "swelling.onnx")
    shutil.copyfile(program("mlp-pt2"), folder / "tiny.pt2")
    shutil.copyfile(FIXTURES / "memory/wide.ptl", folder / "wide.ptl")
    return folder


def _inject(faults: Faults) -> list[Phase]:
    kinds = [faults.nothing, faults.huge_calls, faults.unread_answers, faults.endless_headers]
    kinds += [faults.clones_without_end, faults.no_descriptors]
    if faults.disk.is_allowed:
        kinds += [faults.full_disk, faults.read_only_cache]
    else:
        print("This machine allows no mount namespace, so the disk is never full or read-only.")
    kinds += [faults.new_shapes, faults.killed_compilers, faults.nothing]
    phases = []
    for kind in kinds:
        Path(f"/proc/{faults.process.pid}/clear_refs").write_text("5")  # resets the peak
        start = time.monotonic()
        statuses = Counter(kind())
        name = kind.__name__.replace("_", " ")
        phases.append(Phase(name, start, time.monotonic(), statuses, peak_mb(faults.process.pid)))
    return phases


def _print_table(phases: list[Phase], tiny: list[Outcome], saturated: list[Outcome], others: list[Outcome]) -> None:
    print(
        "\n| Fault | Its statuses | Tiny | Tiny's p99, ms | Saturated | The other 29 | Peak MB |"
        + "\n"
        + "|---" * 7
        + "|"
    )
    for phase in phases:
        during = [[o for o in tenant if phase.start <= o.at < phase.end] for tenant in (tiny, saturated, others)]
        counts = [_counted(outcome.status for outcome in outcomes) for outcomes in during]
        cells = [phase.name, _counted(phase.statuses.elements()), counts[0], _p99_ms(during[0]), *counts[1:]]
        print(f"| {' | '.join(cells)} | {phase.peak_mb:.0f} |")


def _counted(statuses: Iterable[int | str]) -> str:
    return ", ".join(f"{status}: {count}" for status, count in Counter(statuses).most_common())


def _p99_ms(outcomes: list[Outcome]) -> str:
    return f"{np.percentile([outcome.seconds for outcome in outcomes], 99) * 1e3:.1f}" if outcomes else ""
