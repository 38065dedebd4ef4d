"""How weights and models lie in a `.pt2`, and what becomes of the file on its way to us."""

import io
import json
import pickle
import zipfile
from fractions import Fraction

import pytest
import torch
from torch import nn
from torch.export.pt2_archive._package import package_pt2

import torchless
from conformance.case import floats
from conformance.exporting import assert_same, eager, export, save_pt2

X = floats(1, 2, 4, 4)


class Weights(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.first, self.tied = nn.Linear(4, 4), nn.Linear(4, 4)
        self.tied.weight = self.first.weight
        storage = floats(9, 8)
        self.whole = nn.Parameter(storage)
        self.strided = nn.Parameter(storage[1::2, 2:6].t())
        self.register_buffer("expanded", floats(4).expand(4, 4))
        self.register_buffer("empty", floats(0, 4))
        self.constant = floats(4, 4).t()

    def forward(self, x):
        y = self.tied(self.first(self.conv(x))) @ self.strided + self.expanded * self.constant
        return y, torch.cat([self.empty, self.whole[:, :4]])


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    model = Weights()
    return save_pt2(torch.export.export(model, (X,)), tmp_path_factory.mktemp("saved") / "m.pt2"), eager(model, (X,))


@pytest.fixture
def entries(saved):
    with zipfile.ZipFile(saved[0]) as archive:
        return {name.partition("/")[2]: archive.read(name) for name in archive.namelist()}


def zipped(target, entries, compression=zipfile.ZIP_STORED):
    with zipfile.ZipFile(target, "w", compression) as archive:
        for name, data in entries.items():
            archive.writestr(name, data)
    return target


def test_tied_strided_and_channels_last_weights(saved):
    assert_same(torchless.load(saved[0]).forward(X.numpy()), saved[1])


REZIPS = {
    "renamed": lambda name: [f"a/b c/{name}"],
    "no-folder": lambda name: [name],
    "windows": lambda name: [f"m/{name}".replace("/", "\\")],
    "macos": lambda name: [f"m/{name}", f"__MACOSX/m/{name}"],
    "macos-tar": lambda name: [f"m/{name}", "m/{}{}._{}".format(*name.rpartition("/"))],
}


@pytest.mark.parametrize("how", REZIPS)
def test_rezipped(saved, entries, how, tmp_path):
    moved = {"m/": b""}
    for name, data in entries.items():
        first, *clutter = REZIPS[how](name)
        moved |= {first: data} | dict.fromkeys(clutter, b"\0\5\x16\7")
    path = zipped(tmp_path / "model.zip", moved, zipfile.ZIP_DEFLATED)
    assert_same(torchless.load(path).forward(X.numpy()), saved[1])


def test_several_models(tmp_path):
    models, path = {"encoder": nn.Linear(4, 2), "decoder": nn.Linear(4, 3)}, tmp_path / "both.pt2"
    package_pt2(path, exported_programs={name: torch.export.export(model, (X,)) for name, model in models.items()})
    for name, model in models.items():
        assert_same(torchless.load(path, model_name=name).forward(X.numpy()), eager(model, (X,)))
    with pytest.raises(torchless.LoadError, match=r"encoder.*decoder.*model_name"):
        torchless.load(path)
    with pytest.raises(torchless.NotFoundError, match="encoder"):
        torchless.load(path, model_name="other")


def test_a_pickle_may_name_only_plain_tensors(entries, tmp_path):
    config = "data/weights/model_weights_config.json"
    weights = json.loads(entries[config])
    weights["config"]["first.bias"] |= {"use_pickle": True, "path_name": "pickled"}
    inner = zipped(io.BytesIO(), {"saved/data.pkl": pickle.dumps(Fraction(1, 2))}).getvalue()
    path = zipped(tmp_path / "m.pt2", entries | {config: json.dumps(weights), "data/weights/pickled": inner})
    with pytest.raises(torchless.LoadError, match=r"first\.bias.*fractions\.Fraction"):
        torchless.load(path)


@pytest.mark.parametrize(("major", "remedy"), [(3, "export again"), (9, "upgrade torchless")])
def test_other_schemas(entries, major, remedy, tmp_path):
    graph = json.loads(entries["models/model.json"]) | {"schema_version": {"major": major, "minor": 1}}
    with pytest.raises(torchless.LoadError, match=f"schema {major}.*{remedy}"):
        torchless.load(zipped(tmp_path / "m.pt2", entries | {"models/model.json": json.dumps(graph)}))


@pytest.mark.parametrize("marker", [{"archive_format": "pt2"}, {}], ids=["since-2.8", "earlier"])
def test_native_code_without_a_graph(marker, tmp_path):
    path = zipped(tmp_path / "m.pt2", marker | {"data/aotinductor/model/model.so": b""})
    with pytest.raises(torchless.LoadError, match=r"AOTInductor.*torch\.export\.save"):
        torchless.load(path)


def test_a_checkpoint_is_not_a_program(tmp_path):
    torch.save(nn.Linear(2, 2).state_dict(), tmp_path / "m.pt2")
    with pytest.raises(torchless.LoadError, match=r"checkpoint.*torch\.export\.save"):
        torchless.load(tmp_path / "m.pt2")


def test_damage_is_found(tmp_path):
    weight = floats(64)
    data = save_pt2(export(lambda x: x * weight, (floats(64),)), tmp_path / "m.pt2").read_bytes()
    for damaged in (data[: len(data) // 2], data.replace(weight.numpy().tobytes(), bytes(256))):
        (tmp_path / "damaged.pt2").write_bytes(damaged)
        with pytest.raises(torchless.LoadError, match="damaged"):
            torchless.load(tmp_path / "damaged.pt2")
