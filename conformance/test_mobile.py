"""Mobile files against PyTorch's lite interpreter. This wheel has no XNNPACK, so `prepacked::` is left to tests/."""

import io
import zipfile
from importlib import resources

import numpy as np
import pytest
import torch
from torch import nn, randn
from torch.ao import quantization
from torch.jit.mobile import _backport_for_mobile, _load_for_lite_interpreter
from torch.utils import _pytree as pytree
from torch.utils import bundled_inputs

import torchless
from conformance import mobile_models as models
from conformance.exporting import assert_same, copied, to_values
from scripts import list_schemas

LENGTHS = torch.tensor([3, 5, 3])
CASES = {
    "convolutional": (models.Convolutional, lambda: [(randn(2, 3, 8, 8),), (randn(1, 3, 6, 10),)]),
    "resizing": (models.Resizing, lambda: [(randn(1, 2, 7, 6),)]),
    "recurrent": (models.Recurrent, lambda: [(randn(2, 5, 8),), (randn(1, 3, 8),)]),
    "attending": (models.Attending, lambda: [(randn(3, 6, 8), LENGTHS)]),
    "aliasing": (models.Aliasing, lambda: [(randn(3, 4),), (randn(3, 4),)]),
    "scalars": (
        models.Scalars,
        lambda: [(randn(2, 3), 3, 2.5, "A bc É\u00a0ßc"), (randn(2, 3), -7, -0.1, "c", randn(2))],
    ),
    "decoding": (models.Decoding, lambda: [(1, 6), (4, 3)]),
    "restoring": (models.Restoring, lambda: [(randn(2, 4),)]),
}


@pytest.fixture(autouse=True)
def _like_a_phone():
    engine, torch.backends.quantized.engine = torch.backends.quantized.engine, "qnnpack"
    with torch.no_grad():
        yield
    torch.backends.quantized.engine = engine


def saved(script, folder, version=8):
    path = folder / "model.ptl"
    script._save_for_lite_interpreter(str(path), _use_flatbuffer=version == 9)
    if version < 8:
        newest, path = path, folder / "older.ptl"
        assert _backport_for_mobile(str(newest), str(path), version)
    return path


def assert_runs_alike(path, calls, compare=assert_same):
    oracle, module = _load_for_lite_interpreter(str(path)), torchless.load(path, threads=1)
    for inputs in calls:
        want = to_values(pytree.tree_leaves(oracle(*copied(inputs))))
        compare(module.forward(*to_values(inputs)), want)
    return module


@pytest.mark.parametrize("version", [4, 5, 6, 7, 8, 9])
@pytest.mark.parametrize("name", ["convolutional", "recurrent", "scalars"])
def test_each_bytecode_version(name, version, tmp_path):
    model, calls = CASES[name]
    assert_runs_alike(saved(torch.jit.script(model().eval()), tmp_path, version), calls())


@pytest.mark.parametrize("version", [5, 8])
@pytest.mark.parametrize("name", ["resizing", "attending", "aliasing", "decoding", "restoring"])
def test_scripted(name, version, tmp_path):
    model, calls = CASES[name]
    assert_runs_alike(saved(torch.jit.script(model().eval()), tmp_path, version), calls())


@pytest.mark.parametrize("name", ["convolutional", "recurrent", "attending"])
def test_a_trace_is_one_graph_however_it_reads_sizes(name, tmp_path):
    model, calls = CASES[name]
    model, inputs = model().eval(), calls()[0]
    model = model.layer if name == "attending" else model
    with torch.enable_grad():  # which keeps attention off its fast path
        script = torch.jit.freeze(torch.jit.trace(model, inputs[:1], check_trace=False))
    assert_runs_alike(saved(script, tmp_path), [inputs[:1]])
    segments = [path.read_bytes() for path in tmp_path.glob("cache/*/segment-*.onnx")]  # those of constants
    assert not any(op in graph for graph in segments for op in (b"Conv", b"Gemm", b"MatMul", b"LSTM", b"GRU"))


def test_packed_sequences(tmp_path):
    """The lite interpreter of this release cannot load their type, so the module itself is the oracle."""
    model, inputs = models.Packed().eval(), (randn(3, 6, 8), LENGTHS)
    module = torchless.load(saved(torch.jit.script(model), tmp_path))
    assert_same(module.forward(*to_values(inputs)), to_values(model(*inputs)))


def test_embedding_bags(tmp_path):
    path = saved(torch.jit.script(nn.EmbeddingBag(9, 4)), tmp_path)
    assert_runs_alike(path, [(torch.tensor([1, 8, 0, 2]), torch.tensor([0, 3])), (torch.tensor([[1, 8], [2, 2]]),)])


def test_state_carries_over(tmp_path):
    path = saved(torch.jit.script(models.Remembering()), tmp_path)
    assert assert_runs_alike(path, [(randn(3, 4),) for _ in range(3)]).method_meta()["stateful"]


def test_a_write_that_only_strides_could_follow_is_refused(tmp_path):
    def forward(_, x):
        whole = (x * 2).t()
        whole.reshape(-1).add_(1)
        return whole

    script = torch.jit.trace(type("Model", (nn.Module,), {"forward": forward})(), randn(2, 3))
    with pytest.raises(torchless.InvalidArgumentError, match="may share its memory"):
        torchless.load(saved(script, tmp_path)).forward(np.ones((2, 3), np.float32))


