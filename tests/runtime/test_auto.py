"""`precision="auto"`. Its clock is replaced, so that no test depends on which setting is really faster."""

import pytest

import torchless
from tests.programs import FIXTURES, assert_same, calls, load
from torchless._api import loading
from torchless._compiler import jobs
from torchless._core.manifest import Manifest

pytestmark = pytest.mark.usefixtures("empty_cache")


@pytest.fixture
def seconds(monkeypatch):
    times = {"float32": 1.0, "int8": 0.5}
    monkeypatch.setattr(jobs, "time_methods", lambda job: times[Manifest.read(job.folder).request.precision])
    return times


def chosen(name="mlp-pt2", **options):
    meta = load(name, precision="auto", providers=["cpu"], **options).method_meta()
    assert meta.get("precision", {"name": "float32"})["name"] == meta["auto"]["precision"]
    return meta["auto"]


def test_the_fastest_is_kept_and_remembered_for_this_kind_of_processor(seconds, monkeypatch):
    report = chosen()
    assert (report["provider"], report["precision"]) == ("cpu", "int8")
    assert [(each["precision"], each["seconds"]) for each in report["tried"]] == [("float32", 1), ("int8", 0.5)]
    seconds["int8"] = 0.95
    assert chosen() == report
    monkeypatch.setattr(loading, "processor_kind", lambda: ["another"])
    assert chosen()["precision"] == "float32"


def test_what_fails_the_guard_or_changes_nothing_is_reported_and_not_kept(seconds):
    report = chosen(min_similarity=1)
    assert (report["precision"], "under the least allowed" in report["tried"][1]["refused"]) == ("float32", True)
    assert "no layer suits" in chosen("counter-pt2")["tried"][1]["refused"]


def test_a_damaged_choice_is_made_again(seconds, empty_cache):
    chosen()
    next(empty_cache.glob("*/choice.json")).write_text("{")
    assert chosen()["precision"] == "int8"


def test_it_really_times_and_a_clone_has_the_report():
    module = load("counter-pte", precision="auto").clone()
    assert module.method_meta()["auto"]["tried"][0]["seconds"] > 0
    for method, inputs, outputs in calls("counter-pte"):
        assert_same(module.run(method, *inputs), outputs)


def test_an_interpreted_program_stays_as_it_is():
    module = torchless.load(FIXTURES / "torchscript/dynamic-int8.pt", precision="auto")
    assert module.method_meta()["auto"]["precision"] == "float32"
