"""int8 with scales that the samples fix: convolutions, and products with smoothing."""

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper

import torchless
from tests.programs import FIXTURES, load
from tests.runtime.test_precision import chain, cosine, noise
from torchless._compiler.tuning.int8.levels import levels_of, scales_of

pytestmark = pytest.mark.usefixtures("empty_cache")


def network(path, nodes, weights, rank=4, opset=21):
    """`nodes` are `(operator, inputs, result, attributes)`, from `x`, which has 8 channels, to `y`."""
    sizes = ["batch", 8, *(f"size{axis}" for axis in range(rank - 2))]
    graph = helper.make_graph(
        [helper.make_node(op, inputs.split(), [result], **attributes) for op, inputs, result, attributes in nodes],
        "network",
        [helper.make_tensor_value_info("x", onnx.TensorProto.FLOAT, sizes)],
        [helper.make_tensor_value_info("y", onnx.TensorProto.FLOAT, [None] * rank)],
        [numpy_helper.from_array(np.asarray(array, np.float32), name) for name, array in weights.items()],
    )
    onnx.save(helper.make_model(graph, ir_version=10, opset_imports=[helper.make_opsetid("", opset)]), path)
    return path


def residual(path, opset=21):
    same = {"pads": [1] * 4}
    nodes = [
        ("Conv", "x w1 b1", "c1", same),
        ("Relu", "c1", "r1", {}),
        ("MaxPool", "r1", "p", {"kernel_shape": [3, 3], "strides": [2, 2], "ceil_mode": 1, **same}),
        ("Conv", "p w2", "c2", {"group": 16, **same}),
        ("Clip", "c2 zero six", "r2", {}),
        ("Conv", "r2 w3 b1", "c3", {}),
        ("Add", "c3 p", "sum", {}),
        ("Relu", "sum", "y", {}),
    ]
    loudness = np.geomspace(0.3, 3, 16)[:, None, None, None]
    weights = {"w1": noise(16, 8, 3, 3) * loudness / 8, "w2": noise(16, 1, 3, 3) / 2, "w3": noise(16, 16, 1, 1) / 4}
    return network(path, nodes, weights | {"b1": noise(16), "zero": 0, "six": 6}, opset=opset)


def calibrated(path, *shape, **options):
    samples = {"forward": [torchless.Bundle([noise(2, *shape, seed=seed)]) for seed in range(8)]}
    return torchless.load(path, precision="int8", samples=samples, **options)


def operators(module, x):
    return [event["name"] for event in module.profile(inputs=[x])["traceEvents"] if event["cat"] == "operator"]


@pytest.mark.parametrize("opset", [11, 13, 21])
def test_a_network_stays_in_integers_from_layer_to_layer(tmp_path, opset):
    path = residual(tmp_path / "m.onnx", opset)
    module = calibrated(path, 8, 48, 48)
    report = module.method_meta()["precision"]
    assert (report["num_layers"], report["num_calibrated"], report["why_uncalibrated"]) == (3, 3, None)
    for shape in [(1, 8, 48, 48), (3, 8, 17, 30), (1, 8, 1, 1)]:
        x = noise(*shape, seed=99)
        assert cosine(module.forward(x)[0], torchless.load(path).forward(x)[0]) > 0.998
    if opset > 11:  # before that, a pooling takes no integers
        ran = operators(module, x)
        assert [ran.count(name) for name in ("QuantizeLinear", "QLinearAdd", "DequantizeLinear")] == [1, 1, 1]


@pytest.mark.parametrize(
    ("shape", "attributes"),
    [
        ((12, 8, 5), {"strides": [2]}),
        ((12, 4, 3, 2), {"group": 2, "dilations": [2, 3], "pads": [0, 1, 2, 3]}),
        ((16, 1, 3, 3), {"group": 8}),
        ((7, 8, 3, 3), {"auto_pad": "SAME_UPPER", "strides": [2, 1]}),
        ((6, 8, 2, 3, 2), {}),
    ],
)
def test_every_kind_of_convolution(tmp_path, shape, attributes):
    weights = {"w": noise(*shape), "b": noise(shape[0])}
    path = network(tmp_path / "m.onnx", [("Conv", "x w b", "y", attributes)], weights, len(shape))
    sizes = [8, *{3: [700], 4: [25, 26], 5: [8, 9, 10]}[len(shape)]]
    module = calibrated(path, *sizes)
    x = noise(1, *sizes, seed=99)
    assert module.method_meta()["precision"]["num_calibrated"] == 1
    assert 0.999 < cosine(module.forward(x)[0], torchless.load(path).forward(x)[0]) < 1


