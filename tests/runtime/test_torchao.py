import pytest

from tests.compiled import operator_counts
from tests.programs import FIXTURES, assert_stored_answers

KERNELS = {
    "int8-weights": "MatMulNBits",
    "int8-dynamic": "MatMulIntegerToFloat",
    "int4-weights": "MatMulNBits",
    "int4-dynamic": "MatMulNBits",
}


@pytest.mark.parametrize("form", ["", "-decomposed"])
@pytest.mark.parametrize("name", KERNELS)
def test_quantised_weights_stay_integers_and_give_pytorchs_answers(name, form):
    module = assert_stored_answers(FIXTURES / f"torchao/{name}{form}.pt2")
    assert "warnings" not in module.method_meta()
    assert module.method_meta()["batchable"]
    assert KERNELS[name] in operator_counts(module)
