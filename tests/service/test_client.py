"""The Python client, against a real server."""

import re
import socket
import ssl
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import trustme

import torchless
from tests.programs import FIXTURES, ROOT, arguments, assert_same, calls, counting_program, load, program
from tests.service.process import ready
from torchless_service import Client


@pytest.fixture(autouse=True, scope="module")
def _no_proxy():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("no_proxy", "127.0.0.1")
        yield


@pytest.fixture(scope="module")
def url():
    with ready("--demo", "--model-root", FIXTURES) as (_, http):
        yield str(http.base_url).rstrip("/")


@pytest.fixture(scope="module")
def remote(url):
    with Client(url) as client:
        yield client


def test_versions_traffic_digests_and_profiles(remote):
    first, second = (
        remote.load(program(name), handle="two", version=n) for n, name in enumerate(["mlp-pt2", "cnn-pte"], 1)
    )
    assert (first.digest, remote.module("two").digest) == (load("mlp-pt2").digest, second.digest)
    remote.set_traffic("two", {1: 100})
    assert (remote.module("two").format, remote.module("two", version=2).format) == ("pt2", "pte")
    assert first.profile(inputs=calls("mlp-pt2")[0][1])["inputs"] == ["float32[2, 3]"]
    remote.set_traffic("two", None)
    remote.unload("two", version=2)
    assert remote.module("two").format == "pt2"
    remote.unload("two")


def handles(remote):
    return {module["handle"] for module in remote.modules()}


@pytest.mark.parametrize("upload", [True, False])
@pytest.mark.parametrize("name", ["mlp-ptd", "dtypes-pt2", "scalars-pt2", "counter-pte", "methods-pte", "archive-pt2"])
def test_calls_give_pytorchs_answers(remote, name, upload):
    with remote.load(program(name), upload=upload, **arguments(name)) as module:
        for method, inputs, expected in calls(name):
            outputs = module.run(method, *inputs)
            assert_same(outputs, expected)
            assert all(out.flags.writeable and out.flags.aligned for out in outputs if isinstance(out, np.ndarray))


@pytest.mark.parametrize("name", ["scalars-pt2", "bundled-bpte", "methods-pte"])
def test_a_module_is_described_as_the_library_describes_it(remote, name):
    with remote.load(program(name)) as module, load(name) as local:
        assert (module.format, module.method_names) == (local.format, local.method_names)
        for method in local.method_names:
            assert isinstance(module.method_meta(method), torchless.MethodMeta)
            assert module.method_meta(method) == local.method_meta(method)
            assert module.num_outputs(method) == local.num_outputs(method)
            assert_same(module.example_inputs(method), local.example_inputs(method))
        assert module.bundled_inputs().keys() == local.bundled_inputs().keys()
        for method, bundles in module.bundled_inputs().items():
            for bundle, original in zip(bundles, local.bundled_inputs()[method], strict=True):
                assert_same([*bundle.inputs, *(bundle.expected or ())], [*original.inputs, *(original.expected or ())])
        assert module.verify()["ok"] == local.verify()["ok"]


def test_options_reach_the_server_with_an_upload(remote):
    with remote.load(program("methods-pte"), methods=["flip", "predict"], verify=True, max_batch=2) as module:
        assert sorted(module.method_names) == ["flip", "predict"]


def test_state_is_read_reset_and_never_shared_with_a_clone(remote):
    (_, inputs, first), (_, more, second), *_ = calls("counter-pt2")
    with remote.load(program("counter-pt2")) as module, load("counter-pt2") as local:
        assert_same(module.forward(*inputs), first)
        local.forward(*inputs)
        name = module.method_meta().attribute_tensor_meta(0)["name"]
        assert_same([module.get_attribute(name)], [local.get_attribute(name)])
        with module.clone() as clone:
            assert_same(clone.forward(*inputs), first)
        assert_same(module.forward(*more), second)
        module.reset()
        assert_same(module.forward(*inputs), first)


def test_close_unloads_only_what_nobody_else_was_given(remote):
    before = handles(remote)
    with remote.load(program("mlp-pt2")) as own, remote.load(program("mlp-pt2"), handle="kept") as named:
        with remote.module("kept") as borrowed, named.clone() as clone:
            assert borrowed.method_names == clone.method_names
        with pytest.raises(torchless.NotFoundError):
            remote.module(clone.handle)
        assert handles(remote) == before | {own.handle, "kept"}
    assert handles(remote) == before | {"kept"}
    own.close()
    with pytest.raises(torchless.InvalidStateError):
        named.reset()
    with remote.module("kept").clone() as expired:
        remote.unload(expired.handle)
    remote.unload("kept")
    assert handles(remote) == before


def test_threads_share_a_client_and_arrays_may_have_any_layout(remote):
    _, (x,), (y,) = max(calls("mlp-pt2"), key=lambda call: len(call[1][0]))
    with remote.load(program("mlp-pt2")) as module, ThreadPoolExecutor(4) as threads:
        rows = [*range(len(x))] * 4
        for row, outputs in zip(rows, threads.map(lambda row: module.forward(x[row:]), rows), strict=True):
            assert_same(outputs, [y[row:]])
        assert_same(module.forward(np.asfortranarray(x)[::-1]), [y[::-1]])


