"""How assets reach a module, and what it costs when they or the program do not fit."""

import json
from contextlib import contextmanager

import numpy as np
import onnx
import pytest
from onnx import helper
from starlette.testclient import TestClient

from tests.service.process import ready
from tests.service.tasks.models import (
    TASKS,
    assert_embeds_as,
    assert_labels,
    assert_vectors,
    copy_of,
    embed,
    expected,
    program_of,
)
from torchless_service import Client
from torchless_service._host.settings import Settings
from torchless_service._http.app import create_app

MODULES = json.loads((TASKS / "embedder/modules.json").read_text())
DENSE = {"type": "sentence_transformers.models.Dense", "path": "2_Dense"}
POOLING = "1_Pooling/config.json"
PROCESSOR = "preprocessor_config.json"
JPEG = (TASKS / "images/wide.jpg").read_bytes()


@pytest.fixture
def folder(model_root, tmp_path):
    return model_root / tmp_path.name


@pytest.fixture
def load(client):
    """Loads a program as `model`, and gives its description."""

    def load(program, **options):
        return client.put("/v1/modules/model", json={"path": str(program), **options}).raise_for_status().json()

    yield load
    client.delete("/v1/modules/model")


@contextmanager
def server_with(**settings):
    with TestClient(create_app(Settings(**settings)), "http://127.0.0.1") as client:
        yield client


def upload(client, folder, *names, **fields):
    """Sends each file under its bare name, as curl does."""
    parts = [("program", program_of(folder)), *(("assets", folder / name) for name in names)]
    files = [(part, (path.name, path.read_bytes())) for part, path in parts]
    return client.put("/v1/modules/model", files=files, data=fields)


