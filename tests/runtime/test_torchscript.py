import zipfile

import numpy as np
import pytest

import torchless
from tests.compiled import operator_counts
from tests.programs import FIXTURES, assert_same, assert_stored_answers, stored_calls

SCRIPTS = FIXTURES / "torchscript"


def with_source(folder, source, name="traced"):
    """The fixture, with this as the source of its module's class."""
    path = folder / "model.pt"
    with zipfile.ZipFile(SCRIPTS / f"{name}.pt") as original, zipfile.ZipFile(path, "w") as changed:
        for entry in original.namelist():
            is_root = entry.endswith("modules/container.py")
            changed.writestr(entry, f"class Sequential(Module):\n{source}" if is_root else original.read(entry))
    return path


@pytest.mark.parametrize("name", ["language", "traced", "frozen", "encoder", "dynamic-int8", "complex"])
def test_gives_pytorchs_answers(name):
    assert assert_stored_answers(SCRIPTS / f"{name}.pt").format == "torchscript"


def test_attributes_are_state_and_a_reset_restores_them():
    module = assert_stored_answers(SCRIPTS / "language.pt")
    meta = module.method_meta()
    assert (meta["stateful"], meta["why_interpreted"]) == (True, "it sets attributes")
    module.reset()
    inputs, outputs = stored_calls(SCRIPTS / "language.pt")[0]
    assert_same(module.forward(*inputs), outputs)


@pytest.mark.parametrize("name", ["traced", "frozen", "encoder"])
def test_a_straight_method_is_one_graph_for_all_sizes_and_can_be_batched(name, empty_cache):
    module = torchless.load(SCRIPTS / f"{name}.pt")
    compiled = set(empty_cache.rglob("*"))
    for inputs, outputs in stored_calls(SCRIPTS / f"{name}.pt"):
        assert_same(module.forward(*inputs), outputs)
    assert set(empty_cache.rglob("*")) == compiled
    assert module.method_meta()["batchable"]


def test_a_traced_transformer_takes_a_reduced_precision():
    module = torchless.load(SCRIPTS / "encoder.pt", precision="int8")
    inputs, (wanted,) = stored_calls(SCRIPTS / "encoder.pt")[1]
    np.testing.assert_allclose(module.forward(*inputs)[0], wanted, atol=0.1)
    assert module.method_meta()["precision"]["num_layers"] == 1
    assert "MatMulIntegerToFloat" in operator_counts(module)


def test_the_traced_inputs_give_examples():
    examples = torchless.load(SCRIPTS / "encoder.pt").example_inputs()
    assert [(example.dtype, example.shape) for example in examples] == [(np.int64, (2, 5))] * 2


def test_a_call_that_pytorch_refuses_is_refused():
    with pytest.raises(torchless.InvalidArgumentError):
        torchless.load(SCRIPTS / "traced.pt").forward(np.ones((1, 2, 8, 8), np.float32))


def test_source_is_never_executed(tmp_path):
    marker = tmp_path / "ran"
    source = f"  def forward(self, x: Tensor) -> Tensor:\n    return open({str(marker)!r}, 'w')\n"
    with pytest.raises(torchless.LoadError, match="not known to write"):
        torchless.load(with_source(tmp_path, source))
    assert not marker.exists()


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("  def forward(self", "cannot be parsed"),
        ("  def forward(self, x: Tensor):\n    return " + "[" * 500 + "]" * 500, "cannot be parsed"),
        ("  def forward(self, x: Tensor):\n    return self.forward(x)", "more than 64 deep"),
        (
            "".join(f"  def f{n}(self):\n    return (self.f{n + 1}(), self.f{n + 1}())\n" for n in range(40))
            + "  def f40(self):\n    return 1",
            "instructions once calls are inlined",
        ),
    ],
    ids=["cut short", "nested", "recursive", "doubling"],
)
def test_source_that_is_damaged_or_past_a_limit_is_refused(source, message, tmp_path):
    with pytest.raises(torchless.LoadError, match=message):
        torchless.load(with_source(tmp_path, source))
