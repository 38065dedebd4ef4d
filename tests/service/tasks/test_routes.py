"""Each task through its real client, against the answers of sentence-transformers and transformers."""

import io
import json
import struct
import zlib
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import quote

import cohere
import numpy as np
import openai
import pytest
from PIL import Image

from tests.service.process import metric, ready, records
from tests.service.tasks.models import EMBEDDERS, TASKS, assert_labels, assert_vectors, embed, expected

KEY = "secret"


@pytest.fixture(scope="module")
def running():
    with ready("--model-repository", TASKS, "--api-key", KEY, headers={"Authorization": f"Bearer {KEY}"}) as pair:
        yield pair


@pytest.fixture(scope="module")
def server(running):
    return running[1]


@pytest.fixture(scope="module")
def openai_client(server):
    with openai.OpenAI(base_url=str(server.base_url.join("/v1")), api_key=KEY, max_retries=0) as client:
        yield client


def vectors(answer):
    assert [item.index for item in answer.data] == list(range(len(answer.data)))
    return [item.embedding for item in answer.data]


def test_models_are_listed_with_their_tasks(server, openai_client):
    tasks = {module["handle"]: module["tasks"] for module in server.get("/v1/modules").json()["modules"]}
    assert {name for name in tasks if tasks[name] == ["embed"]} >= set(EMBEDDERS)
    assert tasks["reranker"] == ["rerank"]
    assert tasks["text-classifier"] == ["classify-text"]
    assert tasks["vit"] == ["classify-image"]
    assert {model.id for model in openai_client.models.list()} == {name for name in tasks if tasks[name]}
    assert openai_client.models.retrieve("vit").id == "vit"


@pytest.mark.parametrize("name", EMBEDDERS)
def test_embeddings_match_sentence_transformers(openai_client, name):
    case = expected(name)
    answer = openai_client.embeddings.create(model=name, input=case["texts"])
    assert_vectors(vectors(answer), case["embeddings"])
    assert answer.usage.prompt_tokens == answer.usage.total_tokens == sum(case["num_tokens"])
    for given in (case["texts"][0], case["token_ids"], [case["token_ids"]]):
        answer = openai_client.embeddings.create(model=name, input=given, encoding_format="float")
        assert_vectors(vectors(answer), case["embeddings"][:1])


@pytest.mark.parametrize("name", EMBEDDERS)
def test_a_long_text_is_refused_unless_it_may_be_truncated(openai_client, name):
    case = expected(name)
    with pytest.raises(openai.BadRequestError, match=f"input 1 is past the model's {case['max_length']} tokens"):
        openai_client.embeddings.create(model=name, input=["short", case["long_text"]])
    texts = [case["long_text"], case["long_text"] + " and more" * 50_000]
    answer = openai_client.embeddings.create(model=name, input=texts, extra_body={"truncate": True})
    assert_vectors(vectors(answer), [case["long_embedding"]] * 2)


@pytest.mark.parametrize(
    ("name", "normalizes"), [("embedder", True), ("embedder-pooled", True), ("embedder-onnx", False)]
)
def test_dimensions_keep_a_vector_at_unit_length(openai_client, name, normalizes):
    case = expected(name)
    wanted = np.array(case["embeddings"])[:, :4]
    if normalizes:
        wanted /= np.linalg.norm(wanted, axis=1, keepdims=True)
    assert_vectors(vectors(openai_client.embeddings.create(model=name, input=case["texts"], dimensions=4)), wanted)


