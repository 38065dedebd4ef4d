"""`torchless export` on tiny models. What it writes is served, and compared with each model's own library."""

import json
import logging
import signal

import numpy as np
import pytest
import torch
import transformers
from click.testing import CliRunner
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer
from starlette.testclient import TestClient

import torchless
from conformance import tiny_models
from tests.programs import FIXTURES
from torchless_service import create_app
from torchless_service._cli import main
from torchless_service._cli.exporting.recipe import Recipe

TEXTS = ["The ferry leaves the harbour at seven.", "cat", "Crème brûlée, 東京", "Bread keeps. " * 40]


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    """The command runs in this process, which saves importing torch for each test."""
    (tmp_path / "work").mkdir()
    monkeypatch.chdir(tmp_path / "work")
    on_sigterm = signal.getsignal(signal.SIGTERM)
    yield tmp_path / "work"
    signal.signal(signal.SIGTERM, on_sigterm)
    logging.disable(logging.NOTSET)


@pytest.fixture
def source(tmp_path):
    return tmp_path / "source"


def command(*arguments):
    return CliRunner().invoke(main, list(map(str, arguments)), catch_exceptions=False)


def export(*arguments):
    result = command("export", *arguments, "--json")
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout)


def post(route, **request):
    with TestClient(create_app(["--model-repository", "."]), "http://127.0.0.1") as client:
        answer = client.post(route, **request)
    assert answer.status_code == 200, answer.text
    return answer.json()


def assert_embeds_as(reference):
    answer = post("/v1/embeddings", json={"model": "model", "input": TEXTS, "truncate": True})
    np.testing.assert_allclose([item["embedding"] for item in answer["data"]], reference.encode(TEXTS), atol=1e-5)


def assert_classifies_as(expected, content):
    answer = post("/predictions/model", content=content)
    assert answer == pytest.approx({item["label"]: item["score"] for item in expected}, abs=1e-5)