@pytest.mark.parametrize(
    ("name", "changes", "words"),
    [
        ("embedder", {"tokenizer.json": b'{"model":'}, "tokenizer.json is damaged"),
        ("embedder", {"tokenizer.json": None}, "tokenizer.json is missing"),
        ("embedder", {"config.json": b""}, "config.json is empty"),
        ("embedder", {"config.json": b"\xff\xfe{}"}, "config.json is not UTF-8"),
        ("embedder", {"config.json": b"[" * 100_000}, "config.json is not valid JSON"),
        ("embedder", {"config.json": {"vocab_size": 9}}, "another model's"),
        ("embedder", {"config.json": {"hidden_size": 32}}, "32 wide"),
        ("embedder", {"sentence_bert_config.json": {"max_seq_length": "many"}}, "max_seq_length"),
        ("embedder", {"modules.json": [*MODULES[:2], DENSE]}, "Pooling, Dense"),
        ("embedder", {"modules.json": [{"type": "custom.Transformer"}]}, "custom.Transformer"),
        ("embedder", {POOLING: None}, f"{POOLING} is missing"),
        ("embedder", {POOLING: {"pooling_mode": "median"}}, "'median'"),
        ("embedder", {POOLING: {"pooling_mode_attention": True}}, "'pooling_mode_attention'"),
        ("embedder", {"config_sentence_transformers.json": {"default_prompt_name": "query"}}, "no prompt"),
        ("embedder-pooled", {"modules.json": [*MODULES[:2], DENSE]}, "may not include"),
        ("text-classifier", {"index_to_name.json": {"0": "no", "1": "yes"}}, "2 labels, but the program gives 7"),
        ("text-classifier", {"index_to_name.json": {"one": "no"}}, "must be 0, 1, 2"),
        ("vit", {PROCESSOR: {"size": 64}}, "images of 64 by 64"),
        ("vit", {PROCESSOR: {"size": {"shortest_edge": 32}}}, "one size only"),
        ("vit", {PROCESSOR: {"size": {"longest_edge": 32}}}, "longest_edge"),
        ("vit", {PROCESSOR: {"do_pad": True}}, "'do_pad'"),
        ("vit", {PROCESSOR: {"crop_pct": 0.9}}, "'crop_pct'"),
        ("vit", {PROCESSOR: {"image_std": [1, 0, 1]}}, "zero"),
        ("vit", {PROCESSOR: {"image_processor_type": "DonutImageProcessor"}}, "DonutImageProcessor"),
        ("vit", {PROCESSOR: None, "config.json": {"pretrained_cfg": {"crop_mode": "border"}}}, "border"),
        ("vit", {PROCESSOR: None}, f"{PROCESSOR} is missing"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_asset_costs_the_task_and_not_the_load(client, load, folder, caplog, name, changes, words):
    described = load(copy_of(name, folder, changes))
    assert described["tasks"] == []
    assert words in described["warnings"][0]
    assert any(words in str(getattr(record, "fields", {}).get("reason")) for record in caplog.records)
    assert words in client.post("/v1/embeddings", json={"model": "model", "input": "a"}).json()["error"]["message"]
    assert client.post("/v1/modules/model/verify").json()["ok"]
    assert "model" not in [model["id"] for model in client.get("/v1/models").json()["data"]]


def test_assets_saved_by_a_windows_editor_give_the_same_vectors(client, load, folder):
    program = copy_of("embedder", folder)
    for path in folder.rglob("*.json"):
        path.write_text(json.dumps(json.loads(path.read_text()), indent=1), "utf-8-sig", newline="\r\n")
    load(program)
    assert_embeds_as(client, "model", "embedder")


def test_the_default_prompt_goes_before_each_text(client, load, folder):
    case = expected("embedder")
    first, rest = case["texts"][0].split(" ", 1)
    prompts = {"prompts": {"query": f"{first} ", "document": "other "}, "default_prompt_name": "query"}
    load(copy_of("embedder", folder, {"config_sentence_transformers.json": prompts}))
    assert_vectors(embed(client, "model", [rest]), case["embeddings"][:1])


def test_truncate_dim_cuts_each_vector_after_it_is_normalised(client, load, folder):
    case = expected("embedder")
    load(copy_of("embedder", folder, {"config_sentence_transformers.json": {"truncate_dim": 6}}))
    assert_vectors(embed(client, "model", case["texts"]), np.array(case["embeddings"])[:, :6])
    answer = client.post("/v1/embeddings", json={"model": "model", "input": "a", "dimensions": 7})
    assert "this model's 6" in answer.json()["error"]["message"]


def test_torchserves_names_outrank_those_of_the_configuration(client, load, folder):
    labels = json.loads((TASKS / "vit/config.json").read_text())["id2label"]
    load(copy_of("vit", folder, {"index_to_name.json": {key: ["n01", f"<{name}>é"] for key, name in labels.items()}}))
    wanted = {f"<{name}>é": score for name, score in expected("vit")["wide.jpg"].items()}
    assert_labels(client.post("/predictions/model", content=JPEG), wanted)


def test_the_load_may_name_the_task(client, load):
    assert load(TASKS / "reranker/model.pt2", task="classify-text")["tasks"] == ["classify-text"]
    [score] = client.post("/predictions/model", content="a cat").json().values()
    assert 0 < score < 1
    assert "a reranker gives one" in load(TASKS / "text-classifier/model.pt2", task="rerank")["warnings"][0]
    assert "an image model takes" in load(TASKS / "embedder/model.pt2", task="classify-image")["warnings"][0]


@pytest.mark.parametrize("subfolder", ["onnx", "3"])
def test_a_snapshot_of_links_has_its_task(client, load, folder, subfolder):
    (folder / "snapshot" / subfolder).mkdir(parents=True)
    for number, file in enumerate(path for path in (TASKS / "embedder-onnx").rglob("*") if path.is_file()):
        (folder / f"blob{number}").write_bytes(file.read_bytes())
        link = folder / "snapshot" / (subfolder if file.suffix == ".onnx" else "") / file.name
        link.symlink_to(folder / f"blob{number}")
    load(folder / "snapshot" / subfolder / "model.onnx")
    assert_embeds_as(client, "model", "embedder-onnx")


def test_an_asset_that_leads_out_of_the_roots_is_not_read(load, folder, tmp_path):
    program = copy_of("embedder", folder)
    (folder / "config.json").rename(tmp_path / "config.json")
    (folder / "config.json").symlink_to(tmp_path / "config.json")
    assert "config.json is not under a --model-root" in load(program)["warnings"][0]


def edited_onnx(folder, edit):
    program = copy_of("embedder-onnx", folder)
    model = onnx.load(program)
    edit(model.graph)
    onnx.save(model, program)
    return program


def replace_inputs(graph, names, nodes):
    del graph.input[:]
    graph.input.extend(helper.make_tensor_value_info(name, onnx.TensorProto.INT64, ["b", "n"]) for name in names)
    for node in reversed(nodes):
        graph.node.insert(0, node)


@pytest.mark.parametrize(
    "order", ["input_ids attention_mask token_type_ids", "input_ids token_type_ids attention_mask"]
)
def test_inputs_without_names_are_found_in_either_order(client, load, folder, order):
    nodes = [helper.make_node("Identity", [new], [old]) for new, old in zip("abc", order.split(), strict=True)]
    load(edited_onnx(folder, lambda graph: replace_inputs(graph, "abc", nodes)))
    assert_embeds_as(client, "model", "embedder-onnx")


def test_a_program_with_no_mask_is_never_given_padding(client, load, folder):
    nodes = [
        helper.make_node("Sub", ["input_ids", "input_ids"], ["token_type_ids"]),
        helper.make_node("Equal", ["input_ids", "input_ids"], ["all_true"]),
        helper.make_node("Cast", ["all_true"], ["attention_mask"], to=onnx.TensorProto.INT64),
    ]
    load(edited_onnx(folder, lambda graph: replace_inputs(graph, ["input_ids"], nodes)))
    assert_embeds_as(client, "model", "embedder-onnx")


def test_a_program_that_mixes_its_rows_runs_each_text_alone(client, load, folder):
    def scale_by_number_of_rows(graph):
        [output] = [output for output in graph.output if output.name == "last_hidden_state"]
        graph.node.append(helper.make_node("Shape", [output.name], ["rows"], end=1))
        graph.node.append(helper.make_node("Cast", ["rows"], ["factor"], to=onnx.TensorProto.FLOAT))
        graph.node.append(helper.make_node("Mul", [output.name, "factor"], ["scaled"]))
        output.name = "scaled"

    load(edited_onnx(folder, scale_by_number_of_rows))
    case = expected("embedder-onnx")
    assert_vectors(embed(client, "model", case["texts"] * 3), np.tile(case["embeddings"], (3, 1)))


def test_uploaded_assets_reach_a_replica_and_outlive_a_restart(tmp_path):
    names = ["tokenizer.json", "config.json", "modules.json", POOLING, "sentence_bert_config.json"]
    with server_with(state_dir=tmp_path) as first, server_with(state_dir=tmp_path) as replica:
        assert upload(first, TASKS / "embedder", *names).json()["tasks"] == ["embed"]
        assert_embeds_as(replica, "model", "embedder")
    [record] = tmp_path.glob("modules/*/record.json")
    assert "task" not in json.loads(record.read_text())  # release 0.1.0 refuses a field that it does not know
    with server_with(state_dir=tmp_path) as restarted:
        assert_embeds_as(restarted, "model", "embedder")
    [stored] = tmp_path.rglob("tokenizer.json")
    stored.write_bytes(stored.read_bytes() + b" ")
    with server_with(state_dir=tmp_path) as restarted:
        assert "damaged in the state directory" in restarted.get("/v1/modules/model").json()["warnings"][0]


def test_a_named_task_and_assets_found_by_path_are_stored(tmp_path):
    program = copy_of("reranker", tmp_path / "models/reranker")
    with server_with(state_dir=tmp_path / "state", model_roots=[tmp_path / "models"]) as first:
        first.put("/v1/modules/model", json={"path": str(program), "task": "classify-text"}).raise_for_status()
    (program.parent / "tokenizer.json").unlink()
    with server_with(state_dir=tmp_path / "state") as restarted:
        assert restarted.get("/v1/modules/model").json()["tasks"] == ["classify-text"]


def test_an_upload_refuses_what_is_no_asset(client):
    assert "not an asset" in upload(client, TASKS / "embedder", "expected.json").json()["error"]
    assert "two of the assets" in upload(client, TASKS / "embedder", "config.json", "config.json").json()["error"]
    assert "task" in upload(client, TASKS / "embedder", task="translate").json()["error"]


def test_the_client_uploads_assets_and_every_worker_has_them():
    with ready(TASKS / "embedder-onnx/onnx/model.onnx", "--workers=2", headers={"Connection": "close"}) as (_, http):
        with Client(str(http.base_url)) as client:
            client.load(TASKS / "embedder/model.pt2", handle="found")
            client.load(TASKS / "vit/model.pt2", handle="given", assets=[TASKS / "vit" / PROCESSOR])
            client.load(TASKS / "vit/model.pt2", handle="bare", assets=[])
            tasks = {module["handle"]: module["tasks"] for module in client.modules()}
        assert tasks == {"model": ["embed"], "found": ["embed"], "given": ["classify-image"], "bare": []}
        for _ in range(6):
            assert_embeds_as(http, "model", "embedder-onnx")
            assert_embeds_as(http, "found", "embedder")
