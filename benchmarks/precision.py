"""float32, int8 and `auto` beside onnxruntime and its own quantiser, with what each costs the model's task."""

import logging
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from pathlib import Path
from statistics import geometric_mean
from timeit import timeit

import numpy as np
import onnx
import onnxruntime
from onnxruntime import quantization
from scipy.stats import spearmanr

import torchless
from benchmarks import zoo
from benchmarks.report import Figures, Table, Target
from benchmarks.timing import THREADS, Options, interleaved

Run = Callable[[zoo.Call], np.ndarray]

PLAIN, BY_HAND = "onnxruntime", "onnxruntime int8"
OURS = {"torchless": "float32", "torchless int8": "int8", "torchless auto": "auto"}
CONTESTANTS = [PLAIN, BY_HAND, *OURS]
_TURN_S = 0.2


def session_of(path: Path) -> Run:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = THREADS
    options.log_severity_level = 3
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    names = [spec.name for spec in session.get_inputs()]
    return lambda call: session.run(None, dict(zip(names, call, strict=True)))[0]


def quantized_by_hand(folder: Path, is_static: bool) -> Path:
    """As onnxruntime's manual advises: static QDQ for a CNN, and dynamic otherwise. Weights have a scale a channel."""
    path = folder / "by-hand.onnx"
    if path.exists():
        return path
    logging.disable(logging.WARNING)
    model = onnx.load(folder / "model.onnx")
    del model.graph.value_info[:]  # the quantiser transposes weights, and then trips over their recorded shapes
    names = [value.name for value in model.graph.input]
    feeds = iter([dict(zip(names, call, strict=True)) for call in zoo.calls_in(folder / "calibration.npz")])

    class Reader(quantization.CalibrationDataReader):
        def get_next(self) -> dict[str, np.ndarray] | None:
            return next(feeds, None)

    if is_static:
        unsigned = quantization.QuantType.QUInt8
        quantization.quantize_static(model, path, Reader(), per_channel=True, activation_type=unsigned)
    else:
        quantization.quantize_dynamic(model, path, ["MatMul", "Gemm"], per_channel=True)
    return path


def contestant(name: str, model: str, choices: dict[str, str]) -> Run | None:
    """None if the load is refused. `choices` gets the precision that `auto` chooses."""
    folder = zoo.exported(model)
    if name == PLAIN:
        return session_of(folder / "model.onnx")
    if name == BY_HAND:
        return session_of(quantized_by_hand(folder, zoo.ZOO[model].is_cnn))
    samples = {"forward": [torchless.Bundle(call) for call in zoo.calls_in(folder / "calibration.npz")]}
    try:
        module = torchless.load(folder / "model.pt2", threads=THREADS, precision=OURS[name], samples=samples)
    except torchless.LoadError as error:
        print(f"{model}, {name}: {error}")
        return None
    if OURS[name] == "auto":
        choices[model] = module.method_meta()["auto"]["precision"]
    return lambda call: module.forward(*call)[0]


def agreement(measure: str, found: Sequence[np.ndarray], expected: Sequence[np.ndarray]) -> float:
    if measure == "top-1":
        choices = [np.concatenate([output.argmax(-1).ravel() for output in outputs]) for outputs in (found, expected)]
        return float(np.mean(np.equal(*choices)))
    scores = [np.ravel(outputs) if measure == "rank" else _similarities(outputs) for outputs in (found, expected)]
    return float(spearmanr(*scores).statistic)


def _similarities(outputs: Sequence[np.ndarray]) -> np.ndarray:
    """The cosine of each pair of mean vectors."""
    vectors = np.array([output[0].mean(axis=0, dtype=np.float64) for output in outputs])
    vectors /= np.linalg.norm(vectors, axis=1, keepdims=True)
    return (vectors @ vectors.T)[np.triu_indices(len(vectors), 1)]


def measure(model: str, options: Options, choices: dict[str, str]) -> tuple[Figures, Figures]:
    """Each contestant's milliseconds, and the agreement of the others with float32."""
    folder = zoo.exported(model)
    runs = {name: run for name in options.contestants(CONTESTANTS) if (run := contestant(name, model, choices))}
    [timed] = zoo.calls_in(folder / "timed.npz")
    expected = np.load(folder / "expected.npy")
    for name in runs.keys() & {PLAIN, "torchless"}:  # a fast wrong answer is no result
        np.testing.assert_allclose(runs[name](timed), expected, atol=1e-3 * np.abs(expected).max(), err_msg=name)
    calls = {name: partial(run, timed) for name, run in runs.items()}
    calls_in_a_turn = max(4, round(_TURN_S / timeit(next(iter(calls.values())), number=1)))
    seconds = interleaved(calls, options.rounds or 7, calls_in_a_turn)

    judged = zoo.calls_in(folder / "judged.npz")
    exact = list(map(runs.get(PLAIN) or session_of(folder / "model.onnx"), judged))
    rounded = [name for name in runs if name not in (PLAIN, "torchless")]
    agreements = {name: agreement(zoo.ZOO[model].measure, list(map(runs[name], judged)), exact) for name in rounded}
    return Figures({name: value * 1e3 for name, value in seconds.items()}), Figures(agreements)


def run(options: Options) -> Iterator[Table | Target]:
    choices: dict[str, str] = {}
    results = {model: measure(model, options, choices) for model in options.cases(zoo.ZOO)}
    times = {model: {name: ms[name] for name in CONTESTANTS} for model, (ms, _) in results.items()}
    yield Table("Median ms", {model: row | {"auto chose": choices.get(model, "")} for model, row in times.items()})
    yield Table(
        "Agreement with float32",
        {
            model: {"Measure": zoo.ZOO[model].measure} | {name: f"{value:.3f}" for name, value in agreements.items()}
            for model, (_, agreements) in results.items()
        },
    )

    def speed_ups(ours: str, theirs: str) -> list[float]:
        """A load that is refused leaves its user with float32."""
        return [ms[theirs] / ms.get(ours, ms["torchless"]) for ms, _ in results.values()]

    yield Target("float32 against onnxruntime, worst model", np.min(speed_ups("torchless", PLAIN)), at_least=0.97)
    yield Target(
        "float32 against onnxruntime, geometric mean", geometric_mean(speed_ups("torchless", PLAIN)), at_least=1
    )
    int8 = speed_ups("torchless int8", BY_HAND)
    yield Target("int8 against onnxruntime's int8, worst model", np.min(int8), at_least=0.95)
    yield Target("int8 against onnxruntime's int8, geometric mean", geometric_mean(int8), at_least=1.2)
    auto = geometric_mean(speed_ups("torchless auto", PLAIN))
    yield Target("auto against onnxruntime, geometric mean", auto, at_least=3)