@pytest.mark.parametrize(("inputs", "groups", "side"), [(8, 1, 1), (8, 1, 3), (4, 2, 3), (1, 8, 3), (1, 8, 5)])
def test_the_largest_sums_of_a_convolution_do_not_saturate(tmp_path, inputs, groups, side):
    weight = np.ones((8, inputs, side, side)) * np.array([1, -1] * 4)[:, None, None, None]
    path = network(tmp_path / "m.onnx", [("Conv", "x w", "y", {"group": groups})], {"w": weight})
    x = np.ones((1, 8, 9, 9), np.float32)
    module = torchless.load(path, precision="int8", samples={"forward": [torchless.Bundle([x])]}, min_similarity=0)
    assert module.method_meta()["precision"]["num_calibrated"] == 1
    np.testing.assert_allclose(module.forward(x)[0], torchless.load(path).forward(x)[0], rtol=0.02)


def test_making_up_for_errors_keeps_neighbours_within_16_bits_and_lessens_the_error():
    rows = noise(4000, 1) + noise(4000, 130, seed=1) / 5
    weight = np.abs(noise(130, 300, seed=2))
    scales = scales_of(weight)
    plain, spread = (levels_of(weight, scales, covariance) for covariance in (None, np.cov(rows.T)))
    assert np.abs(spread[::2].astype(int) + spread[1::2]).max() <= 128
    errors = [np.linalg.norm(rows @ (levels * scales - weight)) for levels in (plain, spread)]
    assert errors[1] < errors[0] / 2


def test_a_call_past_the_samples_range_runs_in_float32_and_changes_no_neighbour(tmp_path):
    path = residual(tmp_path / "m.onnx")
    module = calibrated(path, 8, 48, 48)
    exact = torchless.load(path)
    x = noise(1, 8, 48, 48, seed=99)
    with_nan = x.copy()
    with_nan[0, 0, 0, 0] = np.nan
    low, high = module.method_meta()["precision"]["input_limits"]["x"]
    assert low < x.min() < x.max() < high
    for odd in (x * 255, with_nan):
        np.testing.assert_array_equal(module.forward(odd)[0], exact.forward(odd)[0])
        first, _, last = module.run_batch("forward", [[x], [odd], [x]], max_rows=8)
        np.testing.assert_array_equal([first[0], last[0]], [module.forward(x)[0]] * 2)
    module.sleep()
    np.testing.assert_array_equal(module.forward(x * 255)[0], exact.forward(x * 255)[0])


def test_noise_that_the_user_did_not_give_calibrates_nothing(tmp_path):
    for module, words in [
        (torchless.load(residual(tmp_path / "m.onnx"), precision="int8"), "no samples"),
        (load("mlp-pt2", precision="int8"), "example is noise"),
    ]:
        report = module.method_meta()["precision"]
        assert (report["num_calibrated"], words in report["why_uncalibrated"]) == (0, True)


def test_a_method_that_reshapes_its_output_is_calibrated():
    path = FIXTURES / "decoders/uncached/model.pt2"
    *calls, last = ([ids, np.ones_like(ids)] for ids in np.random.default_rng(0).integers(0, 32, (9, 1, 16)))
    samples = {"forward": [torchless.Bundle(call) for call in calls]}
    module = torchless.load(path, precision="int8", samples=samples)
    assert module.method_meta()["precision"]["num_calibrated"] > 0
    assert "input_ids" not in module.method_meta()["precision"]["input_limits"]
    assert cosine(module.forward(*last)[0], torchless.load(path).forward(*last)[0]) > 0.99


