"""Writes tests/fixtures/tasks: tiny models with their assets, and in each `expected.json` the answers that
sentence-transformers or transformers' pipeline gives. `make fixtures`."""

import json
import shutil
import tempfile
from pathlib import Path

import numpy as np
import onnx
import torch
import transformers
from PIL import ExifTags, Image
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Normalize, Pooling, Transformer
from torch.export import Dim, export

from conformance import tiny_models
from conformance.exporting import save_pt2, save_pte

FIXTURES = Path(__file__).parents[1] / "tests/fixtures/tasks"
TEXTS = [
    "The ferry leaves the harbour at seven.",
    "cat",
    "How long does bread keep in the freezer?",
    "  Crème brûlée, 東京 \N{GRINNING FACE}\n",
    "A cat sleeps on the warm roof while the dog waits at the door, and the market opens an hour later.",
    "RAIN on Monday!",
    "",
]
LONG_TEXT = "The music was wonderful and the ending made me smile. " * 12
QUERY = "How long does bread keep?"
BATCH = Dim("batch", max=256)
LENGTH = Dim("length", max=tiny_models.POSITIONS)


class Output(torch.nn.Module):
    """Returns one of the model's outputs, by name."""

    def __init__(self, model, name):
        super().__init__()
        self.model = model
        self.name = name

    def forward(self, input_ids=None, attention_mask=None, token_type_ids=None, pixel_values=None):
        if pixel_values is not None:
            return {self.name: self.model(pixel_values)[self.name]}
        types = {} if token_type_ids is None else {"token_type_ids": token_type_ids}
        return {self.name: self.model(input_ids, attention_mask, **types)[self.name]}


class Unnamed(torch.nn.Module):
    """Hidden states, from inputs whose names say nothing."""

    def __init__(self, model):
        super().__init__()
        self.model = model

    def forward(self, first, second):
        return self.model(first, second).last_hidden_state


class Pooled(Unnamed):
    def forward(self, ids, mask):
        total = (super().forward(ids, mask) * mask.unsqueeze(-1)).sum(1)
        return torch.nn.functional.normalize(total, dim=-1)


def tokens(source, *names, count=2, length=12):
    tokenizer = transformers.AutoTokenizer.from_pretrained(source)
    batch = tokenizer(TEXTS[:count], padding="max_length", truncation=True, max_length=length, return_tensors="pt")
    return {name: batch[name] for name in names or batch}


def by_name(model, inputs):
    return export(model.eval(), (), inputs, dynamic_shapes={name: {0: BATCH, 1: LENGTH} for name in inputs})


def by_order(model, source):
    inputs = tuple(tokens(source, "input_ids", "attention_mask").values())
    return export(model.eval(), inputs, dynamic_shapes=[{0: BATCH, 1: LENGTH}] * 2)


def encoder(source):
    return transformers.AutoModel.from_pretrained(source)


def embeddings(reference):
    lengths = [len(reference.tokenizer(text).input_ids) for text in TEXTS]
    return {
        "texts": TEXTS,
        "num_tokens": lengths,
        "token_ids": reference.tokenizer(TEXTS[0]).input_ids,
        "embeddings": reference.encode(TEXTS).tolist(),
        "max_length": reference.max_seq_length,
        "long_text": LONG_TEXT,
        "long_embedding": reference.encode(LONG_TEXT).tolist(),
    }


def embedder(source, folder):
    tiny_models.sentence_bert(source)
    save_pt2(by_name(Output(encoder(source), "last_hidden_state"), tokens(source)), folder / "model.pt2")
    return embeddings(SentenceTransformer(str(source)))


def embedder_as_is(source, folder):
    tiny_models.bert(source)
    SentenceTransformer(modules=[Transformer(str(source)), Pooling(16, "cls")]).save(
        str(source), create_model_card=False
    )
    inputs = tokens(source, "token_type_ids", "input_ids", "attention_mask")
    save_pt2(by_name(encoder(source), inputs), folder / "model.pt2")
    return embeddings(SentenceTransformer(str(source)))


def embedder_pooled(source, folder):
    tiny_models.roberta(source)
    save_pt2(by_order(Pooled(encoder(source)), source), folder / "model.pt2")
    return embeddings(SentenceTransformer(modules=[Transformer(str(source)), Pooling(16, "mean"), Normalize()]))


