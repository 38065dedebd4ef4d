"""Programs that fork, or that exit while a thread is in a call: `python -m tests.runtime.processes NAME FOLDER`.

Each must end with the status `DONE`, and print nothing.
"""

import atexit
import faulthandler
import json
import os
import sys
import threading
import time
import warnings
from pathlib import Path

import numpy as np
import onnx
import psutil
import pytest

import torchless
from tests.graphs import FLOAT, model
from tests.programs import FIXTURES, assert_same, calls, counting_program, load, plain
from torchless._api.compilers import job_runner
from torchless._core import forks, running
from torchless._engine import crowds
from torchless._engine.jobs import TryOut

DONE = 7
SCENARIOS = {}
FOREVER = np.array(2**62), np.array(0, np.float32)


def scenario(function):
    SCENARIOS[function.__name__] = function
    return function


def in_child(work):
    """Runs `work` in a forked child, which then exits as a program does, freeing everything that it inherited."""
    if (child := os.fork()) == 0:
        work()
        sys.exit(DONE)
    process = psutil.Process(child)
    try:
        assert process.wait(60) == DONE
    except psutil.TimeoutExpired:
        process.kill()
        raise


def in_daemon(work, *arguments):
    threading.Thread(target=work, args=arguments, daemon=True).start()


def wait_until(condition):
    while not condition():
        time.sleep(0.001)


def squaring(folder, threads=2):
    """A module whose work is large enough to be shared among threads."""
    square = onnx.helper.make_node("MatMul", ["x", "x"], ["y"])
    onnx.save(model([square], {"x": (FLOAT, ["n", "n"])}), folder / "square.onnx")
    return torchless.load(folder / "square.onnx", threads=threads)


def check_square(module):
    assert_same(module.forward(np.full((256, 256), 2, np.float32)), [np.full((256, 256), 1024, np.float32)])


def check_calls(module, expected):
    for method, inputs, outputs in expected:
        assert_same(module.run(method, *inputs), outputs)


def use_in_children(folder):
    module = squaring(folder)
    check_square(module)

    def use():
        check_square(module)
        check_calls(load("cnn-pt2", threads=2), calls("cnn-pt2"))
        in_child(lambda: check_square(module))

    in_child(lambda: None)
    in_child(module.close)
    in_child(use)
    check_square(module)


@scenario
def fork_with_threads(folder):
    use_in_children(folder)


@scenario
def fork_with_shared_threads(folder):
    torchless.share_threads(2)
    use_in_children(folder)


@scenario
def fork_with_a_kv_cache(folder):
    module = load("decoder-pte", threads=2)
    first, *rest = calls("decoder-pte")
    check_calls(module, [first])
    in_child(lambda: check_calls(module, rest))
    check_calls(module, rest)


@scenario
def fork_with_a_compiler(folder):
    os.environ["TORCHLESS_CACHE_DIR"] = str(folder)
    compiler = torchless.Compiler()
    load("mlp-onnx", compiler=compiler)
    workers = psutil.Process().children()

    def use():
        check_calls(load("pair-pt2", compiler=compiler), calls("pair-pt2"))
        assert len(psutil.Process().children()) == 1
        compiler.close()

    in_child(use)
    in_child(compiler.close)
    check_calls(load("logarithm-pt2", compiler=compiler), calls("logarithm-pt2"))
    assert psutil.Process().children() == workers
    compiler.close()


@scenario
def fork_with_a_read_only_cache(folder):
    overflow = torchless._engine.cache._overflow()
    in_child(lambda: None)
    assert overflow.is_dir()


def hold_state(module, inputs):
    """Returns once another thread is in a call of the module, which never ends."""
    inside = threading.Event()

    def stay(_):
        inside.set()
        threading.Event().wait()

    in_daemon(lambda: module.run("forward", *inputs, check=stay))
    inside.wait()


