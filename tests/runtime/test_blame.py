"""A failure is put down to the file, the inputs, the machine or torchless, whichever caused it."""

import logging
from dataclasses import replace

import numpy as np
import onnx
import pytest
from onnx import helper

import torchless
from tests.graphs import expanding, model
from tests.programs import FIXTURES, RUNNABLE, arguments, assert_same, calls, load, program
from torchless._api.compilers import job_runner
from torchless._compiler import fusions
from torchless._compiler.lowering import lowerer
from torchless._compiler.lowering.misuse import misuse
from torchless._core.errors import InvalidProgramError
from torchless._engine.jobs import TryOut
from torchless._engine.runner import Runner
from torchless._engine.session import Session
from torchless._engine.target import Target
from torchless._ops import LOWERINGS
from torchless._trace import Builder

BUGS = [AttributeError, IndexError, KeyError, TypeError, ValueError, ZeroDivisionError, AssertionError]


def raising(bug):
    def function(*_, **__):
        raise bug("planted")

    return function


def plant_in_lowering(monkeypatch, op, bug):
    broken = replace(LOWERINGS[op], function=raising(bug))
    vars(broken).update(parameters=LOWERINGS[op].parameters)
    monkeypatch.setitem(LOWERINGS, op, broken)


def assert_internal(error, caplog):
    assert error.code == "Internal"
    assert not isinstance(error, torchless.InvalidArgumentError)
    assert "a bug in torchless" in str(error)
    assert "Traceback" not in str(error)
    assert "Traceback" in caplog.text


@pytest.mark.parametrize("bug", BUGS)
@pytest.mark.parametrize(
    ("path", "place"),
    [
        ("mlp-pt2/model.pt2", "_formats.pt2.graph.tensor_type"),
        ("mlp-pt2/model.pt2", "_formats.torch_save.strided"),  # which a pickle calls
        ("mlp-pt2/model.pt2", "_graph.functionalize._Rewriter.rewrite"),
        ("mlp-pte/model.pte", "_formats.pte.plan._tensor"),
        ("mlp-xnnpack/model.pte", "_formats.xnnpack.nodes._fields"),
        ("mobile/counter.ptl", "_formats.ptl.zipped._function"),
        ("torchscript/traced.pt", "_formats.torchscript.library._class"),
        ("mobile/counter-flatbuffer.ptl", "_formats.ptl.flat.strided"),
        ("mlp-onnx/model.onnx", "_compiler.front_ends.onnx_file._nbytes"),
    ],
)
def test_a_bug_in_a_reader_is_not_damage(path, place, bug, monkeypatch, caplog):
    monkeypatch.setattr(f"torchless.{place}", raising(bug))
    with pytest.raises(torchless.LoadError) as failed:
        torchless.inspect(FIXTURES / path)
    assert_internal(failed.value, caplog)


@pytest.mark.parametrize("bug", BUGS)
def test_a_bug_in_a_lowering_is_not_a_missing_operator(bug, monkeypatch, caplog, empty_cache):
    plant_in_lowering(monkeypatch, "aten.linear.default", bug)
    with pytest.raises(torchless.LoadError, match=r"lowering aten\.linear") as failed:
        load("mlp-pt2")
    assert_internal(failed.value, caplog)


def test_a_bug_in_a_fusion_is_logged_and_costs_only_the_fusion(monkeypatch, caplog, empty_cache):
    monkeypatch.setattr(fusions, "_RECOGNISERS", [("gelu", raising(IndexError))])
    method, inputs, outputs = calls("mlp-pt2")[0]
    assert_same(load("mlp-pt2").run(method, *inputs), outputs)
    assert "planted" in caplog.text


@pytest.mark.parametrize("name", [name for name in RUNNABLE if "onnx" not in name])
def test_no_call_in_a_real_export_counts_as_misuse(name, monkeypatch):
    """If one did, a bug in that lowering would be blamed on the file."""
    call_lowering = lowerer.call_lowering
    problems = []

    def judged(op, lowering, args, kwargs):
        problems.append((op, misuse(op, lowering, lowering.bind(args, kwargs))))
        return call_lowering(op, lowering, args, kwargs)

    monkeypatch.setattr(lowerer, "call_lowering", judged)
    torchless.inspect(program(name), **arguments(name))
    assert problems
    assert [(op, problem) for op, problem in problems if problem] == []