@pytest.mark.parametrize("name", ["embedder", "embedder-fixed"])
def test_each_caller_gets_its_own_vectors(server, name):
    case = expected(name)
    random = np.random.default_rng(0)
    picks = [random.integers(len(case["texts"]), size=size) for size in [300, *[1, 2, 5] * 12]]
    with ThreadPoolExecutor(12) as pool:
        found = pool.map(lambda pick: embed(server, name, [case["texts"][index] for index in pick]), picks)
    for pick, answer in zip(picks, found, strict=True):
        assert_vectors(answer, np.array(case["embeddings"])[pick])


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"input": []}, "from 1 to 2048 texts"),
        ({"input": ["a"] * 2049}, "from 1 to 2048 texts"),
        ({"input": [""] * 200_000}, "far past the limit"),
        ({"input": "a" * 1_000_001, "truncate": True}, "past the limit of 1000000"),
        ({"input": ["a", 1]}, "mixes kinds"),
        ({"input": [[]]}, "no tokens"),
        ({"input": [2, -1]}, "token id outside"),
        ({"input": [2, 10**30]}, "token id outside"),
        ({"input": [1.5]}, r"\$.input\[0\]"),
        ({"input": "\ud800"}, "cannot be tokenised"),
        ({"input": None}, "missing required field `input`"),
        ({"dimensions": 17}, "from 1 to this model's 16"),
        ({"dimensions": 0}, "from 1 to this model's 16"),
        ({"encoding_format": "int8"}, "encoding_format"),
        ({"model": "vit"}, "its task is classify-image"),
    ],
)
def test_a_bad_request_for_embeddings_says_what_is_wrong(openai_client, fields, words):
    body = json.dumps({"model": "embedder", "input": "a"} | fields).encode()
    with pytest.raises(openai.BadRequestError) as refusal:
        openai_client.post("/embeddings", content=body, cast_to=object)
    assert refusal.value.type == "invalid_request_error"
    refusal.match(words)


@pytest.mark.parametrize("kind", ["Client", "ClientV2"])
def test_scores_match_the_cross_encoder(server, kind):
    case = expected("reranker")
    order = np.argsort(case["scores"])[::-1].tolist()
    with getattr(cohere, kind)(api_key=KEY, base_url=str(server.base_url)) as client:
        results = client.rerank(model="reranker", query=case["query"], documents=case["documents"]).results
        assert [result.index for result in results] == order
        assert_vectors([result.relevance_score for result in results], sorted(case["scores"], reverse=True))
        best = client.rerank(model="reranker", query=case["query"], documents=case["documents"], top_n=2).results
        assert [result.index for result in best] == order[:2]
        with pytest.raises(cohere.NotFoundError) as refusal:
            client.rerank(model="absent", query="a", documents=["b"])
    assert "absent" in refusal.value.body["message"]


def test_documents_may_be_objects_and_may_be_cut_or_returned(server):
    asked = {"model": "reranker", "query": "a cat", "documents": [{"text": "the cat"}, "the dog"]}
    results = server.post("/v1/rerank", json=asked | {"return_documents": True}).json()["results"]
    assert {result["index"]: result["document"]["text"] for result in results} == {0: "the cat", 1: "the dog"}
    assert results[0]["relevance_score"] > results[1]["relevance_score"]
    first, second = server.post("/v2/rerank", json=asked | {"max_tokens_per_doc": 1}).json()["results"]
    assert first["relevance_score"] == pytest.approx(second["relevance_score"], abs=1e-6)
    assert "rank_fields" in server.post("/v1/rerank", json=asked | {"rank_fields": ["title"]}).json()["message"]


def test_text_labels_match_the_pipeline(server):
    case = expected("text-classifier")
    for text, wanted in zip(case["texts"], case["answers"], strict=True):
        if text:
            assert_labels(server.post("/predictions/text-classifier", content=text), wanted)
    assert server.post("/predictions/text-classifier", content=case["long_text"]).status_code == 400
    answer = server.post("/predictions/text-classifier/1?truncate=true", content=case["long_text"])
    assert_labels(answer, case["long_answer"])


def test_a_text_is_the_same_however_it_is_sent(server):
    text = expected("text-classifier")["texts"][0]
    form = {"Content-Type": "application/x-www-form-urlencoded"}
    for request in (
        {"content": text.encode("utf-8-sig")},
        {"content": text.encode("utf-16"), "headers": {"Content-Type": "TEXT/PLAIN; Charset=UTF-16"}},
        {"content": text, "headers": form},
        {"content": f"data={quote(text)}", "headers": form},
        {"files": {"data": (None, text)}},
        {"files": {"data": ("text.txt", text.encode())}},
        {"json": text},
        {"json": {"data": text}},
    ):
        assert_labels(server.post("/predictions/text-classifier", **request), expected("text-classifier")["answers"][0])


