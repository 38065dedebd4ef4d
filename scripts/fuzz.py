"""Fuzzes one parser with atheris, starting from the fixtures: `python -m scripts.fuzz pt2 build/fuzz`.

A finding is an internal error, an exception that is no `torchless.Error`, a hang, a huge allocation or a crash. Each
kind is kept in a folder of its own, with the files that show it, and the run goes on. The corpus is kept too.
"""

import argparse
import multiprocessing
import os
import resource
import shutil
import signal
import tempfile
import time
import traceback
from contextlib import suppress
from pathlib import Path
from random import Random

import atheris

with atheris.instrument_imports(include=["torchless", "torchless_service"]):
    import torchless
    import torchless._compiler.jobs
    from tests.bodies import bodies

from tests.mutations import SEEDS, no_internal_errors, parts

MAX_BYTES, MAX_PROCESS_BYTES = 2**24, 2**31
MAX_CPU_S = 20  # `verify` itself stops a program that loops for ever, after 10


class Hang(BaseException):
    pass


def load_and_call(folder, part):
    program, *data = (folder / name for name in part.files)
    model_name = "second" if b"models/second.json" in program.read_bytes() else None
    with torchless.load(program, data, model_name, threads=1, max_bytes=MAX_BYTES) as module:
        module.verify()


def decode_and_call(folder, body):
    body.answer((folder / "body").read_bytes())


def fuzz(parser, results, current, executions, seconds):
    """An input is two bytes that choose a seed, and then what the seed's data is replaced with."""
    seeds, use = (bodies(), decode_and_call) if parser == "requests" else (parts(parser), load_and_call)
    for index, seed in enumerate(seeds):
        (results / "corpus" / f"seed-{index}").write_bytes(index.to_bytes(2) + seed.data)

    def split(data):
        return seeds[int.from_bytes(data[:2]) % len(seeds)], data[2:]

    def mutate(data, max_size, number):
        (seed, content), random = split(data), Random(number)
        if random.random() < 0.2:  # the parts of one file cover the same code, so libFuzzer keeps only one of them
            (index,) = random.choices(range(len(seeds)), [len(seed.data) for seed in seeds])
            return index.to_bytes(2) + seeds[index].mutated(seeds[index].data, random)
        if random.random() < 0.8:
            return (data[:2] + seed.mutated(content, random))[:max_size]
        return data[:2] + atheris.Mutate(content, len(content) + 1)[: max_size - 2]

    def hang(*_):
        raise Hang

    def execute(data):
        seed, content = split(data)
        shutil.rmtree(current, ignore_errors=True)
        current.mkdir()
        for name, file in seed.replaced(content).items():
            (current / name).write_bytes(file)
        executions.value += 1
        signal.setitimer(signal.ITIMER_PROF, MAX_CPU_S)
        try:
            with no_internal_errors():
                use(current, seed)
        except (Exception, Hang) as error:
            cause = error.__cause__ if isinstance(error.__cause__, MemoryError) else error
            if not isinstance(cause, torchless.Error):
                frames = traceback.extract_tb(cause.__traceback__)
                last = [frames[-1], *(frame for frame in frames if "/torchless" in frame.filename)][-1]
                kind = f"{type(cause).__name__}-{Path(last.filename).stem}-{last.name}"
                keep(current, results / "findings" / kind, traceback.format_exc())
        finally:
            signal.setitimer(signal.ITIMER_PROF, 0)

    signal.signal(signal.SIGPROF, hang)
    resource.setrlimit(resource.RLIMIT_DATA, (MAX_PROCESS_BYTES, MAX_PROCESS_BYTES))
    flags = f"-max_total_time={seconds} -timeout={3 * MAX_CPU_S} -max_len=100000 -cross_over=0 -print_funcs=0"
    flags += " -runs=50000"  # under atheris the process grows with each run, so it is replaced before its limit
    arguments = ["fuzz", str(results / "corpus"), f"-artifact_prefix={current.parent}/", *flags.split()]
    atheris.Setup(arguments, execute, custom_mutator=mutate)
    atheris.Fuzz()


def keep(current, finding, text):
    with suppress(FileExistsError):
        shutil.copytree(current, finding)
        (finding / "report.txt").write_text(text, errors="replace")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parser", choices=[*SEEDS, "requests"])
    parser.add_argument("results", type=Path)
    parser.add_argument("--minutes", type=float, default=10)
    options = parser.parse_args()
    results = options.results / options.parser
    (results / "corpus").mkdir(parents=True, exist_ok=True)
    forking, deadline = multiprocessing.get_context("fork"), time.monotonic() + 60 * options.minutes
    executions = forking.RawValue("q")
    with tempfile.TemporaryDirectory() as scratch:
        os.environ.update(TORCHLESS_CACHE_DIR=f"{scratch}/cache", TORCHLESS_CACHE_GB="0")
        while (seconds := int(deadline - time.monotonic())) > 0:
            current = Path(scratch, "current")
            child = forking.Process(target=fuzz, args=(options.parser, results, current, executions, seconds))
            child.start()
            child.join()
            if child.exitcode:
                keep(current, results / "findings" / f"crash-{executions.value}", f"exit status {child.exitcode}")
    findings = sorted(results.glob("findings/*"))
    cpu_s = sum(resource.getrusage(resource.RUSAGE_CHILDREN)[:2])
    print(f"{options.parser}: {executions.value} executions in {cpu_s:.0f} s of CPU, {len(findings)} findings")
    print(*findings, sep="\n")
    raise SystemExit(bool(findings))


if __name__ == "__main__":
    main()
