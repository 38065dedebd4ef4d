"""torchless beside Triton over gRPC. The client sends a message that is already encoded, so it costs both the same."""

import statistics
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack

import grpc
import numpy as np

from benchmarks import launching
from benchmarks.report import Figures, Table, Target
from benchmarks.servers import Case, exported
from benchmarks.timing import Options
from benchmarks.traffic import ServerError
from torchless_service._wire.protocol import SERVICE, message_type

CASES = {
    "tiny-1": Case("tiny"),
    "image-1": Case("image"),
    "image-4": Case("image", connections=4),
    "large-1": Case("image", rows=10),
}
CONTESTANTS = {"torchless": launching.torchless, "Triton": launching.triton}


def checked_call(address: str, case: Case, stack: ExitStack) -> Callable[[], object]:
    answers = np.load(exported(case.model) / "answers.npz")
    inputs = answers["inputs"][: case.rows]
    tensor = {"name": "input", "datatype": "FP32", "shape": inputs.shape}
    request = message_type("ModelInferRequest")(model_name="model", inputs=[tensor])
    request.raw_input_contents.append(inputs.tobytes())
    message = request.SerializeToString()
    channel = stack.enter_context(grpc.insecure_channel(address, [("grpc.enable_http_proxy", 0)]))
    infer = channel.unary_unary(f"/{SERVICE.full_name}/ModelInfer")
    response = message_type("ModelInferResponse").FromString(infer(message, wait_for_ready=True, timeout=60))
    found = np.frombuffer(response.raw_output_contents[0], np.float32).reshape(response.outputs[0].shape)
    if not np.allclose(found, answers["outputs"][: case.rows], rtol=1e-4, atol=1e-5):
        raise ServerError(f"answered {found}, which is not what PyTorch gives")
    return lambda: infer(message)


def turn(call: Callable[[], object], callers: int) -> float:
    """The median seconds of a call, over one second."""

    def repeat(_: int) -> list[float]:
        times = []
        end = time.perf_counter() + 1
        while (start := time.perf_counter()) < end:
            call()
            times.append(time.perf_counter() - start)
        return times

    with ThreadPoolExecutor(callers) as pool:
        return statistics.median(seconds for times in pool.map(repeat, range(callers)) for seconds in times)


def run(options: Options) -> Iterator[Table | Target]:
    with ExitStack() as stack:
        addresses = {}
        calls = {}
        for name in options.cases(CASES):
            model = CASES[name].model
            for contestant in options.contestants(CONTESTANTS):
                if (model, contestant) not in addresses:
                    port = launching.free_port()
                    stack.enter_context(launching.serving(CONTESTANTS[contestant], exported(model), grpc_port=port))
                    addresses[model, contestant] = f"{launching.HOST}:{port}"
                calls[name, contestant] = checked_call(addresses[model, contestant], CASES[name], stack)
        turns = {entry: [] for entry in calls}
        for _ in range(options.rounds or 7):
            for entry, call in calls.items():
                turns[entry].append(turn(call, CASES[entry[0]].connections))
    ms = Figures({entry: statistics.median(seconds) * 1e3 for entry, seconds in turns.items()})
    yield Table("Median ms over gRPC", {case: {name: ms[case, name] for name in CONTESTANTS} for case in CASES})
    yield Target("gRPC, an image: against Triton", ms["image-1", "Triton"] / ms["image-1", "torchless"], at_least=1)
