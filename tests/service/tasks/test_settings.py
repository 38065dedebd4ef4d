"""The steps around a program, against what transformers, sentence-transformers and tokenizers do."""

import itertools
import json
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from tests.service.tasks.models import TASKS
from torchless_service._host.assets import Assets
from torchless_service._tasks.batching import Limits, choose_batch, slices
from torchless_service._tasks.images.decoding import decode_image
from torchless_service._tasks.images.processors import read_processor
from torchless_service._tasks.images.timm import read_pretrained_cfg
from torchless_service._tasks.text.sentence_files import Pooling
from torchless_service._tasks.text.tokens import TextTokenizer
from torchless_service._tasks.tokenizer import load_tokenizer

PROCESSORS = json.loads((TASKS.parent / "task-settings/processors.json").read_text())
POOLINGS = json.loads((TASKS.parent / "task-settings/poolings.json").read_text())


def assets_with(folder, name, content):
    (folder / "asset").write_text(json.dumps(content))
    return Assets({name: folder / "asset"})


@pytest.mark.parametrize("case", PROCESSORS, ids=lambda case: case["config"]["image_processor_type"])
def test_pixels_match_transformers(case, tmp_path):
    preprocessing = read_processor(assets_with(tmp_path, "preprocessor_config.json", case["config"]), None, 3)
    for name, wanted in case["images"].items():
        pixels = preprocessing.apply(decode_image((TASKS / "images" / name).read_bytes(), "RGB"))
        assert list(pixels.shape) == wanted["shape"]
        np.testing.assert_allclose(pixels.ravel()[:: wanted["step"]], wanted["values"], rtol=1e-6, atol=2e-5)


@pytest.mark.parametrize(
    ("settings", "program_height", "resized", "box"),
    [
        ({}, None, (55, 33), (12, 0, 44, 32)),  # torchvision rounds the corner (11.5, 0.5) to even numbers
        ({"crop_mode": "squash"}, 32, (33, 33), (0, 0, 32, 32)),
        ({"test_input_size": [3, 48, 48], "test_crop_pct": 1.0}, 48, (80, 48), (16, 0, 64, 48)),
    ],
)
def test_timm_scales_by_its_crop_fraction(settings, program_height, resized, box):
    image = Image.fromarray(np.random.default_rng(0).integers(256, size=(60, 100, 3), dtype=np.uint8))
    config = {"input_size": [3, 32, 32], "crop_pct": 0.95, "mean": [0.1, 0.2, 0.3], "std": [1, 2, 4]} | settings
    wanted = (np.array(image.resize(resized, Image.BICUBIC).crop(box)) / 255 - config["mean"]) / config["std"]
    pixels = read_pretrained_cfg(config, 3, program_height).apply(image)
    np.testing.assert_allclose(pixels, wanted.transpose(2, 0, 1), atol=1e-6)


@pytest.mark.parametrize("case", POOLINGS["cases"], ids=lambda case: "-".join(case["modes"]))
def test_poolings_match_sentence_transformers(case, tmp_path):
    pooling = Pooling.of(assets_with(tmp_path, "1_Pooling/config.json", {"pooling_mode": case["modes"]}))
    vector = pooling.apply(np.array(POOLINGS["states"], np.float32), case["prompt_length"])
    np.testing.assert_allclose(vector, case["vector"], atol=1e-5)


@pytest.mark.parametrize("name", ["reranker", "embedder-pooled"])
@pytest.mark.parametrize("side", ["right", "left"])
def test_pairs_are_cut_as_tokenizers_cuts_them(name, side, tmp_path):
    settings = assets_with(tmp_path, "tokenizer_config.json", {"truncation_side": side})
    assets = Assets({"tokenizer.json": TASKS / name / "tokenizer.json", **settings.files})
    ours = TextTokenizer(assets, lowercase=False)
    theirs = load_tokenizer(assets)
    texts = ["abcdefghijklmn"[:count].replace("", " ").strip() for count in range(12)]
    for limit, first, second in itertools.product((11, 12), texts, texts):
        theirs.enable_truncation(limit, direction=side)
        wanted = theirs.encode(first, second[::-1])
        found = ours.join(ours.words(first, limit), ours.words(second[::-1], limit), limit)
        assert found == (wanted.ids, wanted.type_ids)


def rows_of(lengths):
    return [SimpleNamespace(length=length, number=number) for number, length in enumerate(lengths)]


def test_a_batch_has_the_oldest_text_and_those_like_it():
    waiting = rows_of([40, 200, 5, 41, 40, 80, 39])
    assert {row.number for row in choose_batch(Limits(256, may_pad=True), waiting)} == {0, 3, 4, 6}
    assert [row.number for row in choose_batch(Limits(256), waiting)] == [0, 4]


@given(st.lists(st.integers(1, 512), min_size=1, max_size=200), st.integers(1, 64))
def test_batches_hold_every_text_once_with_little_padding(lengths, max_rows):
    done = []
    for waiting in slices(rows_of(lengths)):
        while waiting:
            batch = choose_batch(Limits(max_rows, may_pad=True), waiting)
            assert batch[0] is waiting[0]
            assert len(batch) <= max_rows
            tokens = len(batch) * max(row.length for row in batch)
            assert tokens <= 1024
            assert tokens - sum(row.length for row in batch) <= 24
            done += [row.number for row in batch]
            waiting = [row for row in waiting if row.number not in done]
    assert sorted(done) == list(range(len(lengths)))
