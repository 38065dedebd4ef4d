import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import torchless
from tests.programs import FIXTURES, assert_same, calls, load, program
from torchless._api import compilers
from torchless._engine import cache, digests

_, X, Y = calls("mlp-pt2")[0]


def flip(path):
    data = bytearray(path.read_bytes())
    data[len(data) // 3 :] = bytes(byte ^ 1 for byte in data[len(data) // 3 :])
    times = path.stat()
    with path.open("r+b") as file:
        file.write(data)
    os.utime(path, ns=(times.st_atime_ns, times.st_mtime_ns))


def stepped(module):
    method = module.method()
    method.set_inputs(X)
    while method.step():
        pass
    return method.get_outputs()


def listing(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture
def jobs(monkeypatch):
    """The names of the jobs that loads give the compiler."""
    names = []
    for runner in (compilers._InThisProcess, compilers._InChildren):

        def recorded(self, job, *rest, run=runner.run):
            if not job.is_for_a_call:
                names.append(type(job).__name__)
            return run(self, job, *rest)

        monkeypatch.setattr(runner, "run", recorded)
    return names


@pytest.mark.parametrize("damage", [flip, os.remove, lambda path: os.truncate(path, 9)])
@pytest.mark.parametrize("name", ["program", "method-0.onnx", "manifest", "entry.seal", "steps-*.onnx"])
def test_damage_to_any_file_is_rebuilt(name, damage, empty_cache, jobs):
    with load("mlp-pt2") as module:
        stepped(module)
    damage(min(empty_cache.glob(f"*/{name}")))
    module = load("mlp-pt2")
    assert jobs == ["Build", "Build"]
    assert_same(module.forward(*X), Y)
    assert_same(stepped(module), Y)


def test_a_large_file_is_read_again_only_when_it_has_been_touched(empty_cache, jobs, monkeypatch):
    monkeypatch.setattr(digests, "_SMALL_BYTES", 0)
    load("mlp-pt2").close()
    (copy,) = empty_cache.glob("*/program")
    read, digest = [], digests._digest
    monkeypatch.setattr(digests, "_digest", lambda path, stamp: (read.append(path), digest(path, stamp))[1])
    load("mlp-pt2").close()
    assert copy not in read
    copy.touch()
    load("mlp-pt2").close()
    assert (copy in read, jobs) == (True, ["Build"])
    flip(copy)
    assert_same(load("mlp-pt2").forward(*X), Y)


def test_an_entry_that_is_damaged_while_in_use_is_not_given_out_again(empty_cache):
    with load("mlp-pt2"):
        flip(min(empty_cache.glob("*/program")))
        assert_same(load("mlp-pt2").forward(*X), Y)


def test_a_damaged_note_of_a_digest_is_not_believed(empty_cache, monkeypatch):
    monkeypatch.setattr(digests, "_SMALL_BYTES", 0)
    monkeypatch.setattr(digests, "_SETTLED_NS", -(10**12))
    for _ in range(2):
        assert load("cnn-pt2").method_meta()["inputs"][0]["name"] == "image"
        assert_same(load("mlp-pt2").forward(*X), Y)
        assert [note.write_bytes(b"") for note in (empty_cache / "torchless-digests").iterdir()]


def test_loads_that_race_share_one_entry(empty_cache):
    with ThreadPoolExecutor(4) as pool:
        for module in pool.map(load, ["mlp-pt2"] * 4):
            assert_same(module.forward(*X), Y)
    assert len(list(empty_cache.glob("*/manifest"))) == 1


def test_a_cache_serves_when_it_is_moved_and_read_only(empty_cache, tmp_path, jobs, monkeypatch):
    mobile = min(FIXTURES.glob("mobile/**/*.ptl"))
    load("mlp-pt2", threads=1).close()
    torchless.load(mobile).close()
    moved = shutil.copytree(empty_cache, tmp_path / "moved")
    before = listing(moved)
    monkeypatch.setenv("TORCHLESS_CACHE_DIR", str(moved))
    monkeypatch.setattr(cache, "_is_writable", lambda folder: not folder.is_relative_to(moved))  # root writes anywhere
    assert_same(stepped(load("mlp-pt2", threads=2)), Y)
    assert torchless.load(mobile).verify()["ok"]
    assert jobs == ["Build"] * 2
    for _ in range(2):
        assert_same(load("mlp-pte").forward(*X), calls("mlp-pte")[0][2])
    assert jobs == ["Build"] * 3
    assert listing(moved) == before


def test_a_load_from_the_cache_imports_only_what_it_needs():
    load("mlp-pt2")
    code = f"import sys, torchless; torchless.load({str(program('mlp-pt2'))!r}); print(*sys.modules)"
    imported = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert not {"torchless._script", "torchless._compiler", "multiprocessing"} & {*imported}


def test_a_users_own_folders_are_left_alone(empty_cache, monkeypatch):
    monkeypatch.setenv("TORCHLESS_CACHE_GB", "0")
    folders = [empty_cache / name for name in ("draft-paper", "0" * 32)]
    for folder in folders:
        folder.mkdir(parents=True)
        (folder / "notes").write_text("mine")
        os.utime(folder, (0, 0))
    load("mlp-pt2")
    assert [(folder / "notes").read_text() for folder in folders] == ["mine"] * 2


def test_an_entry_that_another_process_rebuilt_is_opened_afresh(empty_cache):
    with load("mlp-pt2") as damaged:
        flip(min(empty_cache.glob("*/program")))
        subprocess.check_call([sys.executable, "-c", f"import torchless; torchless.load({str(program('mlp-pt2'))!r})"])
        assert load("mlp-pt2")._executable is not damaged._executable
        assert_same(load("mlp-pt2").forward(*X), Y)


def test_a_damaged_entry_that_cannot_be_removed_is_not_used(empty_cache, monkeypatch):
    load("mlp-pt2").close()
    flip(min(empty_cache.glob("*/program")))
    monkeypatch.setattr(cache, "discard", lambda _: None)
    assert_same(load("mlp-pt2").forward(*X), Y)


def test_a_module_whose_entry_was_deleted_answers_or_says_so(empty_cache):
    module, other, mobile = load("mlp-pt2"), load("mlp-xnnpack"), torchless.load(FIXTURES / "mobile/methods.ptl")
    shutil.rmtree(empty_cache)
    assert_same(module.forward(*X), Y)
    for use in (module.verify, lambda: stepped(other), lambda: mobile.forward(np.ones(2, np.float32))):
        with pytest.raises(torchless.InvalidStateError, match="deleted from the cache"):
            use()


def test_a_child_tries_out_an_entry_that_was_compiled_without_one(empty_cache, jobs):
    load("mlp-pt2").close()
    with torchless.Compiler() as compiler:
        for _ in range(2):
            load("mlp-pt2", compiler=compiler).close()
    assert jobs == ["Build", "TryOut"]
