import numpy as np
import pytest

import torchless
from tests.programs import FIXTURES, assert_same, calls, load
from torchless import Bundle


def statuses(report):
    return [(result["method"], result["source"], result["status"]) for result in report["results"]]


def test_a_bpte_lists_runs_and_visits_its_sets():
    module, stored = load("bundled-bpte"), calls("bundled-bpte")[:2]
    (sets,) = module.bundled_inputs().values()
    for bundle, outputs, (_, inputs, expected) in zip(sets, module.run_bundled(), stored, strict=True):
        assert_same([*bundle.inputs, *bundle.expected, *outputs], [*inputs, *expected, *expected])
    assert [(method, index, array.shape) for method, index, array in module.bundled_tensors()] == [
        ("forward", index, shape) for index in (0, 1) for shape in [(2,), (1,), (2,)]
    ]


@pytest.mark.parametrize("name", ["scalars-pt2", "dtypes-pt2", "archive-pt2"])
def test_a_pt2_has_the_inputs_that_it_was_exported_with(name):
    (bundle,) = load(name).bundled_inputs()["forward"]
    assert_same(bundle.inputs, calls(name)[0][1])
    assert bundle.expected is None


@pytest.mark.parametrize("path", sorted(FIXTURES.glob("releases/*.pt2")), ids=lambda path: path.stem)
def test_other_releases_verify(path):
    assert torchless.load(path).verify()["ok"]


def test_a_program_with_none_says_how_to_add_some():
    module = load("mlp-pte")
    assert module.bundled_inputs() == {}
    assert "BundledProgram" in module.verify()["advice"]
    with pytest.raises(torchless.NotFoundError, match="BundledProgram"):
        module.run_bundled()


def test_verify_reports_each_kind_of_input_and_leaves_state_alone():
    module, (first, second, _) = load("bundled-bpte"), calls("bundled-bpte")
    module.forward(*first[1])
    report = module.verify()
    assert statuses(report) == [
        ("forward", "bundled", "passed"),
        ("forward", "bundled", "passed"),
        ("divide", "ones", "failed"),
        ("get_version", "no arguments", "ran"),
    ]
    assert not report["ok"]
    assert "division by zero" in report["results"][2]["error"]
    assert_same(module.forward(*second[1]), second[2])


def test_a_failure_gives_the_largest_error_and_tolerances_can_be_set():
    _, inputs, (expected,) = calls("mlp-pt2")[2]
    expected[1, 0] += 0.01
    expected[5, 1] -= 0.5
    module, supplied = load("mlp-pte"), {"forward": [Bundle(inputs, [expected])]}
    (result,) = module.verify(supplied)["results"]
    assert (result["status"], result["largest_error"]["output"], result["largest_error"]["at"]) == ("failed", 0, [5, 1])
    assert result["largest_error"]["error"] == pytest.approx(0.5, abs=1e-4)
    assert "2 of its values differ" in result["error"]
    assert module.verify(supplied, atol=0.6)["ok"]
    with pytest.raises(torchless.InvalidArgumentError, match="rtol"):
        module.verify(rtol=float("nan"))


@pytest.mark.parametrize(
    ("index", "change"),
    [
        (0, np.logical_not),
        (5, lambda largest: largest - 1),
        (8, lambda floats: np.nan_to_num(floats, neginf=-np.inf)),
        (8, np.negative),
        (9, lambda floats: floats.astype(np.float32)),
        (10, np.atleast_1d),
        (10, float),
    ],
)
def test_every_kind_of_difference_fails(index, change):
    ((_, inputs, expected),), module = calls("dtypes-pt2"), load("dtypes-pt2")
    assert module.verify({"forward": [Bundle(inputs, expected)]})["ok"]
    expected[index] = change(expected[index])
    assert f"output {index} " in module.verify({"forward": [Bundle(inputs, expected)]})["results"][-1]["error"]
