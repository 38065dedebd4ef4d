import io
import os
import pickle
import shutil
import signal
import zipfile

import onnx
import pytest

import torchless
from tests.programs import FIXTURES, assert_same, calls, load, program


def assert_is_the_mlp(module):
    _, inputs, outputs = calls("mlp-pt2")[0]
    assert_same(module.forward(*inputs), outputs)


def rezipped(source, target, rename=str, change=lambda name, data: data):
    with zipfile.ZipFile(source) as old, zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as new:
        for name in old.namelist():
            new.writestr(rename(name), change(name, old.read(name)))
    return target


@pytest.mark.parametrize("name", ["mlp-pt2", "mlp-pte"])
def test_a_format_is_known_by_its_bytes(name, tmp_path):
    module = torchless.load(shutil.copy(program(name), tmp_path / "model.onnx"))
    assert module.format == name[-3:]
    assert_is_the_mlp(module)


@pytest.mark.parametrize("rename", [str, lambda name: name.partition("/")[2], lambda name: f"My Files\\{name}"])
def test_an_archive_may_be_zipped_again(rename, tmp_path):
    assert_is_the_mlp(torchless.load(rezipped(program("mlp-pt2"), tmp_path / "again.zip", rename)))


def test_overwriting_a_file_changes_the_next_load_and_no_loaded_module(tmp_path, empty_cache):
    path = shutil.copy(program("mlp-pt2"), tmp_path / "model.pt2")
    module = torchless.load(path)
    path.write_bytes(program("cnn-pt2").read_bytes())
    assert torchless.load(path).method_meta()["inputs"][0]["name"] == "image"
    path.unlink()
    assert_is_the_mlp(module)


def test_weights_stay_outside_the_protobuf_and_are_not_stored_twice(empty_cache):
    load("mlp-pt2")
    (model,) = empty_cache.glob("*/*.onnx")
    tensors = onnx.load(model, load_external_data=False).graph.initializer
    assert [entry.value for t in tensors for entry in t.external_data if entry.key == "location"] == ["program"]
    assert max(len(tensor.raw_data) for tensor in tensors) < 40 * 40 * 4


def test_a_damaged_cache_entry_is_built_again(empty_cache):
    load("mlp-pt2").close()
    (manifest,) = empty_cache.glob("*/manifest")
    manifest.write_bytes(manifest.read_bytes()[:20])
    assert_is_the_mlp(load("mlp-pt2"))


def test_the_cache_drops_the_least_recently_used_but_none_in_use(empty_cache, monkeypatch):
    monkeypatch.setenv("TORCHLESS_CACHE_GB", "0")
    kept = load("mlp-pt2")
    load("cnn-pt2").close()
    load("pair-pt2").close()
    assert len(list(empty_cache.glob("*/manifest"))) == 2
    method = kept.method()
    assert method.step()


def test_everything_missing_is_named_at_once():
    with pytest.raises(torchless.LoadError) as caught:
        load("custom-pte")
    assert caught.value.code == "OperatorMissing"
    for word in ("example.first", "example.second", "VulkanBackend", "XnnpackPartitioner", ".ptd"):
        assert word in str(caught.value)


def test_inspect_reports_what_load_would_refuse(empty_cache):
    report = torchless.inspect(program("custom-pt2"))
    assert not report["runnable"]
    assert [item["name"] for item in report["missing"]] == ["example.first.default", "example.second.default"]
    assert report["methods"]["forward"]["operators"]["aten::relu"] == 1
    assert torchless.inspect(program("counter-pte"))["methods"]["forward"]["stateful"]
    assert not empty_cache.exists()


def test_choosing_a_model_and_methods():
    with pytest.raises(torchless.LoadError, match=r"\['first', 'second'\]"):
        torchless.load(program("archive-pt2"))
    with pytest.raises(torchless.NotFoundError, match="third"):
        torchless.load(program("archive-pt2"), model_name="third")
    with pytest.raises(torchless.NotFoundError, match="named models"):
        torchless.load(program("mlp-pte"), model_name="first")
    assert load("methods-pte", methods=["flip"]).method_names == ["flip"]
    with pytest.raises(torchless.NotFoundError, match="predict"):
        load("methods-pte", methods=["forward"])


def test_onnx_data_is_found_beside_the_program_but_not_through_a_link_out(tmp_path):
    path = shutil.copy(program("mlp-onnx"), tmp_path)
    (tmp_path / "model.onnx.data").symlink_to(FIXTURES / "mlp-onnx/model.onnx.data")
    with pytest.raises(torchless.LoadError, match=r"model\.onnx\.data"):
        torchless.load(path)
    assert_is_the_mlp(torchless.load(path, [tmp_path / "model.onnx.data"]))


