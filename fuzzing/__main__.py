"""Compares torchless with eager PyTorch on random programs, and exits with 1 if it finds a fault."""

import argparse
import random
import sys
import threading
import time
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from fuzzing.outcomes import SHARES, Outcome, Verdict, formats_for
from fuzzing.program import CALLS, HEADER, Program
from fuzzing.shrinking import shrink
from fuzzing.workers import Worker

_PROGRESS_EVERY = 100


class Tally:
    """Counts the outcomes of all workers."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._verdicts: Counter[tuple[str, Verdict]] = Counter()
        self._calls: Counter[str] = Counter()
        self._started = time.monotonic()
        self._programs = 0
        self.findings = 0

    def add(self, outcomes: dict[str, Outcome]) -> None:
        """Counts one program, by format."""
        with self._lock:
            self._programs += 1
            for format, outcome in outcomes.items():
                self._verdicts[format, outcome.verdict] += 1
                self._calls[format] += outcome.calls
                self.findings += outcome.verdict.is_finding
            if self._programs % _PROGRESS_EVERY == 0:
                print(self.summary(), flush=True)

    def compared_nothing(self) -> bool:
        return not self._calls.total()

    def summary(self) -> str:
        return f"{self._programs} programs in {time.monotonic() - self._started:.0f} s, {self.findings} findings"

    def table(self) -> str:
        rows = [["format", *(verdict.value for verdict in Verdict), "calls that agree"]]
        for format in SHARES:
            rows.append(
                [format, *(str(self._verdicts[format, verdict]) for verdict in Verdict), str(self._calls[format])]
            )
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join("  ".join(map(str.rjust, row, widths)) for row in rows)


def main() -> int:
    options = _parse_arguments()
    print(f"seeds {options.seed} to {options.seed + options.count - 1}, each with {CALLS} calls", flush=True)
    seeds = iter(range(options.seed, options.seed + options.count))
    tally = Tally()
    with ThreadPoolExecutor(options.workers) as pool:
        jobs = [pool.submit(_work, seeds, options, tally) for _ in range(options.workers)]
        try:
            for job in jobs:
                job.result()
        finally:
            list(seeds)  # after an interrupt or an error, this leaves the other workers nothing to start
    print(tally.table())
    print(tally.summary())
    return int(tally.findings > 0 or tally.compared_nothing())


def _parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m fuzzing", description=__doc__)
    parser.add_argument(
        "--seed", type=int, default=random.randrange(10**9), help="of the first program (default: random)"
    )
    parser.add_argument("--count", type=int, default=3000, help="how many programs (default: %(default)s)")
    parser.add_argument("--workers", type=int, default=2, help="how many processes (default: %(default)s)")
    parser.add_argument(
        "--formats", nargs="+", choices=SHARES, help="try every program in these (default: a seeded draw)"
    )
    parser.add_argument("--no-shrink", action="store_true", help="print findings as they were generated")
    parser.add_argument("--verbose", action="store_true", help="also say why an export failed or a file was refused")
    return parser.parse_args()


def _work(seeds: Iterator[int], options: argparse.Namespace, tally: Tally) -> None:
    with closing(Worker()) as worker:
        for seed in seeds:
            program = worker.generate(seed)
            formats = formats_for(program, options.formats)
            outcomes = {format: worker.check(program, format) for format in formats}
            for format, outcome in outcomes.items():
                if outcome.verdict.is_finding:
                    _report(worker, program, format, outcome, not options.no_shrink)
                elif options.verbose and outcome.verdict is not Verdict.AGREES:
                    print(f"seed {seed}, {format}, {outcome.verdict.value}: {outcome.detail}", flush=True)
            tally.add(outcomes)


def _report(worker: Worker, program: Program, format: str, outcome: Outcome, shrinking: bool) -> None:
    outcomes = {program: outcome}

    def shows_fault(candidate: Program) -> bool:
        outcomes[candidate] = worker.check(candidate, format)
        return outcomes[candidate].verdict is outcome.verdict

    smallest = shrink(program, shows_fault) if shrinking else program
    lines = [
        f"# FINDING {outcome.verdict.value}: {outcomes[smallest].detail}",
        f"# python -m fuzzing --seed {program.seed} --count 1 --formats {format}",
        HEADER,
        smallest.source(),
    ]
    print("\n".join(lines), end="\n\n", flush=True)


if __name__ == "__main__":
    sys.exit(main())