@pytest.mark.parametrize(
    ("op", "args", "message"),
    [
        ("aten.linear.default", [(2, 3)], "weight is missing"),
        ("aten.softmax.int", [(2, 3), "last"], "dim cannot be 'last'"),
        ("aten.conv2d.default", [(4,), (2, 1, 3, 3)], "input cannot have 1 dimensions"),
        ("aten.max_pool2d.default", [(1, 1, 4, 4), [2, 2], [0, 2]], "must be positive"),
        ("aten.transpose.int", [(2, 3), 0, 9], "out of range"),
        ("aten.cat.default", [[]], "must not be empty"),
    ],
)
def test_arguments_that_pytorch_would_refuse_are_the_files_fault(op, args, message):
    """A tuple stands for a tensor of that shape."""
    with Builder() as builder:
        given = [builder.input(np.dtype("f"), list(item)) if isinstance(item, tuple) else item for item in args]
        with pytest.raises(InvalidProgramError, match=message):
            lowerer.call_lowering(op, LOWERINGS[op], given, {})


def test_a_lowering_with_no_answer_for_an_empty_tensor_refuses_it():
    op = "aten._scaled_dot_product_flash_attention_for_cpu.default"
    with Builder() as builder, pytest.raises(torchless.LoadError, match="cannot take an empty tensor"):
        lowerer.call_lowering(op, LOWERINGS[op], [builder.input(np.dtype("f"), [2, 0, 3, 8])] * 3, {})


def test_the_traceback_of_a_bug_in_the_compilers_child_is_logged_by_the_parent(caplog):
    with torchless.Compiler() as compiler, pytest.raises(torchless.LoadError) as failed:
        job_runner(compiler).run(TryOut(None, None))
    assert_internal(failed.value, caplog)
    assert [record.levelno for record in caplog.records] == [logging.ERROR]


def test_a_bug_in_a_call_is_not_the_inputs_fault(monkeypatch, caplog):
    module = load("mlp-pt2")
    monkeypatch.setattr(Runner, "run", raising(KeyError))
    with pytest.raises(torchless.Error) as failed:
        module.forward(*module.example_inputs())
    assert_internal(failed.value, caplog)


def without_a_kernel(path):
    """A graph that says it is ours. onnxruntime has no Hardmax for float64."""
    double = onnx.TensorProto.DOUBLE
    proto = model([helper.make_node("Hardmax", ["x"], ["y"])], {"x": (double, [2])}, result_type=double)
    proto.producer_name = "torchless"
    onnx.save(proto, path)
    return path


def test_a_graph_that_onnxruntime_rejects_is_its_makers_fault(tmp_path, caplog):
    path = without_a_kernel(tmp_path / "model.onnx")
    with pytest.raises(torchless.LoadError, match="Hardmax") as refused:
        torchless.load(path)
    assert (refused.value.code, caplog.text) == ("NotSupported", "")
    with pytest.raises(torchless.LoadError) as failed:
        Session(path, Target.of(None, 1))
    assert_internal(failed.value, caplog)


def test_a_feed_that_does_not_fit_our_own_graph_is_our_fault(caplog):
    runner = load("mlp-pt2")._executable.runners["forward"]
    with pytest.raises(torchless.Error) as failed:
        runner.session.run(runner.graph.outputs, {runner.graph.inputs[0]: np.zeros(1, np.int8)})
    assert_internal(failed.value, caplog)


def test_running_out_of_memory_is_not_the_inputs_fault(tmp_path):
    onnx.save(expanding(), tmp_path / "model.onnx")
    module = torchless.load(tmp_path / "model.onnx")
    one = np.ones(1, np.float32)
    with pytest.raises(torchless.Error) as failed:
        module.forward(one, np.array([2**30, 2**30]))
    assert failed.value.code == "MemoryAllocationFailed"
    assert not isinstance(failed.value, torchless.InvalidArgumentError | torchless.TooLargeError)
    with pytest.raises(torchless.InvalidArgumentError):
        module.forward(one, np.array([-3, 1]))
    assert module.forward(one, np.array([2, 3]))[0].shape == (2, 3)