def test_an_onnx_file_cannot_name_a_file_outside_its_folder(tmp_path):
    with pytest.raises(torchless.LoadError, match="secret"):
        torchless.load(relocated(tmp_path / "inner", lambda _: "../secret"))


def relocated(folder, location_of):
    """The ONNX fixture, with each tensor's data at `location_of(its index)`."""
    model = onnx.load(program("mlp-onnx"), load_external_data=False)
    entries = [entry for tensor in model.graph.initializer for entry in tensor.external_data if entry.key == "location"]
    folder.mkdir(exist_ok=True)
    for index, entry in enumerate(entries):
        entry.value = location_of(index)
        (folder / entry.value).parent.mkdir(exist_ok=True)
        shutil.copy(FIXTURES / "mlp-onnx/model.onnx.data", folder / entry.value)
    (folder / "model.onnx").write_bytes(model.SerializeToString())
    return folder / "model.onnx"


def test_onnx_data_may_have_a_long_name_in_a_subfolder(tmp_path):
    assert_is_the_mlp(torchless.load(relocated(tmp_path, lambda index: f"weights/{'w' * 200}{index}")))


def test_onnx_data_files_of_one_name_are_not_mixed_up(tmp_path):
    with pytest.raises(torchless.LoadError, match="different folders"):
        torchless.load(relocated(tmp_path, lambda index: f"{index}/weights"))


def test_an_unusable_cache_is_named(monkeypatch):
    monkeypatch.setenv("TORCHLESS_CACHE_DIR", f"{__file__}/cache")
    with pytest.raises(torchless.LoadError, match="TORCHLESS_CACHE_DIR"):
        load("mlp-pt2")


def test_a_pickle_is_never_run(tmp_path):
    class Payload:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "ran"),)

    saved = io.BytesIO()
    with zipfile.ZipFile(saved, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(Payload()))

    def change(name, data):
        return saved.getvalue() if name.endswith("state_dict.pt") else data

    with pytest.raises(torchless.LoadError, match="mkdir"):
        torchless.load(rezipped(FIXTURES / "releases/torch-2.5.pt2", tmp_path / "model.pt2", change=change))
    assert not (tmp_path / "ran").exists()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"<!DOCTYPE html>", "not a .pt2, .pte, .ptl, TorchScript, .mar or .onnx"),
        (b"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"),
        ((FIXTURES / "mlp-ptd/model.ptd").read_bytes(), "is a .ptd"),
        (program("mlp-pte").read_bytes().replace(b"ET12", b"ET13", 1), "ET13"),
    ],
    ids=["empty", "html", "lfs", "ptd", "newer"],
)
def test_a_file_that_is_no_program_is_told_apart(content, message, tmp_path):
    (tmp_path / "model").write_bytes(content)
    with pytest.raises(torchless.LoadError, match=message):
        torchless.load(tmp_path / "model")


def test_a_provider_is_chosen_by_name_and_never_replaced_by_the_cpu():
    assert load("mlp-pt2", providers=[("CPU", {})]).method_meta()["providers"] == ["CPUExecutionProvider"]
    for name, message in (("cuda", "not in this build"), ("azure", "is not active")):
        with pytest.raises(torchless.LoadError, match=message):
            load("mlp-pt2", providers=[name])


class TestCompiler:
    def test_a_crash_fails_one_load_only(self, empty_cache):
        with torchless.Compiler() as compiler:
            load("cnn-pt2", compiler=compiler)
            child, send = compiler._children._for_loads._process, compiler._children._for_loads._connection.send
            compiler._children._for_loads._connection.send = lambda job: (child.send_signal(signal.SIGSEGV), send(job))
            with pytest.raises(torchless.LoadError, match="crashed"):
                load("mlp-pt2", compiler=compiler)
            assert_is_the_mlp(load("mlp-pt2", compiler=compiler))
        assert not list(empty_cache.glob("*draft-*"))

    def test_a_hang_is_cut_short(self, empty_cache):
        with torchless.Compiler(timeout_s=0.01) as compiler:
            compiler._children._for_loads._start()
            compiler._children._for_loads._process.send_signal(signal.SIGSTOP)
            with pytest.raises(torchless.LoadError, match="was stopped"):
                load("mlp-pt2", compiler=compiler)
