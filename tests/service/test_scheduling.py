"""Where a call runs: in a batch, on a thread, or on the event loop."""

import asyncio
import threading

import numpy as np
import pytest

import torchless
from tests.programs import assert_same, calls, counting_program, load
from torchless_service._errors import DeadlineError
from torchless_service._host.metrics import Metrics
from torchless_service._host.settings import LoadOptions, Settings
from torchless_service._inference import calls as call_stages
from torchless_service._inference.infer import Inference
from torchless_service._inference.payloads import Values
from torchless_service._inference.queues import Job, Queue, RequestContext, Share
from torchless_service._inference.scheduler import Scheduler
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.memory.account import Account
from torchless_service._models.memory.budget import Budget


class PatientClient(RequestContext):
    async def wait_for_disconnect(self):
        await asyncio.Event().wait()


class Traced:
    """A payload whose answer is the outputs, and the thread that they were encoded on."""

    def __init__(self, inputs, is_small):
        self.inputs = inputs
        self.is_small = is_small

    def decode(self, meta):
        if isinstance(self.inputs, Exception):
            raise self.inputs
        return self.inputs

    def encode(self, outputs, meta):
        return outputs, threading.current_thread()


def serving(module, max_batch=1):
    """An `Inference` and its scheduler, and the module as a server holds it."""
    loaded = LoadedModule(module, Account(Budget(Settings()), module), LoadOptions(max_batch=max_batch), {})
    scheduler = Scheduler(100, 60)
    return Inference(None, scheduler, Metrics()), scheduler, loaded


def together(module, many):
    """The result or the error of each call, all having queued while the method's threads were busy."""

    async def scenario():
        inference, scheduler, loaded = serving(module, max_batch=64)
        queue = inference.served(loaded).methods["forward"].queue
        release = threading.Event()
        busy = [scheduler.run(queue, Job(lambda _: release.wait()), PatientClient()) for _ in range(queue.concurrency)]
        results = [inference.infer(loaded, "forward", Traced(inputs, True), PatientClient()) for inputs in many]
        everything = asyncio.gather(*busy, *results, return_exceptions=True)
        await asyncio.sleep(0)
        release.set()
        return (await everything)[len(busy) :]

    return asyncio.run(scenario())


def test_infer_takes_and_gives_values_with_no_transport():
    _, inputs, expected = calls("mlp-pt2")[0]
    inference, _, loaded = serving(load("mlp-pt2"))
    result = asyncio.run(inference.infer(loaded, "forward", Values(inputs), PatientClient()))
    assert_same(result.answer, expected)
    with pytest.raises(torchless.NotFoundError, match="absent"):
        asyncio.run(inference.infer(loaded, "absent", Values(inputs), PatientClient()))


def test_waiting_calls_are_joined_and_a_bad_one_fails_alone():
    good = calls("mlp-pt2") * 2
    bad = [[np.ones((1, 4), np.float32)], torchless.InvalidArgumentError("not JSON")]
    outcomes = together(load("mlp-pt2"), [*bad, *(inputs for _, inputs, _ in good)])
    assert [type(outcome) for outcome in outcomes[:2]] == [torchless.InvalidArgumentError] * 2
    for (_, _, expected), result in zip(good, outcomes[2:], strict=True):
        assert_same(result.answer[0], expected)
    assert [len(inputs[0]) for _, inputs, _ in good] == [2, 1, 8] * 2  # and the program takes at most 8 rows
    assert [result.batch_size for result in outcomes[2:]] == [4, 4, 1] * 2


def test_calls_that_use_state_run_alone_and_in_order():
    outcomes = together(load("counter-pt2"), [c[1] for c in calls("counter-pt2")])
    for (_, _, expected), result in zip(calls("counter-pt2"), outcomes, strict=True):
        assert_same(result.answer[0], expected)
    assert {result.batch_size for result in outcomes} == {1}


def test_only_a_measured_shape_of_a_fixed_cost_runs_on_the_event_loop(monkeypatch, tmp_path):
    monkeypatch.setattr(call_stages, "perf_counter", lambda: 0.0)

    async def on_the_loop(module, *many):
        inference, _, loaded = serving(module)
        results = [await inference.infer(loaded, "forward", Traced(inputs, True), PatientClient()) for inputs in many]
        return [result.answer[1] is threading.current_thread() for result in results]

    one, two = ([np.ones((rows, 3), np.float32)] for rows in (2, 3))
    assert asyncio.run(on_the_loop(load("mlp-pt2"), one, one, two, two)) == [False, True, False, True]
    looping = torchless.load(counting_program(tmp_path / "count.onnx"))
    for module, given in [(looping, looping.example_inputs()), (load("counter-pt2"), calls("counter-pt2")[0][1])]:
        assert asyncio.run(on_the_loop(module, given, given)) == [False, False]


@pytest.mark.parametrize("mutates_state", [False, True])
def test_a_change_to_state_that_ends_despite_its_deadline_is_reported_as_done(mutates_state):
    def work(stop):
        while not stop.is_set():
            threading.Event().wait(0.001)
        return "done"

    async def scenario():
        [outcome] = await asyncio.gather(
            Scheduler(1, 0.01).run(Queue(Share(), 1), Job(work, mutates_state), PatientClient()), return_exceptions=True
        )
        return outcome

    outcome = asyncio.run(scenario())
    assert outcome == "done" if mutates_state else isinstance(outcome, DeadlineError)
