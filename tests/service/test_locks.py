"""Servers on several machines, and of the first release, that share a state directory and a cache."""

import fcntl
import os
from contextlib import ExitStack

import pytest

from tests.programs import program
from tests.service.process import begin, eventually, finish, ready, suspended_compiler
from torchless._engine import cache
from torchless_service._models.store import Store

# NFS keeps a lock on a directory to the machine that took it. This makes every process another machine.
AS_ON_NFS = """
import fcntl, os, stat
def flock(file, how, real=fcntl.flock):
    descriptor = file if isinstance(file, int) else file.fileno()
    if not stat.S_ISDIR(os.fstat(descriptor).st_mode):
        is_read_only = fcntl.fcntl(descriptor, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDONLY
        assert not (how & fcntl.LOCK_EX and is_read_only), "NFS gives an exclusive lock only to a writer"
        real(descriptor, how)
fcntl.flock = flock
"""


def test_a_replica_on_another_machine_leaves_what_is_in_use(tmp_path, empty_cache, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text(AS_ON_NFS)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path), prepend=os.pathsep)
    monkeypatch.setenv("TORCHLESS_CACHE_GB", "0")
    state = tmp_path / "state"
    with ready("--state-dir", state, "--model-root", program("mlp-pt2").parent) as (process, client):
        compiler = suspended_compiler(process, client)
        try:
            loading = begin(client, "/v1/modules/mlp", '{"path": "model.pt2"}', "PUT")
            (draft,) = eventually(lambda: list(empty_cache.glob("*draft-*/lock")))
            os.utime(draft.parent, (0, 0))
            # The first release removes whatever it finds under these names, if it sees no lock.
            assert not list(state.glob("drafts/*"))
            assert not [*empty_cache.glob("torchless-draft-*"), *empty_cache.glob("torchless-" + "[0-9a-f]" * 32)]
            with ready(program("mlp-onnx"), "--state-dir", state):
                assert len(list(empty_cache.glob("*/manifest"))) == 1  # its own; the one that was unloaded is evicted
        finally:
            compiler.resume()
        assert finish(loading)[0] == 201
    assert not list(state.glob("loading/*"))


@pytest.mark.parametrize(("is_old", "is_locked"), [(False, False), (True, True), (True, False)])
def test_the_first_releases_folders_go_only_when_they_are_old_and_unlocked(
    is_old, is_locked, tmp_path, empty_cache, monkeypatch
):
    monkeypatch.setenv("TORCHLESS_CACHE_GB", "0")
    Store(tmp_path / "state")
    folders = [
        tmp_path / "state/drafts" / ("0" * 32),
        empty_cache / f"torchless-{'0' * 32}",
        empty_cache / "torchless-draft-x",
    ]
    with ExitStack() as stack:
        for folder in folders:
            folder.mkdir(parents=True)
            (folder / "program").write_text("weights")
            if is_old:
                os.utime(folder, (0, 0))
            if is_locked:
                descriptor = os.open(folder, os.O_RDONLY)
                stack.callback(os.close, descriptor)
                fcntl.flock(descriptor, fcntl.LOCK_SH)
        Store(tmp_path / "state")
        cache.fill(empty_cache / cache.key_for("another"), lambda _: None)
    assert [folder.exists() for folder in folders] == [is_locked or not is_old] * 3