def of_operator_version(script, version, folder):
    archive = io.BytesIO(script._save_to_buffer_for_lite_interpreter())
    with zipfile.ZipFile(archive) as source, zipfile.ZipFile(path := folder / "model.ptl", "w") as target:
        for name in source.namelist():
            target.writestr(name, str(version) if name.endswith("/version") else source.read(name))
    return path


def test_old_division_truncates_integers(tmp_path):
    script = torch.jit.trace(type("Model", (nn.Module,), {"forward": lambda _, a, b: a / b})(), (randn(1), randn(1)))
    calls = [(torch.tensor([-7, 7]), torch.tensor([2])), (randn(2), torch.tensor([2]))]
    assert_runs_alike(of_operator_version(script, 3, tmp_path), calls)


def test_old_linspace_logspace_and_gelu(tmp_path):
    assert_runs_alike(of_operator_version(torch.jit.script(models.Upgraded()), 7, tmp_path), [(randn(4),)])


@pytest.mark.parametrize(("version", "per_channel"), [(5, False), (8, False), (8, True), (9, True)])
def test_static_quantization(version, per_channel, tmp_path):
    model, x = models.Quantizable().eval(), randn(2, 3, 8, 8)
    model.qconfig = model.up.qconfig = quantization.default_qconfig
    if per_channel:
        model.qconfig = quantization.default_per_channel_qconfig
    model = quantization.prepare(quantization.fuse_modules(model, ["conv", "relu"]))
    model(x)
    model = quantization.convert(model)
    for layer in model.layers:  # TorchScript takes only a 0-d tensor for a number
        layer.scale, layer.zero_point = (
            torch.as_tensor(value).reshape(()) for value in (layer.scale, layer.zero_point)
        )

    def within_one_level(got, want):
        count = len(want) // 2
        np.testing.assert_allclose(got[count:], want[count:], rtol=1e-6)
        for index, step in enumerate(want[count:]):
            assert got[index].shape == want[index].shape
            levels = abs(got[index] - want[index]) / step
            assert levels.max() < 1.01, index
            assert (levels > 0.01).mean() < 0.1, index

    assert_runs_alike(saved(torch.jit.script(model), tmp_path, version), [(x,)], within_one_level)


@pytest.mark.parametrize("version", [8, 9])
@pytest.mark.parametrize("qconfig", [quantization.default_dynamic_qconfig, quantization.per_channel_dynamic_qconfig])
def test_dynamic_quantization(qconfig, version, tmp_path):
    model = quantization.quantize_dynamic(
        models.Recurrent().eval(), dict.fromkeys((nn.LSTM, nn.GRU, nn.Linear), qconfig)
    )
    assert_runs_alike(saved(torch.jit.script(model), tmp_path, version), [(randn(2, 5, 8),)])


def test_dynamically_quantized_cells(tmp_path):
    model = quantization.quantize_dynamic(models.Decoding().eval(), {nn.GRUCell})
    assert_runs_alike(saved(torch.jit.script(model), tmp_path), [(1, 4)])


def test_half_precision_weights(tmp_path):
    torch.backends.quantized.engine = "fbgemm"  # QNNPACK has none
    model = quantization.quantize_dynamic(models.Recurrent().eval(), dtype=torch.float16)
    assert_runs_alike(saved(torch.jit.script(model), tmp_path), [(randn(2, 5, 8),)])


@pytest.mark.parametrize("layer", [nn.Embedding(9, 4), nn.EmbeddingBag(9, 4, mode="sum")], ids=["rows", "bags"])
def test_quantized_embeddings(layer, tmp_path):
    model = quantization.quantize_dynamic(nn.Sequential(layer), {"0": quantization.float_qparams_weight_only_qconfig})
    assert_runs_alike(saved(torch.jit.script(model), tmp_path), [(torch.tensor([[1, 8, 0], [2, 2, 5]]),)])


def test_bundled_inputs_in_the_old_style(tmp_path):
    script = torch.jit.script(nn.Sequential(nn.ReLU()))
    script.define("def get_all_bundled_inputs(self):\n  return [(torch.full([2], -1.5),), (torch.arange(3),)]\n")
    bundles = torchless.load(saved(script, tmp_path)).bundled_inputs()["forward"]
    assert_same([bundle.inputs[0] for bundle in bundles], [np.full(2, -1.5, np.float32), np.arange(3)])


def test_bundled_scalars_and_compressed_tensors(tmp_path):
    script, inputs = torch.jit.script(models.Scalars()), (torch.ones(40, 8), 3, 0.5, "a", None)
    bundled_inputs.augment_model_with_bundled_inputs(script, [inputs])
    (bundle,) = torchless.load(saved(script, tmp_path)).bundled_inputs()["forward"]
    assert_same(bundle.inputs, to_values(inputs))


def test_the_stored_schemas_are_those_of_this_pytorch(capsys):
    list_schemas.main()
    assert capsys.readouterr().out == resources.files("torchless._formats").joinpath("schemas.txt").read_text()
