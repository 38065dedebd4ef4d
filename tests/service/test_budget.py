"""The budget's rules, where a real server cannot show them."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

import pytest

import torchless
from tests.large_programs import rolling_program
from tests.programs import FIXTURES, assert_same, calls, load
from tests.service.test_scheduling import serving
from torchless_service._errors import BusyError
from torchless_service._host.settings import MB, Settings
from torchless_service._inference.payloads import Values
from torchless_service._inference.queues import RequestContext
from torchless_service._models.memory.account import Account
from torchless_service._models.memory.budget import Budget


def budget_of(megabytes):
    with ThreadPoolExecutor(1) as loop_thread:
        return loop_thread.submit(Budget, Settings(memory_budget_mb=megabytes)).result()


@pytest.fixture
def account():
    with load("mlp-pt2") as module:
        yield Account(budget_of(100), module)


def test_offered_room_is_taken_back_oldest_first_and_only_as_needed(account):
    dropped = []
    rooms = [account.reserve(25 * MB) for _ in range(3)]
    for index in (1, 0, 2):
        rooms[index].offer(lambda index=index: dropped.append(index))
    with account.reserve(30 * MB):
        assert dropped == [1]
        assert [room.claim() for room in rooms] == [True, False, True]
        assert account.describe()["reserved_bytes"] == 80 * MB
        with pytest.raises(BusyError, match="no room"):
            account.reserve(30 * MB)
    with pytest.raises(torchless.TooLargeError):
        account.reserve(98 * MB)  # it would leave nothing for calls, however long it waited


def test_room_that_is_dropped_is_released(account):
    for _ in range(3):
        assert account.reserve(90 * MB).nbytes == 90 * MB


def test_a_module_sleeps_only_when_no_call_holds_it_and_its_caches_are_idle(account, tmp_path):
    def is_awake_under_pressure():
        account.budget.free_up(100 * MB)
        return large.describe()["awake"]

    module = torchless.load(rolling_program(tmp_path / "roll.onnx", megabytes=4, shift=1))
    large = Account(account.budget, module)
    with large.awake():
        assert is_awake_under_pressure()
    cache = large.reserve(MB)
    assert is_awake_under_pressure()
    cache.offer(list)
    assert not is_awake_under_pressure()


def test_clones_leave_room_for_a_module_that_sleeps_with_its_state():
    """Its state is 20 MB, and its calls need 60 MB."""
    generating = Account(budget_of(200), torchless.load(FIXTURES / "memory/tally.pte"))
    generating.weights.sleeps_with_state = True
    generating.weights.nbytes = 70 * MB
    clones = [generating.clone(), generating.clone()]
    with pytest.raises(BusyError, match="no room"):
        clones.append(generating.clone())


def test_a_clone_that_could_never_be_called_is_too_large():
    with pytest.raises(torchless.TooLargeError):
        Account(budget_of(90), torchless.load(FIXTURES / "memory/tally.pte")).clone()


class Patient(RequestContext):
    async def wait_for_disconnect(self):
        await asyncio.Event().wait()


def test_a_fast_call_leaves_the_event_loop_to_wake_its_module(monkeypatch):
    [(method, inputs, outputs), *_] = calls("mlp-pt2")
    woken_on_loop = []
    wake = torchless.Module.wake

    def noting(module):
        woken_on_loop.append(asyncio._get_running_loop() is not None)
        wake(module)

    async def scenario():
        inference, _, loaded = serving(load("mlp-pt2"))
        inference.served(loaded).methods[method].note_cost(tuple(value.shape for value in inputs), 0.0)
        loaded.memory.weights.reclaim()
        return await inference.infer(loaded, method, Values(inputs), Patient())

    monkeypatch.setattr(torchless.Module, "wake", noting)
    assert_same(asyncio.run(scenario()).answer, outputs)
    assert woken_on_loop == [False]
