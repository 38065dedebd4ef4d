"""Programs that were written against a release must keep working. The surface may grow, but never shrink or change."""

from tests.programs import ROOT
from tests.surface import surface


def test_everything_that_was_released_is_still_there():
    released = set((ROOT / "tests/released_surface.txt").read_text().splitlines())
    assert {fact.split()[0] for fact in released} == {"python", "command", "variable", "route", "metric"}
    assert sorted(released - surface()) == []
