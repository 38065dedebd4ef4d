"""TorchScript files against `torch.jit.load`."""

import pytest
import torch
from torch import linalg, nn, randn
from torch.ao import quantization

import torchless
from conformance import mobile_models, script_models
from conformance.case import floats, ints, uniform
from conformance.cases.complex import numbers
from conformance.exporting import Function, assert_same, eager, to_values
from conformance.test_mobile import CASES
from tests.operators.comparing import assert_near


def assert_runs_alike(script, calls, folder, compare=assert_same):
    script.save(folder / "model.pt")
    oracle = torch.jit.load(folder / "model.pt")
    module = torchless.load(folder / "model.pt", threads=1)
    for inputs in calls:
        compare(module.forward(*to_values(inputs)), eager(oracle, inputs))
    return module


@pytest.mark.parametrize("freeze", [False, True], ids=["scripted", "frozen"])
@pytest.mark.parametrize("name", CASES)
def test_scripted_models(name, freeze, tmp_path):
    model, calls = CASES[name]
    script = torch.jit.script(model().eval())
    assert_runs_alike(torch.jit.freeze(script) if freeze else script, calls(), tmp_path)


UNEXPORTABLE = {
    "least squares": (lambda a, b: tuple(linalg.lstsq(a, b, driver="gelsd")), floats(6, 3), floats(6, 2)),
    "complex least squares": (lambda a, b: linalg.lstsq(a, b)[0], numbers(2, 3, 5), numbers(2, 3, 2)),
    "covariance": (lambda x: (x.cov(), x[0].cov(correction=0), x.corrcoef(), x[0].corrcoef()), floats(3, 6)),
    "weighted": (lambda x, f, a: x.cov(fweights=f, aweights=a), floats(3, 6), ints(6, low=1), uniform(6)),
    "histogram": (lambda x: torch.histogramdd(x, [2, 3])[:], floats(9, 2)),
    "empty sort": (lambda x: x.sort()[:], floats(0)),
}


@pytest.mark.parametrize("name", UNEXPORTABLE)
def test_operators_that_only_a_trace_can_hold(name, tmp_path):
    function, *inputs = UNEXPORTABLE[name]
    assert_runs_alike(torch.jit.trace(Function(function), tuple(inputs), check_trace=False), [inputs], tmp_path)


@pytest.mark.parametrize("scale", [1, 1e-4, 0])
def test_dynamic_quantization_for_x86(scale, tmp_path):
    model = quantization.quantize_dynamic(mobile_models.Recurrent().eval())
    assert_runs_alike(torch.jit.script(model), [(randn(2, 5, 8) * scale,)], tmp_path)


def test_static_quantization_for_x86(tmp_path):
    model = nn.Sequential(quantization.QuantStub(), *script_models.classifier(), quantization.DeQuantStub()).eval()
    model.qconfig = quantization.get_default_qconfig("x86")
    observed = quantization.prepare(quantization.fuse_modules(model, ["1", "2", "3"]))
    images = randn(8, 3, 16, 16)
    observed(images)
    assert_runs_alike(torch.jit.trace(quantization.convert(observed), images), [(images,)], tmp_path, assert_near)


def test_a_size_that_broadcasts_where_the_traced_one_did_not(tmp_path):
    script = torch.jit.trace(Function(lambda a, b: (a + b).squeeze().sum(0)), (randn(3, 4), randn(3, 4)))
    shapes = [((3, 4), (3, 4)), ((1, 4), (5, 4)), ((1, 4), (1, 4)), ((2, 1), (2, 3)), ((6,), (2, 6))]
    assert_runs_alike(script, [(randn(a), randn(b)) for a, b in shapes], tmp_path)