PIXELS = np.zeros((1, 8, 8), np.float32)
REFUSALS = [
    (lambda c: c.module("digits").forward(PIXELS[0]), torchless.InvalidArgumentError, "InvalidArgument"),
    (lambda c: c.module("digits").forward(PIXELS.astype(">f4")), torchless.InvalidArgumentError, "InvalidArgument"),
    (lambda c: c.module("digits").forward(PIXELS.tolist()), torchless.InvalidArgumentError, "InvalidArgument"),
    (lambda c: c.module("digits").forward(2**70), torchless.InvalidArgumentError, "InvalidArgument"),
    (lambda c: c.module("digits").run("back?ward"), torchless.NotFoundError, "NotFound"),
    (lambda c: c.module("absent"), torchless.NotFoundError, "NotFound"),
    (lambda c: c.module("digits/num_outputs"), torchless.NotFoundError, "NotFound"),
    (lambda c: c.load(FIXTURES / "absent.pt2"), torchless.NotFoundError, "NotFound"),
    (lambda c: c.load(program("custom-pt2")), torchless.LoadError, "OperatorMissing"),
    (lambda c: c.load(ROOT / "README.md", upload=False), torchless.Error, "AccessFailed"),
]


@pytest.mark.parametrize(("act", "kind", "code"), REFUSALS)
def test_refusals_are_the_librarys_errors(remote, act, kind, code):
    with pytest.raises(kind) as raised:
        act(remote)
    assert (type(raised.value), raised.value.code) == (kind, code)


def test_keys_and_limits_over_tls(tmp_path):
    authority, context = trustme.CA(), ssl.create_default_context()
    authority.configure_trust(context)
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "server.pem")
    (large := tmp_path / "large.pte").write_bytes(bytes(20 * 2**20))
    flags = "--demo", "--api-key", "use", "--admin-key", "manage", "--max-upload-mb", 1
    with ready(*flags, "--ssl-certfile", pem, "--ssl-keyfile", pem, verify=context) as (_, http):

        def code(act, **options):
            with Client(str(http.base_url), **{"ssl_context": context} | options) as client:
                try:
                    act(client)
                except torchless.Error as error:
                    return error.code

        assert code(Client.modules, api_key="use", ssl_context=None) == "Unavailable"
        assert code(Client.modules) == code(Client.modules, api_key="wrong") == "AccessFailed"
        assert code(lambda client: client.module("digits").clone().close(), api_key="use") is None
        assert code(lambda client: client.load(large), api_key="use") == "AccessFailed"
        assert code(lambda client: client.load(large), admin_key="manage") == "RequestTooLarge"
        assert code(lambda client: client.load(program("mlp-pt2")).close(), api_key="use", admin_key="manage") is None


def test_a_server_that_does_not_answer_is_unavailable():
    with socket.create_server(("127.0.0.1", 0)) as silent:
        address = f"127.0.0.1:{silent.getsockname()[1]}"
        with Client(f"http://{address}", timeout_s=0.05) as client, pytest.raises(torchless.Error) as raised:
            client.modules()
    assert raised.value.code == "Unavailable"
    assert address in str(raised.value)
    with pytest.raises(torchless.InvalidStateError):
        client.modules()


def test_importing_it_leaves_the_server_out():
    code = "import sys; from torchless_service import Client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert {"fastapi", "starlette", "uvicorn", "onnx"}.isdisjoint(loaded)


def test_the_manuals_examples_run(url, monkeypatch):
    monkeypatch.chdir(ROOT / "service/torchless_service/demo")
    examples = re.findall(r"```python\n(.*?)```", (ROOT / "docs/client.md").read_text(), re.DOTALL)
    assert examples
    for example in examples:
        exec(example.replace("http://127.0.0.1:8000", url), {})


FORKING_PROGRAM = """
import os, sys
import numpy as np
from torchless_service import Client

def count(module, start):
    for number in range(start, start + 40):
        (total,) = module.forward(np.array(2), np.array(number, np.float32))
        assert total == number + 2

with Client(sys.argv[1], timeout_s=60) as client, client.load(sys.argv[2]) as module:
    count(module, 0)
    for worker in range(1, 5):
        if os.fork() == 0:
            count(module, 1000 * worker)
            sys.exit()  # which closes the module and the client
    count(module, 100)
    assert [os.wait()[1] for _ in range(4)] == [0] * 4
    count(module, 200)
"""


def test_forked_workers_get_their_own_answers_and_leave_the_parents_module_loaded(url, tmp_path):
    command = [sys.executable, "-c", FORKING_PROGRAM, url, counting_program(tmp_path / "counting.onnx")]
    ended = subprocess.run(command, capture_output=True, text=True, timeout=120, check=False)
    assert ended.returncode == 0, ended.stderr
