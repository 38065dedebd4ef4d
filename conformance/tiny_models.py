"""Tiny Hugging Face models with seeded random weights, each saved to a folder as the hub would hold it."""

import json
import string
from collections import Counter

import tokenizers
import torch
import transformers

CORPUS = """
The ferry leaves the harbour at seven, and the market opens an hour later.
How long does bread keep in the freezer? Bread keeps for about three months in the freezer.
A cat sleeps on the warm roof while the dog waits at the door.
The film was slow, but the music was wonderful and the ending made me smile.
Rain is expected in the north on Monday, with strong wind along the coast.
"""
POSITIONS = 64
LABELS = ["anger", "calm", "fear", "joy", "sadness", "surprise", "trust"]
THINGS = ["tabby, tabby cat", "dog", "ferry", "loaf", "roof", "door", "crème brûlée", "kite"]

# At the usual 0.02, a model this small gives nearly the same answer to every input.
_SPREAD = {"initializer_range": 0.3}
_ENCODER = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 32} | _SPREAD


def word_pieces():
    """An uncased tokenizer. The words are counted here, since the library's trainer breaks ties at random."""
    words = Counter(word.strip(string.punctuation) for word in CORPUS.lower().split())
    letters = string.ascii_lowercase + string.digits
    pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *letters, *".,?!'", *(f"##{letter}" for letter in letters)]
    pieces = dict.fromkeys([*pieces, *(word for word, _ in words.most_common())])
    return transformers.BertTokenizer({piece: index for index, piece in enumerate(pieces)}, model_max_length=POSITIONS)


def byte_pairs():
    """A cased tokenizer, whose padding is token 1."""
    trained = tokenizers.ByteLevelBPETokenizer()
    special = ["<s>", "<pad>", "</s>", "<unk>", "<mask>"]
    trained.train_from_iterator([CORPUS], vocab_size=320, special_tokens=special, show_progress=False)
    model = json.loads(trained.to_str())["model"]
    return transformers.RobertaTokenizer(model["vocab"], list(map(tuple, model["merges"])), model_max_length=POSITIONS)


def bert(folder, kind=transformers.BertModel, **settings):
    tokenizer = word_pieces()
    config = transformers.BertConfig(
        vocab_size=len(tokenizer), max_position_embeddings=POSITIONS, **_ENCODER, **settings
    )
    return _saved(folder, kind, config, tokenizer)


def roberta(folder):
    tokenizer = byte_pairs()
    config = transformers.RobertaConfig(vocab_size=len(tokenizer), max_position_embeddings=POSITIONS + 2, **_ENCODER)
    return _saved(folder, transformers.RobertaModel, config, tokenizer)


def sentence_bert(folder):
    """With the files that sentence-transformers 2 wrote, as most embedders on the hub have them."""
    bert(folder)
    paths = {"Transformer": "", "Pooling": "1_Pooling", "Normalize": "2_Normalize"}
    modules = [
        {"idx": index, "name": str(index), "path": path, "type": f"sentence_transformers.models.{kind}"}
        for index, (kind, path) in enumerate(paths.items())
    ]
    pooling = {"word_embedding_dimension": 16, "pooling_mode_cls_token": False, "pooling_mode_mean_tokens": True}
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text(json.dumps(pooling))
    (folder / "modules.json").write_text(json.dumps(modules))
    (folder / "sentence_bert_config.json").write_text(json.dumps({"max_seq_length": 48, "do_lower_case": False}))

    # As in all-MiniLM-L6-v2, the file has padding and truncation of its own, which transformers overrides.
    tokenizer = tokenizers.Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.enable_padding(length=16)
    tokenizer.enable_truncation(16)
    tokenizer.save(str(folder / "tokenizer.json"))
    return folder


def reranker(folder):
    return bert(folder, transformers.BertForSequenceClassification, num_labels=1)


def text_classifier(folder):
    tokenizer = transformers.DistilBertTokenizer(word_pieces().get_vocab(), model_max_length=POSITIONS)
    sizes = {"dim": 16, "n_layers": 1, "n_heads": 2, "hidden_dim": 32, "max_position_embeddings": POSITIONS}
    config = transformers.DistilBertConfig(
        vocab_size=len(tokenizer), id2label=dict(enumerate(LABELS)), **sizes, **_SPREAD
    )
    return _saved(folder, transformers.DistilBertForSequenceClassification, config, tokenizer)


def vit(folder):
    config = transformers.ViTConfig(image_size=32, patch_size=8, id2label=dict(enumerate(THINGS)), **_ENCODER)
    processor = transformers.ViTImageProcessorPil(size={"height": 32, "width": 32})
    return _saved(folder, transformers.ViTForImageClassification, config, processor)


def convnext(folder):
    sizes = {"num_stages": 1, "hidden_sizes": [8], "depths": [1]}
    config = transformers.ConvNextConfig(id2label=dict(enumerate(THINGS)), **sizes, **_SPREAD)
    statistics = {"image_mean": [0.485, 0.456, 0.406], "image_std": [0.229, 0.224, 0.225]}
    processor = transformers.ConvNextImageProcessorPil(size={"shortest_edge": 32}, crop_pct=0.875, **statistics)
    return _saved(folder, transformers.ConvNextForImageClassification, config, processor)


def llama(folder):
    tokenizer = byte_pairs()
    config = transformers.LlamaConfig(
        vocab_size=len(tokenizer), max_position_embeddings=POSITIONS, num_key_value_heads=1, **_ENCODER
    )
    return _saved(folder, transformers.LlamaForCausalLM, config, tokenizer)


def _saved(folder, kind, config, processor):
    torch.manual_seed(0)
    kind(config).save_pretrained(folder)
    processor.save_pretrained(folder)
    return folder
