"""`torchless bench` times a method at each provider, precision and thread count, and names the best."""

import itertools
import shlex
import statistics
import time
from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from pathlib import Path
from typing import Any

import click

import torchless
from torchless_service._cli.inputs import TAKES_NEGATIVE_NUMBERS, advising_on_inputs, read_request
from torchless_service._cli.options import (
    PRECISIONS,
    THREADS,
    load,
    min_similarity_option,
    plugins_option,
    program_options,
    provider_options_option,
    providers_of,
    source_of,
)
from torchless_service._cli.text import echo, notes_on, print_json, print_table, with_progress, working

_USUAL_PRECISIONS = ("float32", "int8", "bf16")
_MIN_CALLS = 5
_NOISE = 1.03  # a setting must be this much faster than a plainer one to be worth having


@dataclass(frozen=True)
class _Setting:
    precision: str
    provider: str
    threads: int

    def __str__(self) -> str:
        return shlex.join(["--provider", self.provider, "--precision", self.precision, "--threads", str(self.threads)])


@click.command(context_settings=TAKES_NEGATIVE_NUMBERS)
@program_options
@click.argument("inputs", nargs=-1)
@click.option("--method", default="forward", show_default=True, help="The method to time.")
@click.option("--provider", "providers", multiple=True, help="Repeatable; by default, each that is installed.")
@provider_options_option
@click.option(
    "--precision",
    "precisions",
    multiple=True,
    type=click.Choice(PRECISIONS),
    help="Repeatable; by default, all but int4.",
)
@min_similarity_option
@plugins_option
@click.option("--threads", multiple=True, type=THREADS, help="Repeatable; by default 1, 2, 4... up to all CPUs.")
@click.option("--seconds", default=1.5, show_default=True, type=click.FloatRange(0, 3600), help="For each setting.")
def bench(
    program: Path,
    inputs: Sequence[str],
    data: Sequence[Path],
    model_name: str | None,
    as_json: bool,
    method: str,
    providers: Sequence[str],
    provider_options: Sequence[str],
    precisions: Sequence[str],
    min_similarity: float | None,
    threads: Sequence[int],
    seconds: float,
    plugins: Sequence[str],
) -> None:
    """Find the fastest provider, precision and thread count.

    INPUTS are as for `run`. With none, the program's bundled inputs are used, or else tensors of ones.
    """
    source = source_of(program, data, model_name)
    providers_of("", provider_options)  # refuses a malformed provider option before the work starts
    thread_counts = sorted(set(threads) or _default_thread_counts())
    # By default the plainest settings come first, such as the CPU and few threads, since `_best` prefers earlier ones.
    providers = providers or sorted(torchless.available_providers(), key=lambda name: name != "cpu")
    combinations = itertools.product(precisions or _USUAL_PRECISIONS, providers, thread_counts)
    settings = [_Setting(*combination) for combination in combinations]
    with torchless.Compiler() as compiler:
        load_options: dict[str, Any] = {
            "methods": [method],
            "compiler": compiler,
            "min_similarity": min_similarity,
            "plugins": plugins,
        }
        with working(f"Loading {program.name}"), load(source, **load_options) as module, advising_on_inputs():
            values = _inputs(module, method, inputs)
            module.run(method, *values)
        results: dict[_Setting, dict[str, Any]] = {}
        for setting in with_progress(settings, str):
            with_fewest_threads = replace(setting, threads=thread_counts[0])
            if "error" in results.get(with_fewest_threads, {}):
                continue  # more threads would not mend it
            options = () if setting.provider == "cpu" else provider_options
            try:
                with load(source, provider_options=options, **load_options, **asdict(setting)) as module:
                    results[setting] = _time(module, method, values, setting, seconds)
            except torchless.Error as error:
                results[setting] = {"error": str(error)}
    provider_flags = [f"--provider-option={shlex.quote(option)}" for option in provider_options]
    _report(results, provider_flags, min_similarity, as_json)


def _default_thread_counts() -> set[int]:
    cpus = torchless.available_cpus()
    return {2**power for power in range(cpus.bit_length())} | {cpus}


def _inputs(module: torchless.Module, method: str, arguments: Sequence[str]) -> Sequence[torchless.Value]:
    if arguments:
        return read_request(arguments, module.method_meta(method)).inputs
    bundles = module.bundled_inputs().get(method)
    return bundles[0].inputs if bundles else module.example_inputs(method)


def _time(
    module: torchless.Module, method: str, inputs: Sequence[torchless.Value], setting: _Setting, seconds: float
) -> dict[str, Any]:
    meta = module.method_meta(method)
    report = meta.get("precision") or {}
    precision_is_unused = report.get("num_layers") == 0
    if precision_is_unused or (setting.provider != "cpu" and meta["providers"] == ["CPUExecutionProvider"]):
        return {"error": "; ".join(notes_on(meta)) or "the provider runs none of it"}
    module.run(method, *inputs)  # the first call at a shape allocates, and may compile
    times: list[float] = []
    end = time.perf_counter() + seconds
    while len(times) < _MIN_CALLS or time.perf_counter() < end:
        start = time.perf_counter()
        module.run(method, *inputs)
        times.append((time.perf_counter() - start) * 1e3)
    p90 = statistics.quantiles(times, n=10, method="inclusive")[-1]
    return {"median_ms": statistics.median(times), "p90_ms": p90, "calls": len(times), "deviation": report or None}


def _best(times: dict[_Setting, float]) -> _Setting | None:
    """The first setting that is within noise of the fastest. The settings are ordered from the plainest."""
    return next((setting for setting, median in times.items() if median <= min(times.values()) * _NOISE), None)


def _report(
    results: dict[_Setting, dict[str, Any]], provider_flags: Sequence[str], min_similarity: float | None, as_json: bool
) -> None:
    """Prints the results and the flags that select the best. Exits with status 1 if no setting could be timed."""

    def flags(setting: _Setting) -> str:
        words = [str(setting)]
        if setting.provider != "cpu":
            words += provider_flags
        if setting.precision != "float32" and min_similarity is not None:
            words.append(f"--min-similarity {min_similarity}")
        return " ".join(words)

    times = {setting: result["median_ms"] for setting, result in results.items() if "error" not in result}
    best = _best(times)
    best_float32 = _best({setting: median for setting, median in times.items() if setting.precision == "float32"})
    rows = {setting: asdict(setting) | result | {"flags": flags(setting)} for setting, result in results.items()}
    if as_json:
        print_json(
            {
                "results": [*rows.values()],
                "best": best and rows[best],
                "best_float32": best_float32 and rows[best_float32],
            }
        )
    else:
        numeric = ("threads", "median ms", "90% ms", "similarity")
        timed = (_row(rows[setting], setting == best) for setting in sorted(times, key=times.__getitem__))
        print_table(("", "provider", "precision", *numeric), timed, numeric)
        echo()
        for row in rows.values():
            if "error" in row:
                echo(f"Skipped {row['precision']} on {row['provider']}: {row['error']}", dim=True)
        if best:
            echo(f"Best: {flags(best)}", bold=True)
        if best_float32 and best_float32 != best:
            echo(f"Best in float32: {flags(best_float32)}", bold=True)
    if best is None:
        raise SystemExit(1)


def _row(row: dict[str, Any], is_best: bool) -> tuple[object, ...]:
    similarity = (row["deviation"] or {}).get("cosine_similarity")
    return (
        "best" if is_best else "",
        row["provider"],
        row["precision"],
        row["threads"],
        f"{row['median_ms']:.3f}",
        f"{row['p90_ms']:.3f}",
        "" if similarity is None else f"{similarity:.5f}",
    )
