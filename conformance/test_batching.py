"""Which exports are batchable, and that joined calls get what PyTorch gives each of them alone."""

import numpy as np
import pytest
import torch
import torch.nn.functional as F
import transformers
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from torch import nn
from torch.export import Dim
from torchao.quantization import Int8DynamicActivationIntxWeightConfig, quantize_
from torchao.quantization.granularity import PerGroup

import torchless
from conformance.case import floats, ints
from conformance.exporting import assert_same, eager, export, save_pt2, save_pte, to_values
from conformance.runtime import Model

QUANTIZED = torch.ops.quantized_decomposed
ROWS, LENGTH = Dim("rows", max=16), Dim("length", max=24)
SMALL = {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 8}


def vectors(rows):
    return [floats(rows, 6)]


def sequences(rows):
    return [floats(rows, 5, 6)]


def images(rows):
    return [floats(rows, 4, 8, 8)]


def text(rows):
    return [ints(rows, 7, low=1, high=50), (torch.arange(7) < ints(rows, 1, low=2, high=8)).long()]


def layers(*members):
    return lambda: nn.Sequential(*members).eval()


def using(function, **members):
    return lambda: Model(function, **members)


def pretrained(kind, **options):
    def build():
        model = getattr(transformers, kind)
        config = model.config_class(**SMALL, pad_token_id=0, use_cache=False, **options)
        return Model(lambda self, ids, mask: self.model(ids, attention_mask=mask)[0], model=model(config))

    return build


def mean_pooled(self, ids, mask):
    hidden = self.encoder(self.table(ids), src_key_padding_mask=mask == 0)
    return F.normalize((hidden * mask[..., None]).sum(1) / mask.sum(1, keepdim=True))


def encoder():
    return nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)


MODELS = {
    "mlp": (layers(nn.Linear(6, 9), nn.BatchNorm1d(9), nn.GELU(), nn.Linear(9, 3), nn.LogSoftmax(1)), vectors),
    "cnn": (
        layers(nn.MaxPool2d(2), nn.Conv2d(4, 6, 3), nn.ReLU(), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(6, 2)),
        images,
    ),
    "upsampling": (
        layers(nn.GroupNorm(2, 4), nn.Upsample(scale_factor=2, mode="bilinear"), nn.ConvTranspose2d(4, 4, 2)),
        images,
    ),
    "encoder": (using(mean_pooled, table=nn.Embedding(50, 8), encoder=encoder()), text),
    "bert": (pretrained("BertForSequenceClassification"), text),
    "llama": (pretrained("LlamaForSequenceClassification", num_key_value_heads=1), text),
}
MORE_MODELS = {
    "lstm": (
        using(lambda self, x: self.rnn(x)[0], rnn=nn.LSTM(6, 4, 2, batch_first=True, bidirectional=True)),
        sequences,
    ),
    "gru": (using(lambda self, x: self.rnn(x)[1][-1], rnn=nn.GRU(6, 4, batch_first=True)), sequences),
    "roberta": (pretrained("RobertaModel"), text),
    "distilbert": (pretrained("DistilBertModel"), text),
    "mpnet": (pretrained("MPNetModel"), text),
    "gpt2": (pretrained("GPT2LMHeadModel"), text),
    "t5": (pretrained("T5EncoderModel", d_kv=4, d_ff=8), text),
    "clip": (pretrained("CLIPTextModelWithProjection"), text),
}
ROW_BY_ROW = {
    "softmax": lambda x: x.softmax(1),
    "statistics": lambda x: (x - x.mean((1, 2), keepdim=True)) / x.std((1, 2), keepdim=True),
    "cumsum": lambda x: x.cumsum(1),
    "sort": lambda x: x.sort(1),
    "flip": lambda x: x.flip(1).roll(1, 2),
    "gram": lambda x: x @ x.mT,
    "einsum": lambda x: torch.einsum("bij,bkj->bik", x, x),
    "by-length": lambda x: x / x.shape[1] + torch.arange(6),
    "own-pick": lambda x: x[torch.arange(x.shape[0]), x[..., 0].argmax(1)],
    "class-token": lambda x: torch.cat([torch.ones(1, 1, 6).repeat(x.shape[0], 1, 1), x], 1),
    "tokens-first": lambda x: x.transpose(0, 1).reshape(-1, 6).softmax(1).view(5, -1, 6).transpose(0, 1),
    "written": lambda x: x.slice_scatter(x[:, :2] * 2, 1, 1, 3),
    "resized": lambda x: F.interpolate(x[:, None], (7, 9), mode="bilinear", align_corners=True),
    "constant": lambda x: (torch.ones(x.shape[0], 2), x.shape[1]),
}
MIXING = {
    "softmax": lambda x: x.softmax(0),
    "mean": lambda x: x - x.mean(0),
    "maximum": lambda x: x / x.abs().max(),
    "cumsum": lambda x: x.cumsum(0),
    "cummax": lambda x: x.cummax(0)[0],
    "sort": lambda x: x.sort(0)[0],
    "flip": lambda x: x.flip(0),
    "roll": lambda x: x.roll(1, 0),
    "flat-roll": lambda x: x.roll(1),
    "gram": lambda x: x.flatten(1) @ x.flatten(1).T,
    "attention": lambda x: F.scaled_dot_product_attention(*[x.transpose(0, 1)[None]] * 3)[0].transpose(0, 1),
    "batch-norm": lambda x: F.batch_norm(x, None, None, training=True),
    "unbatched-pool": lambda x: F.avg_pool2d(x.transpose(0, 1), 3, 1, 1).transpose(0, 1),
    "by-count": lambda x: x / x.shape[0],
    "count": lambda x: (x + 1, x.shape[0]),
    "filled-with-count": lambda x: torch.full_like(x, x.shape[0]),
    "position": lambda x: x + torch.arange(x.shape[0])[:, None, None],
    "position-table": lambda x: x + torch.linspace(0, 1, 16)[: x.shape[0], None, None],
    "first": lambda x: x - x[0],
    "last": lambda x: x * x[-1:],
    "neighbour": lambda x: x[torch.arange(x.shape[0]) - 1],
    "chosen-by-data": lambda x: x[(x[:, 0, 0] > 99).long()],
    "triangle": lambda x: x[:, 0].tril(),
    "reinterpreted": lambda x: x.transpose(0, 1).contiguous().flatten().view(-1, 5, 6),
    "quantised": lambda x: (x / (x.amax() - x.amin()) * 255).round(),
    "branch": lambda x: torch.cond(torch.ones_like(x).sum() > 100, torch.sin, torch.cos, (x,)),
    "selected": lambda x: x[x[:, 0, 0] > x[:, 0, 0].mean()] - x.mean(),
    "one-output-of-two": lambda x: (x.relu(), x + x.sum()),
    "random": lambda x: x + torch.rand_like(x),
}