@scenario
def fork_while_state_is_locked(folder):
    module = load("counter-pt2")
    hold_state(module, module.example_inputs())
    mobile = torchless.load(FIXTURES / "mobile/counter.ptl")
    answer = json.loads((FIXTURES / "mobile/answers.json").read_text())["counter"][0]
    hold_state(mobile, plain(answer["inputs"]))

    def use():
        assert_same(mobile.forward(*plain(answer["inputs"])), plain(answer["outputs"]))
        with pytest.raises(torchless.InvalidStateError, match="forked while"):
            module.forward(*module.example_inputs())
        module.reset()
        check_calls(module, calls("counter-pt2"))

    in_child(use)


def start_endless_call(folder):
    module = torchless.load(counting_program(folder / "counting.onnx"), threads=1)
    in_daemon(module.forward, *FOREVER)
    wait_until(lambda: running.threads)
    return module


@scenario
def fork_during_a_call(folder):
    module = start_endless_call(folder)
    in_child(lambda: assert_same(module.forward(np.array(3), FOREVER[1]), [np.array(3, np.float32)]))


@scenario
def fork_during_a_call_on_shared_threads(folder):
    torchless.share_threads(2)
    module = start_endless_call(folder)

    def use():
        with pytest.raises(torchless.InvalidStateError, match="forked while"):
            module.forward(np.array(3), FOREVER[1])

    in_child(use)


@scenario
def fork_during_a_load(folder):
    """The load reads a manifest that is a named pipe, and so never ends."""
    module = squaring(folder, threads=1)
    os.mkfifo(folder / "manifest")
    in_daemon(job_runner(None).run, TryOut(folder, None))
    wait_until(lambda: forks._loading_threads)

    def use():
        check_square(module)
        with pytest.raises(torchless.InvalidStateError, match="forked while"):
            load("mlp-pt2")

    in_child(use)


@scenario
def exit_during_short_calls(folder):
    module = squaring(folder)

    def call_forever():
        while True:
            check_square(module)

    for _ in range(3):
        in_daemon(call_forever)
    wait_until(lambda: running.threads)


@scenario
def exit_during_an_endless_call(folder):
    """An `atexit` function can still make calls, even if it runs after the other threads have been stopped."""
    module = start_endless_call(folder)
    atexit.unregister(running._at_exit)
    atexit.register(module.forward, np.array(3), FOREVER[1])
    atexit.register(running._at_exit)


def crowd(module):
    """Starts endless calls, one for each CPU, and returns how to stop them once the module's workers are parked."""
    stop = torchless.Stop()
    for _ in range(max(torchless.available_cpus(), 2)):
        threading.Thread(
            target=module.run_batch, args=("forward", [FOREVER]), kwargs={"max_rows": 1, "stop": stop}, daemon=True
        ).start()
    while not parked_workers():
        time.sleep(0.01)
    return stop


def parked_workers():
    def is_parked(frame):
        return frame is not None and (frame.f_code is crowds._wait.__code__ or is_parked(frame.f_back))

    return sum(map(is_parked, sys._current_frames().values()))


@scenario
def a_crowd_parks_the_workers_until_it_has_gone(folder):
    torchless.share_cpus()
    counting = torchless.load(counting_program(folder / "count.onnx"), threads=3)
    stop = crowd(counting)
    _, inputs, expected = calls("mlp-pt2")[0]
    assert_same(load("mlp-pt2").forward(*inputs), expected)
    counting.close()
    stop.set()
    while parked_workers() or crowds._balancer._pools:
        time.sleep(0.01)


@scenario
def an_exit_with_parked_workers(folder):
    torchless.share_cpus()
    crowd(torchless.load(counting_program(folder / "count.onnx"), threads=3))


if __name__ == "__main__":
    warnings.filterwarnings("ignore", ".*multi-threaded.*fork", DeprecationWarning)
    faulthandler.enable()
    SCENARIOS[sys.argv[1]](Path(sys.argv[2]))
    sys.exit(DONE)
