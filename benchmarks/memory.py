"""The serving process's memory beside plain onnxruntime's, and what idle modules cost."""

import os
import re
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks import launching
from benchmarks.models import MODELS
from benchmarks.processes import first_answer, served_answer
from benchmarks.report import Table, Target
from benchmarks.servers import exported
from benchmarks.synthetic import distinct
from benchmarks.timing import THREADS, Options
from benchmarks.traffic import CLIENT

CALLS, HANDLES, IDLE_S = 5, 5, 3


def status(pid: int, field: str) -> int:
    return int(re.search(rf"{field}:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1])


def cpu_seconds(pid: int) -> float:
    user, system = Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[11:13]
    return (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")


def megabytes(folder: Path) -> dict[str, float]:
    first_answer("torchless", folder)  # fills the cache
    arguments = [f"--threads={THREADS}", f"--model-root={folder}"]
    with launching.serving(launching.torchless, folder, arguments=arguments) as (address, pid):
        for _ in range(CALLS):
            served_answer(address, folder)
        peak, before = status(pid, "VmHWM"), status(pid, "VmRSS")
        for handle in map(str, range(HANDLES)):
            CLIENT.put(f"{address}/v1/modules/{handle}", json={"path": str(folder / "model.pt2")}).raise_for_status()
            served_answer(address, folder, handle)
        added = (status(pid, "VmRSS") - before) / HANDLES
    plain = first_answer("onnxruntime", folder, CALLS)[1]
    return {"onnxruntime": plain, "torchless-serve": peak / 1024, "Another handle adds": added / 1024}


def idle(modules: int) -> dict[str, float]:
    """A server whose modules have each been called once."""
    others = distinct(modules - 1)
    arguments = [f"--threads={THREADS}", *others]
    with launching.serving(launching.torchless, exported("tiny"), arguments=arguments) as (address, pid):
        for handle in ["model", *(path.stem for path in others)]:
            CLIENT.post(f"{address}/v1/modules/{handle}/forward", json={"inputs": [[[0.5] * 16]]}).raise_for_status()
        time.sleep(1)
        before = cpu_seconds(pid)
        time.sleep(IDLE_S)
        share = (cpu_seconds(pid) - before) / IDLE_S
        return {"Percent of a CPU": share * 100, "Threads": status(pid, "Threads"), "MB": status(pid, "VmRSS") / 1024}


def run(options: Options) -> Iterator[Table | Target]:
    cases = options.cases([*MODELS, "idle"])
    rows = {name: megabytes(MODELS[name].exported()) for name in cases if name in MODELS}
    yield Table("Peak resident MB", rows)
    for name, row in rows.items():
        yield Target(f"{name}: peak MB", row["torchless-serve"], at_most=round(1.15 * row["onnxruntime"] + 60))
    if rows:
        yield Target(
            "Most MB that another handle adds", max(row["Another handle adds"] for row in rows.values()), at_most=10
        )
    if "idle" in cases:
        one, fifty = idle(1), idle(50)
        yield Table("Idle modules", {"1": one, "50": fifty})
        yield Target("Fifty idle modules: percent of a CPU", fifty["Percent of a CPU"], at_most=1)
