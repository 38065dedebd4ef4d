"""Holds every lowering to PyTorch's stored answers."""

import functools
import signal

import pytest

from tests.operators import store
from tests.operators.excuses import EXCUSES
from tests.operators.isolation import Died, isolated
from tests.operators.replay import replay
from torchless._ops import LOWERINGS

INDEX = store.read_index()
CASES = [
    pytest.param(family, position, id=f"{family}/{name}")
    for family, entry in INDEX.items()
    for position, name in enumerate(entry["cases"])
]


@functools.cache
def outcomes(family):
    return replay(store.read(family))


def test_the_store_is_current():
    assert store.stale_families() == [], "run `make operator-store`"


@pytest.mark.parametrize(("family", "position"), CASES)
def test_matches_torch(family, position):
    faults = outcomes(family)[position].faults
    assert not faults, "\n".join(faults)


def test_every_overload_is_reached_or_excused(record_property):
    reached = {name for family in INDEX for outcome in outcomes(family) for name in outcome.reached}
    excused = {name for names in EXCUSES.values() for name in names.split()}
    record_property("overloads", f"{len(reached)} of {len(LOWERINGS)} reached")
    assert sorted(LOWERINGS.keys() - reached - excused) == [], "add a row to conformance/cases for each of these"
    assert sorted(excused - (LOWERINGS.keys() - reached)) == [], "these need no excuse"


def test_a_crash_is_the_outcome_of_one_item():
    first, second, third = isolated(signal.raise_signal, [signal.SIGCHLD, signal.SIGSEGV, signal.SIGCHLD])
    assert (first, second, third) == (None, Died(signal.strsignal(signal.SIGSEGV)), None)
