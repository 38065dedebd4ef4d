"""The three tasks on text, and which of them a model has."""

import dataclasses
import functools
from dataclasses import dataclass

import numpy as np

from torchless_service._host.assets import POOLING, AssetError, Assets
from torchless_service._models.loaded import LoadedModule
from torchless_service._tasks.config import ModelConfig
from torchless_service._tasks.labels import Labels, label_names
from torchless_service._tasks.signature import Array
from torchless_service._tasks.text.model import TextModel
from torchless_service._tasks.text.program import MASK, TYPES
from torchless_service._tasks.text.sentence_files import SentenceFiles
from torchless_service._tasks.text.tokens import TextTokenizer
from torchless_service._tasks.text.trials import Trials

_MIN_UNLABELLED_WIDTH = 8
"""With nothing else to go by, fewer numbers than this may as well be logits as an embedding."""


@dataclass(frozen=True)
class Embedder:
    model: TextModel
    width: int
    """That of an answer, which `truncate_dim` may make less than the model's."""
    normalizes: bool

    def finish(self, vectors: Array, dimensions: int | None) -> Array:
        """As with OpenAI, a vector of unit length still has it once it is cut to `dimensions`."""
        vectors = vectors[:, :dimensions]
        if self.normalizes:
            vectors = vectors / np.maximum(np.linalg.norm(vectors, axis=1, keepdims=True), 1e-12)
        return np.ascontiguousarray(vectors[:, : self.width])


@dataclass(frozen=True)
class Reranker:
    model: TextModel


@dataclass(frozen=True)
class TextClassifier:
    model: TextModel
    labels: Labels


class TextTaskBuilder:
    """Reads a text model's assets and tries its program. The constructor and the methods raise AssetError."""

    def __init__(self, loaded: LoadedModule, assets: Assets) -> None:
        self._assets = assets
        self._is_task_named = loaded.options.task is not None
        self._config = config = ModelConfig.of(assets)
        self._files = files = SentenceFiles.of(assets)
        tokenizer = TextTokenizer(assets, files.lowercase)
        vocabulary_size = config.vocab_size or tokenizer.vocabulary_size
        if tokenizer.base_vocabulary_size > vocabulary_size:
            sizes = f"{tokenizer.base_vocabulary_size} tokens, but the model has {vocabulary_size}"
            raise AssetError(f"tokenizer.json is another model's: it has {sizes}")
        pad_ids = [config.pad_token_id, tokenizer.pad_id, 0]
        pad_id = next(token for token in pad_ids if token is not None and 0 <= token < vocabulary_size)
        max_tokens = min(filter(None, [files.max_tokens or tokenizer.max_tokens, config.max_tokens]), default=None)
        self._trials = trials = Trials(loaded, tokenizer, pad_id, max_tokens)
        if trials.program.min_length > 4 and MASK not in trials.program.inputs:
            self._require_named_task(f"the program needs padding, and takes no {MASK} to hide it")
        self._model = TextModel(
            tokenizer, trials.program, trials.output, trials.limits(), trials.max_tokens, vocabulary_size, files.prompt
        )

    def likeliest_task(self) -> str:
        sample = self._trials.sample
        config = self._config
        if sample.ndim == 2 or self._trials.output_name == "sentence_embedding":
            return "embed"
        if len(sample) == 1:
            return "rerank"
        if self._trials.output_name == "logits" or "index_to_name.json" in self._assets:
            return "classify-text"
        if "Pooling" in self._files.modules:
            return "embed"
        labels = label_names(self._assets, config) or []
        if len(labels) == len(sample) or (config.has_head("ForSequenceClassification") and len(sample) != config.width):
            return "classify-text"
        if len(sample) < _MIN_UNLABELLED_WIDTH and len(sample) != config.width:
            self._require_named_task(f"the program gives {len(sample)} numbers, which may be logits or an embedding")
        return "embed"

    def build(self, name: str) -> object:
        sample = self._trials.sample
        if name == "embed":
            return self._pooling_embedder() if sample.ndim == 2 else self._pooled_embedder()
        if sample.ndim == 2:
            raise AssetError(f"the program gives {self._trials.output_name} for each token, and no logits for a text")
        if "Pooling" not in self._files.modules and self._files.modules:
            raise AssetError(f"modules.json has {self._files.modules[0][:80]}, which is not implemented")
        if name == "rerank":
            return self._reranker()
        return TextClassifier(self._model, Labels.of(self._assets, self._config, len(sample)))

    def _pooling_embedder(self) -> Embedder:
        pooling = self._files.pooling(self._assets)
        width = self._trials.sample.shape[1]
        for place, wanted in ((POOLING, pooling.width), ("config.json", self._config.width)):
            if wanted not in (None, width):
                found = f"{self._trials.output_name} is {width} wide"
                raise AssetError(f"{found}, but by {place} the model's hidden states are {wanted} wide")
        if self._trials.output_name == "logits":
            self._require_named_task("the program gives logits for each token, and no hidden states")
        skipped = 0
        if self._files.prompt and not pooling.includes_prompt:
            tokenizer = self._model.tokenizer
            skipped = tokenizer.single.num_leading + len(tokenizer.words(self._files.prompt, self._model.max_tokens))
        model = dataclasses.replace(self._model, pool=functools.partial(pooling.apply, start=skipped))
        return self._embedder(model, width * len(pooling.modes), "Normalize" in self._files.modules)

    def _pooled_embedder(self) -> Embedder:
        """The program has done the pooling. Unless it names its output as the final one, it may lack what follows."""
        sample = self._trials.sample
        later = [module for module in self._files.modules if module not in ("Pooling", "Normalize")]
        if later and self._trials.output_name != "sentence_embedding":
            self._require_named_task(f"modules.json has {later[0][:80]}, and the program may not include it")
        if self._trials.output_name == "pooler_output":
            self._require_named_task("the program gives only pooler_output, which sentence-transformers does not use")
        has_unit_length = abs(float(np.linalg.norm(sample)) - 1) < 1e-5
        return self._embedder(self._model, len(sample), has_unit_length or self._files.modules[-1:] == ["Normalize"])

    def _embedder(self, model: TextModel, width: int, normalizes: bool) -> Embedder:
        return Embedder(model, min(width, self._files.max_width or width), normalizes)

    def _reranker(self) -> Reranker:
        if len(self._trials.sample) != 1:
            raise AssetError(f"the program gives {len(self._trials.sample)} logits, and a reranker gives one")
        needs_types = self._model.tokenizer.pair.uses_types and (self._config.type_vocab_size or 0) > 1
        if needs_types and TYPES not in self._model.program.inputs:
            self._require_named_task(f"the program takes no {TYPES}, by which the model tells query from document")
        return Reranker(self._model)

    def _require_named_task(self, doubt: str) -> None:
        if not self._is_task_named:
            raise AssetError(f"{doubt}; if that is as it should be, name the task with the load option `task`")
