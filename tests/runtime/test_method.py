import numpy as np
import pytest

import torchless
from tests.programs import RUNNABLE, assert_same, calls, load
from torchless import InvalidArgumentError, InvalidStateError


def stepped(method):
    steps = []
    while method.step():
        steps.append(method.last_step)
    return steps


def ready(name):
    _, inputs, outputs = calls(name)[0]
    method = load(name).method("forward")
    method.set_inputs(inputs)
    return method, outputs


@pytest.mark.parametrize("name", [name for name in RUNNABLE if "onnx" not in name])
def test_stepping_gives_pytorchs_answers(name):
    module = load(name)
    for method_name, inputs, outputs in calls(name):
        method = module.method(method_name)
        method.set_inputs(inputs)
        indices = [step.index for step in stepped(method)]
        assert_same(method.get_outputs(), outputs)
        if name != "control-pte":
            assert indices == list(range(method.method_meta().num_instructions()))


def test_stepping_follows_jumps():
    method, _ = ready("control-pte")
    operators = [step.operator for step in stepped(method)]
    assert operators.count("aten::cumsum.out") == 3
    assert {"aten::sin.out", "JumpFalseCall", "MoveCall"} <= set(operators)
    assert "aten::cos.out" not in operators


def test_a_step_shows_its_values():
    method, _ = ready("logarithm-pt2")
    assert method.step()
    assert method.last_step.operator == "aten.sub.Tensor"
    assert_same(method.last_step.inputs + method.last_step.outputs, [np.float32([1, 3]), np.float32([-1, 1])])


def test_state_rules_of_stepping():
    method, outputs = ready("mlp-pte")
    x = method.get_input(0)
    refused_in_mid_run = [method.execute, lambda: method.set_input(x, 0), lambda: method.set_inputs([x])]
    with pytest.raises(InvalidStateError):
        method.reset_execution()
    for _ in range(method.method_meta().num_instructions() - 1):
        assert method.step()
    for call in (*refused_in_mid_run, method.reset_execution, method.get_outputs):
        with pytest.raises(InvalidStateError):
            call()
    assert method.step()
    assert_same(method.get_outputs(), outputs)
    assert (method.step(), method.step()) == (False, False)
    for call in refused_in_mid_run:
        with pytest.raises(InvalidStateError):
            call()
    method.reset_execution()
    method.execute()
    assert_same([method.get_output(0)], outputs)


@pytest.mark.parametrize("name", ["counter-pt2", "counter-pte"])
def test_a_failed_step_stays_put_and_changes_no_state(name):
    module = load(name)
    method = module.method()
    method.set_inputs([np.float32([1, 2]), np.array([9])])
    for _ in range(2):
        with pytest.raises(InvalidArgumentError, match="out of range"):
            stepped(method)
    assert module.get_attribute("total").tolist() == [10, 10]


def test_a_run_sees_its_own_writes_and_never_overwrites_another_calls():
    module, (_, inputs, _) = load("counter-pt2"), calls("counter-pt2")[0]
    method = module.method()
    method.set_inputs([np.float32([1, 2]), np.array([0])])
    method.step()
    assert (method.get_attribute("total").tolist(), module.get_attribute("total").tolist()) == ([11, 12], [10, 10])
    module.forward(*inputs)
    with pytest.raises(InvalidStateError, match="another call"):
        stepped(method)
    assert_same([module.get_attribute("total")], [inputs[0] + 10])


@pytest.mark.parametrize(
    ("value", "index", "code"),
    [
        (np.ones(2, np.float64), 0, "InvalidArgument"),
        (np.ones(3, np.float32), 0, "NotSupported"),
        (3, 0, "InvalidArgument"),
        (4, 1, "InvalidArgument"),
        (1, 2, "InvalidArgument"),
        (3, 6, "InvalidArgument"),
        ("flip", -1, "InvalidArgument"),
    ],
)
def test_set_input_has_executorchs_codes(value, index, code):
    with pytest.raises(torchless.Error) as caught:
        load("scalars-pte").method().set_input(value, index)
    assert caught.value.code == code


def test_a_double_may_be_near_its_traced_value():
    method, outputs = ready("scalars-pte")
    method.set_input(0.75005, 2)
    method.execute()
    assert_same(method.get_outputs(), outputs)


def test_execute_needs_every_input():
    with pytest.raises(InvalidArgumentError, match=r"input 0 .* has not been set"):
        load("mlp-pte").method().execute()


def test_inputs_can_be_filled_in_place():
    method, (_, inputs, outputs) = load("cnn-pte").method(), calls("cnn-pte")[0]
    method.get_inputs()[0][...] = inputs[0]
    method.execute()
    assert_same(method.get_outputs(), outputs)


def test_a_planned_input_is_copied_and_an_unplanned_one_is_shared():
    x = np.ones((2, 3), np.float32)
    for name, is_shared in (("mlp-pte", False), ("mlp-unplanned", True)):
        method = load(name).method()
        method.set_input(x, 0)
        assert np.shares_memory(method.get_input(0), x) == is_shared


@pytest.mark.parametrize("name", ["mlp-unplanned", "mlp-pt2"])
@pytest.mark.parametrize("run", [torchless.Method.execute, stepped])
def test_an_output_lands_in_the_callers_buffer(name, run):
    (method, outputs), buffer = ready(name), np.zeros((8, 2), np.float32)
    method.set_output_buffer(buffer, 0)
    run(method)
    assert_same([buffer[:2], method.get_output(0)], outputs * 2)
    assert np.shares_memory(method.get_output(0), buffer)


@pytest.mark.parametrize(
    ("name", "buffer", "index", "error"),
    [
        ("mlp-pte", np.zeros(16, np.float32), 0, InvalidStateError),
        ("mlp-unplanned", np.zeros(15, np.float32), 0, InvalidArgumentError),
        ("mlp-unplanned", np.zeros(16, np.int32), 0, InvalidArgumentError),
        ("mlp-unplanned", np.zeros(32, np.float32)[::2], 0, InvalidArgumentError),
        ("mlp-unplanned", np.zeros(16, np.float32), 1, InvalidArgumentError),
        ("scalars-pte", np.zeros(16, np.float32), 1, InvalidArgumentError),
    ],
)
def test_unfit_output_buffers_are_refused(name, buffer, index, error):
    with pytest.raises(error):
        load(name).method().set_output_buffer(buffer, index)


def test_method_meta_answers_executorchs_calls():
    meta = load("mlp-xnnpack").method_meta()
    assert (meta.name(), meta.num_inputs(), meta.num_outputs(), meta.num_attributes()) == ("forward", 1, 1, 0)
    assert (meta.input_tag(0), meta.output_tag(0), meta.output_tensor_meta(0)["nbytes"]) == ("Tensor", "Tensor", 64)
    assert (meta.num_backends(), meta.get_backend_name(0)) == (1, "XnnpackBackend")
    assert (meta.uses_backend("XnnpackBackend"), meta.uses_backend("Xnnpack")) == (True, False)
    assert meta.num_memory_planned_buffers() == 1
    assert meta.memory_planned_buffer_size(0) >= 96 + 64
    assert load("counter-pte").method_meta().attribute_tensor_meta(0)["name"] in ("total", "table")
    for call in (meta.input_tag, meta.memory_planned_buffer_size, load("scalars-pte").method_meta().input_tensor_meta):
        with pytest.raises(InvalidArgumentError):
            call(1)


def test_onnx_has_nothing_to_step_through():
    method, _ = ready("mlp-onnx")
    with pytest.raises(torchless.Error, match="no instructions"):
        method.step()
