"""Runs the examples of docs/exporting.md, and holds the page to what it says of their files."""

import re
from contextlib import chdir
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch
import transformers

import torchless
from conformance.exporting import assert_same, eager, to_values

ROOT = Path(__file__).parents[1]
PAGE = (ROOT / "docs/exporting.md").read_text()


def small_bert(name, dtype):
    """The architecture of the model that the page names, so that nothing is downloaded."""
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_attention_heads": 2, "num_hidden_layers": 1}
    return transformers.BertModel(transformers.BertConfig(vocab_size=32, **sizes)).to(dtype)


def small_tokenizer(name):
    words = "[PAD] [UNK] [CLS] [SEP] [MASK] a sentence another which is longer . ,".split()
    return transformers.BertTokenizer(vocab={word: index for index, word in enumerate(words)})


@pytest.fixture(scope="module")
def page(tmp_path_factory):
    """The names that the examples define, and the `folder` of their files."""
    names = {"folder": tmp_path_factory.mktemp("exports"), "__name__": __name__}
    with chdir(names["folder"]), pytest.MonkeyPatch.context() as patch:
        patch.setattr(transformers.AutoModel, "from_pretrained", small_bert)
        patch.setattr(transformers.AutoTokenizer, "from_pretrained", small_tokenizer)
        torch.manual_seed(0)
        for example in re.findall(r"```python\n(.*?)```", PAGE, re.DOTALL):
            exec(example, names)
    return SimpleNamespace(**names)


@pytest.mark.parametrize("suffix", ["pt2", "pte", "onnx"])
def test_the_classifier_keeps_its_names_and_takes_any_batch(page, suffix):
    module = torchless.load(page.folder / f"classifier.{suffix}")
    meta = module.method_meta("forward")
    assert [spec["name"] for spec in meta["inputs"] + meta["outputs"]] == ["features", "probabilities"]
    for batch in (1, 5, 256):
        inputs = (torch.randn(batch, 16),)
        assert_same(module.forward(*to_values(inputs)), eager(page.classifier, inputs))


def test_the_embedder_takes_any_batch_and_length(page):
    module = torchless.load(page.folder / "embedder.pt2")
    for sentences in (["a"], ["a sentence", "another sentence, which is a longer sentence.", "is"]):
        text = page.tokenizer(sentences, padding=True, return_tensors="pt")
        inputs = (text.input_ids, text.attention_mask)
        assert_same(module.forward(*to_values(inputs)), eager(page.embedder, inputs))


def test_a_written_buffer_is_state(page):
    module, add = torchless.load(page.folder / "total.pt2"), page.Add()
    for inputs in [(torch.randn(3),), (torch.randn(3),)]:
        assert_same(module.forward(*to_values(inputs)), eager(add, inputs))


def test_methods_share_their_state(page):
    module, models = torchless.load(page.folder / "total.pte"), {"add": page.Add(), "drain": page.Drain()}
    models["drain"].total = models["add"].total
    for method, size in [("add", 3), ("add", 3), ("drain", 1), ("add", 3)]:
        inputs = (torch.rand(size),)
        assert_same(module.run(method, *to_values(inputs)), eager(models[method], inputs))
    assert module.run("get_width") == [3]


def test_each_refusal_is_worded_as_the_page_says(page, tmp_path):
    torch.save(page.classifier.state_dict(), tmp_path / "checkpoint.pt")
    (tmp_path / "pointer.pt2").write_text("version https://git-lfs.github.com/spec/v1\n")
    fixtures = ROOT / "tests/fixtures"
    files = {
        "missing: operator": fixtures / "custom-pt2/model.pt2",
        "delegate": fixtures / "custom-pte/model.pte",
        "a .ptd file": fixtures / "custom-pte/model.pte",
        "holds several models": fixtures / "archive-pt2/model.pt2",
        "torch.save": tmp_path / "checkpoint.pt",
        "Git LFS pointer": tmp_path / "pointer.pt2",
        "dimension 0 must be": page.folder / "classifier.pt2",
    }
    assert re.findall(r"^\| `(.*?)`", PAGE.partition("## When a file is refused")[2], re.MULTILINE) == list(files)
    for words, path in files.items():
        with pytest.raises(torchless.Error, match=re.escape(words)):
            torchless.load(path).forward(torch.ones(257, 16).numpy())


def test_the_onnx_files_weights_are_beside_it(page):
    assert (page.folder / "classifier.onnx.data").stat().st_size
