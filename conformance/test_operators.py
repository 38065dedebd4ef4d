"""Runs the table in `cases/`, which has a file for each family of operators."""

import pytest

from conformance.recording import cases_of, record
from tests.operators.replay import replay
from tests.operators.store import families

TABLE = [
    pytest.param(case, kind, id=f"{family}/{case.name}.{kind}")
    for family in families()
    for case in cases_of(family)
    for kind in case.kinds
]


@pytest.mark.parametrize(("case", "kind"), TABLE)
def test_matches_torch(case, kind):
    (outcome,) = replay([record(case, kind)])
    assert not outcome.faults, "\n".join(outcome.faults)
