"""From a classifier's logits to named probabilities."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from torchless_service._host.assets import AssetError, Assets
from torchless_service._tasks.config import ModelConfig
from torchless_service._tasks.signature import Array

_TOP = 5


@dataclass(frozen=True)
class Labels:
    names: list[str]
    problem_type: str | None

    @classmethod
    def of(cls, assets: Assets, config: ModelConfig, num_logits: int) -> Self:
        """Raises AssetError if the assets name another number of labels."""
        names = label_names(assets, config) or [f"LABEL_{index}" for index in range(num_logits)]
        if len(names) != num_logits:
            raise AssetError(f"the assets name {len(names)} labels, but the program gives {num_logits} logits")
        return cls(names, config.problem_type)

    def top(self, logits: Array) -> dict[str, float]:
        """The five likeliest, in order. A name that two classes share, as in ImageNet, has the higher's score."""
        scores = self._scores(logits)
        top: dict[str, float] = {}
        for index in np.argsort(-scores, kind="stable")[:_TOP]:
            top.setdefault(self.names[index], float(scores[index]))
        return top

    def _scores(self, logits: Array) -> Array:
        if self.problem_type == "regression":
            return logits
        if self.problem_type == "multi_label_classification" or len(logits) == 1:
            return sigmoid(logits)
        powers = np.exp(logits.astype(np.float64) - logits.max())
        return np.asarray(powers / powers.sum())


def sigmoid(logits: Array) -> Array:
    return np.asarray(np.exp(-np.logaddexp(0, -logits.astype(np.float64))))


def label_names(assets: Assets, config: ModelConfig) -> list[str] | None:
    """TorchServe's file outranks `config.json`. A list there, such as `["n01440764", "tench"]`, ends with the name."""
    if "index_to_name.json" in assets:
        given = assets.json("index_to_name.json", dict[str, str | list[str]])
        names = {index: name if isinstance(name, str) else "".join(name[-1:]) for index, name in given.items()}
        return _in_order(names, "index_to_name.json")
    if config.id2label:
        return _in_order({index: str(name) for index, name in config.id2label.items()}, "id2label in config.json")
    return config.label_names


def _in_order(names: dict[str, str], place: str) -> list[str]:
    indices = [str(index) for index in range(len(names))]
    if not names or names.keys() != set(indices):
        raise AssetError(f"the keys of {place} must be 0, 1, 2 and so on")
    return [names[index] for index in indices]