def embedder_fixed(source, folder):
    tiny_models.sentence_bert(source)
    inputs = tokens(source, "input_ids", "attention_mask", count=4, length=32)
    save_pt2(export(Output(encoder(source), "last_hidden_state").eval(), (), inputs), folder / "model.pt2")
    reference = SentenceTransformer(str(source))
    reference.max_seq_length = 32
    return embeddings(reference)


def embedder_onnx(source, folder):
    tiny_models.bert(source)
    path = folder / "onnx/model.onnx"
    path.parent.mkdir()
    program = by_name(Output(encoder(source), "last_hidden_state"), tokens(source))
    torch.onnx.export(program, f=path, output_names=["last_hidden_state"], external_data=False, verbose=False)
    model = onnx.load(path)
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces
    onnx.save(model, path)
    return embeddings(SentenceTransformer(str(source)))


def embedder_pte(source, folder):
    tiny_models.sentence_bert(source)
    save_pte(by_order(Unnamed(encoder(source)), source), folder / "model.pte")
    return embeddings(SentenceTransformer(str(source)))


def save_text_scorer(source, folder):
    model = transformers.AutoModelForSequenceClassification.from_pretrained(source)
    save_pt2(by_name(Output(model, "logits"), tokens(source)), folder / "model.pt2")


def reranker(source, folder):
    save_text_scorer(tiny_models.reranker(source), folder)
    documents = [*filter(None, TEXTS), LONG_TEXT]
    reference = CrossEncoder(str(source), activation_fn=torch.nn.Sigmoid())
    scores = reference.predict([(QUERY, document) for document in documents])
    return {"query": QUERY, "documents": documents, "scores": scores.tolist()}


def probabilities(answers):
    return {answer["label"]: answer["score"] for answer in answers}


def text_classifier(source, folder):
    save_text_scorer(tiny_models.text_classifier(source), folder)
    classify = transformers.pipeline("text-classification", str(source), top_k=5, truncation=True)
    answers = [probabilities(answer) for answer in classify([*TEXTS, LONG_TEXT])]
    return {"texts": TEXTS, "answers": answers[:-1], "long_text": LONG_TEXT, "long_answer": answers[-1]}


def image_classifier(source, folder):
    model = transformers.AutoModelForImageClassification.from_pretrained(source)
    inputs = {"pixel_values": torch.randn(2, 3, 32, 32)}
    program = export(Output(model, "logits").eval(), (), inputs, dynamic_shapes={"pixel_values": {0: BATCH}})
    save_pt2(program, folder / "model.pt2")
    classify = transformers.pipeline("image-classification", str(source), top_k=5)
    return {path.name: probabilities(classify(str(path))) for path in sorted((FIXTURES / "images").iterdir())}


def vit(source, folder):
    return image_classifier(tiny_models.vit(source), folder)


def convnext(source, folder):
    return image_classifier(tiny_models.convnext(source), folder)


def save_images(folder):
    folder.mkdir()
    patches = np.random.default_rng(0).integers(0, 256, (5, 7, 4), dtype=np.uint8)
    with_alpha = Image.fromarray(patches).resize((61, 45), Image.Resampling.BICUBIC)
    picture = with_alpha.convert("RGB")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    picture.save(folder / "wide.jpg")
    picture.save(folder / "wide.webp")
    picture.save(folder / "rotated.jpg", exif=exif)
    picture.resize((37, 70)).save(folder / "tall.png")
    picture.resize((9, 6)).save(folder / "small.png")
    picture.convert("L").save(folder / "grey.jpg")
    picture.convert("CMYK").save(folder / "cmyk.jpg")
    picture.quantize(16).save(folder / "palette.png")
    with_alpha.save(folder / "alpha.png")


EMBEDDERS = [embedder, embedder_as_is, embedder_pooled, embedder_fixed, embedder_onnx, embedder_pte]


def main():
    shutil.rmtree(FIXTURES, ignore_errors=True)
    FIXTURES.mkdir()
    save_images(FIXTURES / "images")
    for make in (*EMBEDDERS, reranker, text_classifier, vit, convnext):
        folder = FIXTURES / make.__name__.replace("_", "-")
        folder.mkdir()
        with tempfile.TemporaryDirectory() as source:
            expected = make(Path(source), folder)
            shutil.copytree(source, folder, ignore=shutil.ignore_patterns("*.safetensors"), dirs_exist_ok=True)
        (folder / "expected.json").write_text(json.dumps(expected) + "\n")


if __name__ == "__main__":
    main()
