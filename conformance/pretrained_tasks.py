"""Serves real models, and holds the answers that unchanged clients get to those of each model's own library.

    pytest conformance/pretrained_tasks.py

It downloads from Hugging Face and takes minutes, so pytest collects it only by name. If TORCHLESS_EXPORTS names a
folder, the exports are kept there, and those that are there already are used again.
"""

import json
import os
import subprocess
from contextlib import contextmanager
from pathlib import Path

import cohere
import numpy as np
import openai
import pytest
import torch
import transformers
from huggingface_hub import snapshot_download
from PIL import Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Pooling, Transformer
from sklearn.datasets import load_sample_images

from tests.service.process import BIN, ready

MODELS = {
    "minilm": "sentence-transformers/all-MiniLM-L6-v2",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "e5": "intfloat/e5-small-v2",
    "multilingual": "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2",
    "msmarco": "cross-encoder/ms-marco-MiniLM-L6-v2",
    "sst2": "distilbert/distilbert-base-uncased-finetuned-sst-2-english",
    "resnet50": "microsoft/resnet-50",
    "vit": "google/vit-base-patch16-224",
}
TEXTS = [
    "Bread keeps for about three months in a freezer, if it is wrapped well.",
    "no",
    "  An UNEVEN film:\r\nhalf of it is wonderful,\thalf of it drags.  ",
    "query: Où est la gare ? 駅はどこですか。 Где вокзал? \N{STEAM LOCOMOTIVE}",
    "Special tokens such as [SEP], <s> and <pad> can turn up in text.",
    "The committee met on Tuesday to discuss the new bridge, and agreed on nothing but lunch. " * 5,
]
LONG_TEXT = "The tide came in over the flats, and the birds moved up the beach ahead of it. " * 40
VECTOR_BOUND = 1e-4
PROBABILITY_BOUND = 1e-3


@pytest.fixture(scope="module")
def exports(tmp_path_factory):
    return Path(os.environ.get("TORCHLESS_EXPORTS") or tmp_path_factory.mktemp("exports")).absolute()


@pytest.fixture
def serve(exports, tmp_path):
    """Serves one model from a repository of its own, and gives the server's URL."""

    @contextmanager
    def serve(handle, folder=None):
        if folder is None:
            folder = exports / handle
            if not folder.exists():
                subprocess.run([BIN / "torchless", "export", MODELS[handle], folder], check=True)
        (tmp_path / handle).symlink_to(folder)
        with ready("--model-repository", tmp_path) as (_, client):
            yield str(client.base_url).rstrip("/")

    return serve


@pytest.fixture
def _own_cache():
    """The usual cache is used, in which each export has left its compiled program."""


def assert_embeds_as(reference, url, handle):
    def embed(texts, **options):
        return [item.embedding for item in client.embeddings.create(model=handle, input=texts, **options).data]

    expected = reference.encode([*TEXTS, LONG_TEXT])
    with openai.OpenAI(base_url=f"{url}/v1", api_key="unused") as client:
        assert [model.id for model in client.models.list()] == [handle]
        got = [*embed(TEXTS), *embed(LONG_TEXT, extra_body={"truncate": True})]
        alone = [embed(text, encoding_format="float")[0] for text in TEXTS]
        with pytest.raises(openai.BadRequestError):
            embed(LONG_TEXT)
    print(f"{handle}: differs by {np.abs(got - expected).max():.1e}")
    np.testing.assert_allclose(got, expected, rtol=0, atol=VECTOR_BOUND)
    np.testing.assert_allclose(alone, expected[:-1], rtol=0, atol=VECTOR_BOUND)


def assert_curl_gets(expected, *arguments):
    answer = json.loads(subprocess.check_output(["curl", "--silent", "--noproxy", "*", *arguments]))
    assert list(answer) == [item["label"] for item in expected]
    assert list(answer.values()) == pytest.approx([item["score"] for item in expected], abs=PROBABILITY_BOUND)


@pytest.mark.parametrize("handle", ["minilm", "mpnet", "e5", "multilingual"])
def test_openai_gets_the_vectors_of_sentence_transformers(serve, handle):
    with serve(handle) as url:
        assert_embeds_as(SentenceTransformer(MODELS[handle]), url, handle)


def test_an_onnx_snapshot_is_served_as_it_is_downloaded(serve):
    snapshot = snapshot_download("Xenova/all-MiniLM-L6-v2", allow_patterns=["*.json", "onnx/model.onnx"])
    # It has none of sentence-transformers' files, so it takes 512 tokens, is pooled by the mean and is not normalised.
    reference = SentenceTransformer(modules=[Transformer(MODELS["minilm"], max_seq_length=512), Pooling(384, "mean")])
    with serve("xenova", snapshot) as url:
        assert_embeds_as(reference, url, "xenova")


def test_cohere_gets_the_scores_of_the_cross_encoder(serve):
    query = "How long can bread be frozen?"
    documents = [*TEXTS, LONG_TEXT]
    reference = CrossEncoder(MODELS["msmarco"], activation_fn=torch.nn.Sigmoid())
    expected = reference.predict([(query, document) for document in documents])
    with serve("msmarco") as url:
        for kind in (cohere.ClientV2, cohere.Client):
            results = kind(api_key="unused", base_url=url).rerank(model="msmarco", query=query, documents=documents)
            assert [result.index for result in results.results] == list(np.argsort(-expected))
            scores = [result.relevance_score for result in results.results]
            assert scores == pytest.approx(sorted(expected, reverse=True), abs=PROBABILITY_BOUND)


def test_curl_gets_the_pipelines_labels_for_a_text(serve):
    classify = transformers.pipeline("text-classification", MODELS["sst2"])
    with serve("sst2") as url:
        for text in TEXTS:
            assert_curl_gets(classify(text, top_k=5), f"{url}/predictions/sst2", "--data-binary", text)


@pytest.mark.parametrize("handle", ["resnet50", "vit"])
def test_curl_gets_the_pipelines_labels_for_a_jpeg(serve, handle, tmp_path):
    classify = transformers.pipeline("image-classification", MODELS[handle])
    temple, flower = map(Image.fromarray, load_sample_images().images)
    wide = tmp_path / "wide.jpg"
    tall = tmp_path / "tall.jpg"
    temple.save(wide)
    flower.crop((170, 0, 473, 427)).save(tall)
    with serve(handle) as url:
        route = f"{url}/predictions/{handle}"
        assert_curl_gets(classify(str(wide)), route, "--upload-file", wide, "--request", "POST")
        assert_curl_gets(classify(str(wide)), route, "--data-binary", f"@{wide}")
        assert_curl_gets(classify(str(tall)), route, "--form", f"data=@{tall}")