def test_convolutions_that_int8_would_spoil_stay_in_float(tmp_path):
    first = noise(16, 8, 1, 1)
    twice = np.concatenate([first, first + noise(16, 8, 1, 1, seed=1) / 1000])
    difference = np.concatenate([np.eye(16), -np.eye(16)], axis=1)[:, :, None, None]
    nodes = [("Conv", "x w1", "h", {}), ("Conv", "h w2", "y", {})]
    path = network(tmp_path / "m.onnx", nodes, {"w1": twice, "w2": difference})
    module = calibrated(path, 8, 24, 24)
    assert len(module.method_meta()["precision"]["float_layers"]) == 2
    x = noise(1, 8, 24, 24, seed=99)
    assert cosine(module.forward(x)[0], torchless.load(path).forward(x)[0]) > 0.9999


def test_a_product_with_a_loud_channel_gets_a_fixed_scale_by_smoothing(tmp_path):
    loud, weight = noise(64, 64, seed=1), noise(64, 64, seed=2)
    loud[:, 0] *= 100
    weight[0] /= 100
    path = chain(tmp_path / "m.onnx", [loud, weight])
    module = calibrated(path, 40, 64)
    x = noise(3, 20, 64, seed=99)
    (found,) = module.forward(x)
    assert module.method_meta()["precision"]["num_calibrated"] > 0
    assert cosine(found, x @ loud @ weight) > 0.999
    np.testing.assert_array_equal(found[:1, :5], module.forward(x[:1, :5])[0])


def test_channels_that_slept_through_the_samples_keep_their_weights(tmp_path):
    weight = noise(64, 64, seed=1)
    path = network(tmp_path / "m.onnx", [("Relu", "x", "h", {}), ("MatMul", "h w", "y", {})], {"w": weight}, rank=3)
    signs = np.where(np.arange(64) < 16, 1, -1).astype(np.float32)
    samples = [torchless.Bundle([np.abs(noise(10, 8, 64, seed=seed)) * signs]) for seed in range(8)]
    module = torchless.load(path, precision="int8", samples={"forward": samples})
    x = noise(10, 8, 64, seed=99).clip(-3, 3)
    assert module.method_meta()["precision"]["num_calibrated"] == 1
    assert 0.999 < cosine(module.forward(x)[0], x.clip(0) @ weight) < 1 - 1e-6


def test_inputs_unlike_the_samples_run_in_float32_and_can_be_profiled(tmp_path):
    path = residual(tmp_path / "m.onnx")
    loudness = np.float32([100, *[1] * 7])[:, None, None]
    arrays = [noise(2, 8, 24, 24, seed=seed) * loudness for seed in range(8)]
    samples = {"forward": [torchless.Bundle([array]) for array in arrays]}
    module = torchless.load(path, precision="int8", samples=samples, min_similarity=0)
    usual = noise(1, 8, 24, 24, seed=99) * loudness
    one_loud_feature = usual.copy()
    one_loud_feature[:, 1] *= 10
    assert "QLinearConv" in operators(module, usual)
    for odd in (one_loud_feature, usual / 100):
        np.testing.assert_array_equal(module.forward(odd)[0], torchless.load(path).forward(odd)[0])
        assert "QLinearConv" not in operators(module, odd)


def test_integers_that_stand_for_a_sound_have_limits_too(tmp_path):
    path = residual(tmp_path / "m.onnx")
    model = onnx.load(path)
    model.graph.input[0].name = "sound"
    model.graph.input[0].type.tensor_type.elem_type = onnx.TensorProto.INT16
    model.graph.node.insert(0, helper.make_node("Cast", ["sound"], ["x"], to=onnx.TensorProto.FLOAT))
    onnx.save(model, path)
    *arrays, last = ((noise(2, 8, 24, 24, seed=seed) * 1000).astype(np.int16) for seed in range(9))
    module = torchless.load(path, precision="int8", samples={"forward": [torchless.Bundle([x]) for x in arrays]})
    assert module.method_meta()["precision"]["num_calibrated"] == 3
    np.testing.assert_array_equal(module.forward(last * 5)[0], torchless.load(path).forward(last * 5)[0])