@pytest.mark.parametrize("name", ["vit", "convnext"])
def test_image_labels_match_the_pipeline(server, name):
    for file, wanted in expected(name).items():
        content = (TASKS / "images" / file).read_bytes()
        assert_labels(server.post(f"/predictions/{name}", content=content), wanted)
        assert_labels(server.post(f"/predictions/{name}/1.0", files={"data": (file, content)}), wanted)


def test_a_grey_png_of_16_bits_has_the_labels_of_one_of_8(server):
    file = io.BytesIO()
    Image.fromarray(np.asarray(Image.open(TASKS / "images/grey.jpg"), np.uint16) * 257).save(file, "PNG")
    assert_labels(server.post("/predictions/vit", content=file.getvalue()), expected("vit")["grey.jpg"])


def image(size, kind):
    file = io.BytesIO()
    Image.new("L", size).save(file, kind)
    return file.getvalue()


def png_that_claims(side):
    header = b"IHDR" + struct.pack(">IIBBBBB", side, side, 8, 0, 0, 0, 0)
    real = image((1, 1), "PNG")
    return real[:12] + header + struct.pack(">I", zlib.crc32(header)) + real[33:]


JPEG = (TASKS / "images/wide.jpg").read_bytes()


@pytest.mark.parametrize(
    ("route", "request_", "status", "words"),
    [
        ("vit", {"content": b"a cat"}, 400, "not a JPEG, PNG or WebP"),
        ("vit", {"content": image((8, 8), "BMP")}, 400, "not a JPEG, PNG or WebP"),
        ("vit", {"content": JPEG[:-200]}, 400, "damaged"),
        ("vit", {"content": b""}, 400, "no data"),
        ("vit", {"files": {"file": ("a.jpg", JPEG)}}, 400, "called data"),
        ("vit", {"content": b"x", "headers": {"Content-Type": "multipart/form-data"}}, 400, "form is not valid"),
        ("vit", {"content": b"x", "headers": {"Content-Type": "multipart/form-data; boundary=b"}}, 400, "form"),
        *(("vit", {"content": png_that_claims(side)}, 413, "64 million") for side in (8001, 10_000, 60_000)),
        ("convnext", {"content": image((1, 60_000), "PNG")}, 413, "too long and narrow"),
        ("text-classifier", {"content": JPEG}, 400, "takes text"),
        ("text-classifier", {"json": {"text": "a"}}, 400, "JSON here"),
        ("embedder", {"content": b"a"}, 400, "its task is embed"),
        ("vit/2", {"content": JPEG}, 404, "no version"),
        ("absent", {"content": JPEG}, 404, "no module"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_prediction_has_torchserves_error(server, route, request_, status, words):
    answer = server.post(f"/predictions/{route}", **request_)
    assert answer.status_code == answer.json()["code"] == status
    assert answer.json()["type"].endswith("Exception")
    assert words in answer.json()["message"]


def test_every_route_but_ping_needs_the_key(server, openai_client):
    wrong = {"Authorization": "Bearer wrong"}
    assert server.get("/ping", headers=wrong).json() == {"status": "Healthy"}
    assert server.post("/predictions/vit", content=JPEG, headers=wrong).status_code == 401
    assert server.post("/v2/rerank", json={}, headers=wrong).status_code == 401
    with pytest.raises(openai.AuthenticationError):
        openai_client.with_options(api_key="wrong").embeddings.create(model="embedder", input="a")
    with pytest.raises(openai.AuthenticationError):
        openai_client.with_options(api_key="wrong").models.list()


def test_a_request_counts_as_one_call_and_its_text_is_not_logged(running):
    process, server = running
    before = metric(server, "torchless_calls_total", module="embedder", method="embed")
    embed(server, "embedder", ["a private matter"] * 200)
    assert metric(server, "torchless_calls_total", module="embedder", method="embed") == before + 1
    assert not [record for record in records(process) if record.get("status") == 200]
    assert "private" not in process.log()
