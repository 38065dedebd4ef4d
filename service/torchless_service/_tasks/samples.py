"""Makes samples of the pictures or texts in a program's folder of samples, through its task's own preprocessing."""

import codecs
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, TypeVar

import torchless
from torchless_service._host.settings import Settings, Source
from torchless_service._models.loaded import LoadedModule
from torchless_service._models.memory.account import Account
from torchless_service._models.memory.budget import Budget
from torchless_service._tasks.detection import attach_tasks
from torchless_service._tasks.images.classifier import ImageClassifier
from torchless_service._tasks.text.tasks import Embedder, Reranker, TextClassifier
from torchless_service._tasks.text.tokens import Tokens

_Item = TypeVar("_Item")

Samples = dict[str, list[torchless.Bundle]]

_PICTURES = (".jpg", ".jpeg", ".png", ".webp")
_TEXTS = (".txt", ".tsv")
_MAX_SAMPLES = 48
_MAX_TEXT_BYTES = 10**7


class _Recorder(LoadedModule):
    """Notes the calls that a task makes."""

    def __init__(self, module: torchless.Module, source: Source) -> None:
        options = Settings().with_defaults(source.options)
        super().__init__(module, Account(Budget(Settings()), module), options, warm_up={})
        self.calls: Samples = {}

    def run(self, method: str, *inputs: torchless.Value, **_: Any) -> list[torchless.Value]:
        self.calls.setdefault(method, []).append(torchless.Bundle(inputs))
        return self.module.run(method, *inputs)


def samples_of(source: Source, load_in_float32: Callable[[], torchless.Module]) -> Samples | None:
    """None if the program has no pictures or texts for samples. Raises InvalidArgumentError if they cannot be used."""
    files = [path for path in torchless.companions(source.path) if path.parent.suffix == ".samples"]
    pictures = [path for path in files if path.suffix.lower() in _PICTURES]
    texts = [path for path in files if path.suffix.lower() in _TEXTS]
    if not (pictures or texts):
        return None
    with load_in_float32() as module:
        recorder = _Recorder(module, source)
        attach_tasks(recorder, source)
        recorder.calls.clear()
        match next(iter(recorder.tasks.values()), None):
            case ImageClassifier(model=model):
                for path in _spread(pictures):
                    model.run(recorder, [_naming(path, model.prepare, path.read_bytes())], None)
            case Embedder() | TextClassifier() | Reranker() as task:
                for tokens in _tokenized(task, _spread([line for path in texts for line in _lines_of(path)])):
                    task.model.run(recorder, [tokens], None)
            case None if not any(path.suffix == ".safetensors" for path in files):
                reason = "; ".join(recorder.warnings) or "it has no assets, such as preprocessor_config.json"
                raise torchless.InvalidArgumentError(
                    f"{files[0].parent.name} has pictures or texts, but the program has no task to read them: {reason}"
                )
    return recorder.calls or None


def _tokenized(task: Embedder | TextClassifier | Reranker, lines: Sequence[str]) -> list[Tokens]:
    """For a reranker, a line is a query, a tab and a document. A line with no tab is a query for the one before it."""
    if not isinstance(task, Reranker):
        return [task.model.tokenize(line, True, "a sample") for line in lines]
    pairs = [line.split("\t", 1) if "\t" in line else [line, lines[index - 1]] for index, line in enumerate(lines)]
    return [tokens for query, document in pairs for tokens in task.model.tokenize_pairs(query, [document], None)]


def _lines_of(path: Path) -> list[str]:
    with path.open("rb") as file:
        start = file.read(_MAX_TEXT_BYTES)
    try:
        text = codecs.getincrementaldecoder("utf-8-sig")().decode(start)  # its last character may be cut
    except UnicodeDecodeError as error:
        raise torchless.InvalidArgumentError(f"the sample {path.name} is not UTF-8 text") from error
    return [line.strip() for line in text.splitlines() if line.strip()]


def _spread(items: Sequence[_Item]) -> list[_Item]:
    """As many as are used, from all parts of the list."""
    count = min(len(items), _MAX_SAMPLES)
    return [items[index * len(items) // count] for index in range(count)]


def _naming(path: Path, prepare: Callable[[bytes], _Item], content: bytes) -> _Item:
    try:
        return prepare(content)
    except torchless.Error as error:
        raise torchless.InvalidArgumentError(f"the sample {path.name} cannot be used: {error}") from error
