"""Where a call runs: in a batch, on a thread, or on the event loop."""

import asyncio
import threading

import numpy as np
import pytest

import torchless
from tests.programs import assert_same, calls, counting_program, load
from torchless_service._errors import DeadlineError
from torchless_service._host.metrics import Metrics
from torchless_service._inference import calls as _calls
from torchless_service._inference.scheduler import Job, Lane, Scheduler
from torchless_service._models.loaded import Entry


async def never():
    await asyncio.Event().wait()


def job_for(entry, inputs):
    """Its answer is the outputs, and the thread that they were encoded on."""

    def decode():
        if isinstance(inputs, Exception):
            raise inputs
        return inputs, lambda outputs: (outputs, threading.current_thread())

    return _calls.CallJob(entry, "forward", entry.method("forward"), decode)


def together(entry, many):
    """The jobs and their outcomes, all having queued while the method's threads were busy."""

    async def scenario():
        scheduler, release, lane = Scheduler(100, 60), threading.Event(), entry.method("forward").lane
        busy = [scheduler.run(lane, Job(lambda _: release.wait()), never) for _ in range(lane.width)]
        jobs = [job_for(entry, inputs) for inputs in many]
        answers = [job.answer(False, scheduler, Metrics(), never) for job in jobs]
        everything = asyncio.gather(*busy, *answers, return_exceptions=True)
        await asyncio.sleep(0)
        release.set()
        return jobs, (await everything)[len(busy) :]

    return asyncio.run(scenario())


def test_waiting_calls_are_joined_and_a_bad_one_fails_alone():
    good = calls("mlp-pt2") * 2
    bad = [[np.ones((1, 4), np.float32)], torchless.InvalidArgumentError("not JSON")]
    jobs, outcomes = together(Entry(load("mlp-pt2"), {}, max_batch=64), [*bad, *(inputs for _, inputs, _ in good)])
    assert [type(outcome) for outcome in outcomes[:2]] == [torchless.InvalidArgumentError] * 2
    for (_, _, expected), (outputs, _) in zip(good, outcomes[2:], strict=True):
        assert_same(outputs, expected)
    assert jobs[-1].company > len(good) - 1


def test_calls_that_use_state_run_alone_and_in_order():
    jobs, outcomes = together(Entry(load("counter-pt2"), {}, max_batch=64), [c[1] for c in calls("counter-pt2")])
    for (_, _, expected), (outputs, _) in zip(calls("counter-pt2"), outcomes, strict=True):
        assert_same(outputs, expected)
    assert {job.company for job in jobs} == {1}


def test_only_a_measured_shape_of_a_fixed_cost_runs_on_the_event_loop(monkeypatch, tmp_path):
    monkeypatch.setattr(_calls, "perf_counter", lambda: 0.0)

    async def on_the_loop(entry, *many):
        scheduler = Scheduler(100, 60)
        answers = [await job_for(entry, inputs).answer(True, scheduler, Metrics(), never) for inputs in many]
        return [thread is threading.current_thread() for _, thread in answers]

    one, two = ([np.ones((rows, 3), np.float32)] for rows in (2, 3))
    assert asyncio.run(on_the_loop(Entry(load("mlp-pt2"), {}), one, one, two, two)) == [False, True, False, True]
    looping = Entry(torchless.load(counting_program(tmp_path / "count.onnx")), {})
    stateful, inputs = Entry(load("counter-pt2"), {}), calls("counter-pt2")[0][1]
    for entry, given in [(looping, looping.module.example_inputs()), (stateful, inputs)]:
        assert asyncio.run(on_the_loop(entry, given, given)) == [False, False]


@pytest.mark.parametrize("decisive", [False, True])
def test_a_change_to_state_that_ends_despite_its_deadline_is_reported_as_done(decisive):
    def work(stop):
        while not stop.is_set():
            threading.Event().wait(0.001)
        return "done"

    async def scenario():
        [outcome] = await asyncio.gather(
            Scheduler(1, 0.01).run(Lane(1), Job(work, decisive), never), return_exceptions=True
        )
        return outcome

    outcome = asyncio.run(scenario())
    assert outcome == "done" if decisive else isinstance(outcome, DeadlineError)