def loaded(function, make, kind, folder):
    inputs = make(3)
    dynamic = [{0: ROWS, 1: LENGTH} if make is text else {0: ROWS}] * len(inputs)
    program = export(function, tuple(inputs), dynamic)
    if kind == "pt2":
        return torchless.load(save_pt2(program, folder / "model.pt2"), threads=1)
    partitioner = XnnpackPartitioner() if kind == "xnnpack" else None
    return torchless.load(save_pte(program, folder / "model.pte", partitioner), threads=1)


def assert_joins(module, function, make):
    assert module.method_meta()["batchable"]
    calls = [make(rows) for rows in (1, 3, 1, 2)]
    for call, outputs in zip(calls, module.run_batch("forward", [*map(to_values, calls)], max_rows=16), strict=True):
        assert_same(outputs, eager(function, call))


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        *((name, kind) for name in MODELS for kind in ("pt2", "pte", "xnnpack")),
        *((name, "pt2") for name in MORE_MODELS),
    ],
)
def test_models_are_batchable(name, kind, tmp_path):
    build, make = (MODELS | MORE_MODELS)[name]
    model = build()
    assert_joins(loaded(model, make, kind, tmp_path), model, make)


@pytest.mark.parametrize("name", ROW_BY_ROW)
def test_work_within_rows_is_batchable(name, tmp_path):
    assert_joins(loaded(ROW_BY_ROW[name], sequences, "pt2", tmp_path), ROW_BY_ROW[name], sequences)


@pytest.mark.parametrize("name", MIXING)
def test_work_across_rows_is_not(name, tmp_path):
    function, (x,) = MIXING[name], sequences(6)
    x[0] *= 3  # so that the largest value is outside the part
    whole, part = (eager(function, [rows])[-1] for rows in (x, x[1:4]))
    with pytest.raises(AssertionError):  # PyTorch shows that it does mix them
        assert_same([whole if isinstance(whole, int) else whole[1:4]], [part])
    assert not loaded(function, sequences, "pt2", tmp_path).method_meta()["batchable"]


def test_rounding_each_token_is_batchable(tmp_path):
    model = nn.Sequential(nn.Linear(6, 64), nn.Linear(64, 8)).eval()
    quantize_(model[1], Int8DynamicActivationIntxWeightConfig(weight_dtype=torch.int4, weight_granularity=PerGroup(32)))
    module = loaded(model, sequences, "xnnpack", tmp_path)
    assert module.method_meta()["batchable"]
    calls = [[floats(2, 5, 6, scale=scale)] for scale in (1, 100)]
    small, _ = module.run_batch("forward", [*map(to_values, calls)], max_rows=16)
    np.testing.assert_allclose(small[0], eager(model, calls[0])[0], atol=0.01)  # a level may round the other way


def test_rounding_the_whole_tensor_is_not(tmp_path):
    def rounded(x):
        scale, zero_point = QUANTIZED.choose_qparams.tensor(x, -128, 127, 1e-7, torch.int8)
        return QUANTIZED.quantize_per_tensor.tensor(x, scale, zero_point, -128, 127, torch.int8)

    assert not loaded(rounded, sequences, "pt2", tmp_path).method_meta()["batchable"]


def test_an_index_out_of_range_fails_only_its_own_call(tmp_path):
    build, make = MODELS["bert"]
    model, good, (ids, mask) = build(), make(2), make(1)
    calls = [to_values(call) for call in (good, [ids + 50, mask], good)]
    first, error, last = loaded(model, make, "pt2", tmp_path).run_batch("forward", calls, max_rows=16)
    assert "out of range" in str(error)
    assert_same([*first, *last], eager(model, good) * 2)