def edit(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def test_an_embedder_takes_any_size_and_its_samples_guard_and_verify_it(source, here):
    report = export(tiny_models.sentence_bert(source), "model")
    assert (report["task"], report["warnings"]) == ("embed", [])
    assert [path.name for path in here.iterdir()] == ["model"]
    assert str(source).encode() not in (here / "model/model.pt2").read_bytes()
    assert_embeds_as(SentenceTransformer(str(source)))

    meta = torchless.load("model/model.pt2").method_meta()
    assert meta["batchable"]
    assert meta["inputs"][0]["max_shape"] == [None, 48]
    results = json.loads(command("verify", "model/model.pt2", "--json").stdout)["results"]
    assert [result["status"] for result in results if result["source"] == "supplied"] == ["passed"] * 5


def test_every_module_of_a_sentence_transformer_is_in_the_program(source):
    tiny_models.roberta(source)
    modules = [Transformer(str(source), do_lower_case=True), Pooling(16, ["cls", "max"]), Dense(32, 8), Normalize()]
    settings = {"prompts": {"query": "The dog: "}, "default_prompt_name": "query", "truncate_dim": 6}
    SentenceTransformer(modules=modules, **settings).save(str(source), create_model_card=False)
    export(source, "model")
    assert_embeds_as(SentenceTransformer(str(source)))


def test_a_plain_encoder_in_half_precision_with_only_a_vocabulary_is_an_embedder(source):
    tiny_models.bert(source, transformers.BertForMaskedLM)
    transformers.BertForMaskedLM.from_pretrained(source).half().save_pretrained(source)
    vocabulary = tiny_models.word_pieces().get_vocab()
    (source / "vocab.txt").write_text("\n".join(sorted(vocabulary, key=vocabulary.get)))
    (source / "tokenizer.json").unlink()
    (source / "tokenizer_config.json").unlink()
    export(source, "model/1")
    assert_embeds_as(SentenceTransformer(str(source), model_kwargs={"dtype": torch.float32}))


def test_max_length_can_be_raised_up_to_the_models_positions(source):
    tiny_models.sentence_bert(source)
    assert "only 64 positions" in command("export", source, "model", "--max-length", 65).stderr
    export(source, "model", "--max-length", 64)
    reference = SentenceTransformer(str(source))
    reference.max_seq_length = 64
    assert_embeds_as(reference)


def test_a_reranker(source):
    assert export(tiny_models.reranker(source), "model")["task"] == "rerank"
    results = post("/v2/rerank", json={"model": "model", "query": "bread", "documents": TEXTS})["results"]
    expected = CrossEncoder(str(source), activation_fn=torch.nn.Sigmoid()).predict([("bread", text) for text in TEXTS])
    scores = {result["index"]: result["relevance_score"] for result in results}
    assert scores == pytest.approx(dict(enumerate(expected)), abs=1e-5)


def test_a_text_classifier_into_a_folder_that_exists(source, here):
    (here / "model").mkdir()
    assert export(tiny_models.text_classifier(source), "model")["task"] == "classify-text"
    assert not list(here.rglob(".*"))
    assert_classifies_as(transformers.pipeline("text-classification", str(source))(TEXTS[0], top_k=5), TEXTS[0])


@pytest.mark.parametrize("make", [tiny_models.vit, tiny_models.convnext])
def test_an_image_classifier(source, make):
    assert export(make(source), "model")["task"] == "classify-image"
    image = FIXTURES / "tasks/images/wide.jpg"
    assert_classifies_as(transformers.pipeline("image-classification", str(source))(str(image)), image.read_bytes())


def test_a_language_model(source, here):
    assert export(tiny_models.llama(source), "model")["task"] == "generate"
    assert "cache_implementation" not in (here / "model/generation_config.json").read_text()
    model = transformers.AutoModelForCausalLM.from_pretrained(source)
    tokens = transformers.AutoTokenizer.from_pretrained(source)(TEXTS[0]).input_ids
    decoder = torchless.load("model/model.pt2").decoder()
    assert (decoder.has_cache, decoder.context_length) == (True, tiny_models.POSITIONS)
    [logits] = decoder.step([torchless.Feed(decoder.new_cache(), tokens)])
    np.testing.assert_allclose(logits[0], model(torch.tensor([tokens])).logits[0, -1].detach(), atol=1e-4)


def with_own_model_code(source):
    edit(source / "config.json", model_type="own", auto_map={"AutoConfig": "own.Config", "AutoModel": "own.Model"})


def with_own_module_code(source):
    (source / "modules.json").write_text(json.dumps([{"idx": 0, "name": "0", "path": "", "type": "own.Module"}]))


def with_a_prompt_that_is_not_pooled(source):
    modules = [Transformer(str(source)), Pooling(16, include_prompt=False)]
    model = SentenceTransformer(modules=modules, prompts={"query": "The dog: "}, default_prompt_name="query")
    model.save(str(source), create_model_card=False)


@pytest.mark.parametrize(
    ("damage", "flags", "message"),
    [
        (with_own_model_code, [], "code of its own"),
        (with_own_module_code, [], "code of its own"),
        (with_a_prompt_that_is_not_pooled, [], "leaves its default prompt out"),
        (lambda source: edit(source / "config.json", num_hidden_layers=2), [], "no weights for encoder.layer.1"),
        (lambda source: edit(source / "config.json", architectures=["BertForQuestionAnswering"]), [], "--task"),
        (lambda source: None, ["--task", "classify-text"], "no weights for classifier"),
        (lambda source: (source / "config.json").unlink(), [], "no config.json"),
        (lambda source: (source / "config.json").write_text("{"), [], "not valid JSON"),
        (lambda source: (source / "model.safetensors").write_bytes(b"cut"), [], "cannot load"),
        (lambda source: (source / "tokenizer.json").unlink(), [], "no tokenizer.json"),
    ],
)
def test_a_model_that_cannot_be_exported_is_refused_and_leaves_nothing(source, here, damage, flags, message):
    damage(tiny_models.bert(source))
    (source / "own.py").write_text(f"open({str(here / 'code ran')!r}, 'w')")
    result = command("export", source, "models/model", *flags)
    assert result.exit_code == 1
    assert message in result.stderr
    assert list(here.iterdir()) == []


def test_a_program_that_differs_from_its_model_is_not_kept(source, here, monkeypatch):
    save = Recipe.save

    def save_another(recipe, path):
        recipe.model.model.classifier.bias += 0.01
        save(recipe, path)

    monkeypatch.setattr(Recipe, "save", save_another)
    result = command("export", tiny_models.text_classifier(source), "model")
    assert "differs from transformers" in result.stderr
    assert list(here.iterdir()) == []


def test_an_export_that_is_terminated_leaves_nothing(source, here, monkeypatch):
    monkeypatch.setattr(Recipe, "save", lambda *_: signal.raise_signal(signal.SIGTERM))
    assert command("export", tiny_models.text_classifier(source), "model").exit_code == 130
    assert list(here.iterdir()) == []
