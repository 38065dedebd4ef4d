"""Choosing the next token from a row of logits. Sorting the vocabulary would take a millisecond, so nothing does."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

import torchless

Floats: TypeAlias = NDArray[np.float32]

_BLOCK = 256
_GREEDY_BELOW = 1e-5
_LOWEST_EXPONENT = -80.0  # below it come subnormal numbers, which are slow
_LOWEST_LOGPROB = -9999.0  # OpenAI's stand-in for a token that cannot occur, since JSON has no infinity


@dataclass(frozen=True)
class Sampling:
    temperature: float = 1.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    seed: int | None = None


class Sampler:
    """Chooses the tokens of one conversation. Its steps come in transformers' order."""

    def __init__(self, sampling: Sampling, prompt: Sequence[int], vocabulary_size: int) -> None:
        self._sampling = sampling
        self._random = np.random.default_rng(None if sampling.seed is None else sampling.seed % 2**64)
        self._generated: set[int] = set()
        self._seen = np.unique(prompt) if sampling.repetition_penalty != 1 else None
        """The tokens that the repetition penalty applies to. Unlike OpenAI's penalties, it counts the prompt."""
        self._offsets: Floats | None = None
        if sampling.logit_bias or sampling.frequency_penalty or sampling.presence_penalty:
            self._offsets = np.zeros(vocabulary_size, np.float32)
            self._offsets[list(sampling.logit_bias)] = list(sampling.logit_bias.values())

    def choose(self, logits: Floats) -> int:
        scores = self._penalised(logits)
        token = int(scores.argmax())  # a NaN counts as the highest
        if not np.isfinite(scores[token]):
            raise torchless.Error(f"the model gave a logit of {scores[token]}", "InvalidProgram")
        if self._sampling.temperature >= _GREEDY_BELOW:
            token = self._sample(_exponentials(scores, scores[token], self._sampling.temperature))
        self._remember(token)
        return token

    def _penalised(self, logits: Floats) -> Floats:
        scores = logits
        if self._seen is not None:
            penalty = self._sampling.repetition_penalty
            seen = logits[self._seen]
            scores = logits.copy()
            scores[self._seen] = np.where(seen < 0, seen * penalty, seen / penalty)
        return scores if self._offsets is None else scores + self._offsets

    def _remember(self, token: int) -> None:
        is_new = token not in self._generated
        self._generated.add(token)
        if self._offsets is not None:
            self._offsets[token] -= self._sampling.frequency_penalty + is_new * self._sampling.presence_penalty
        if self._seen is not None and is_new:
            self._seen = np.append(self._seen, token)

    def _sample(self, weights: Floats) -> int:
        """A weight is a token's probability over that of the likeliest.

        A token is within `top_p` if the likelier ones add up to less than that. One that is not is drawn again, from
        among those likelier ones.
        """
        sampling = self._sampling
        if 0 < sampling.top_k < len(weights):
            weights *= weights >= _nth_highest(weights, sampling.top_k)
        nucleus = sampling.top_p * weights.sum()
        if sampling.min_p:
            weights *= weights >= sampling.min_p
        while True:
            token = self._draw(weights)
            if sampling.top_p == 1 or weights[token] >= 1:
                return token
            weights *= weights > weights[token]
            if weights.sum() < nucleus:
                return token

    def _draw(self, weights: Floats) -> int:
        """Draws a block of tokens and then one of its tokens, which takes far fewer random numbers than one race."""
        starts = np.arange(0, len(weights), _BLOCK)
        start = int(starts[self._race(np.add.reduceat(weights, starts))])
        return start + self._race(weights[start : start + _BLOCK])

    def _race(self, weights: Floats) -> int:
        """Draws an index in proportion to its weight, by the Gumbel-max trick.

        The last bits of logits depend on which conversations shared the step. They change this draw only in a near tie
        between two tokens. With a cumulative sum, they would move thousands of boundaries.
        """
        return int((weights / self._random.standard_exponential(len(weights))).argmax())


def _exponentials(scores: Floats, highest: float, temperature: float = 1.0) -> Floats:
    exponents: Floats = scores - highest
    exponents.clip(_LOWEST_EXPONENT * temperature, 0, out=exponents)
    exponents *= 1 / temperature
    return np.exp(exponents, out=exponents)


def _nth_highest(values: Floats, rank: int) -> float:
    if rank <= _BLOCK <= len(values):
        # At least `rank` values reach the bound, and few others do.
        maxima = values[: len(values) // _BLOCK * _BLOCK].reshape(-1, _BLOCK).max(axis=0)
        values = values[values >= np.partition(maxima, -rank)[-rank]]
    return float(np.partition(values, -rank)[-rank])


def log_probabilities(logits: Floats, token: int, alternatives: int) -> list[tuple[int, float]]:
    """The token and then the likeliest ones, each with its log-probability before penalties and temperature."""
    highest = logits.max()
    log_total = highest + np.log(_exponentials(logits, highest).sum())
    tokens = [token]
    count = min(alternatives, len(logits))
    if count:
        likeliest = np.flatnonzero(logits >= _nth_highest(logits, count))
        tokens += likeliest[np.argsort(-logits[likeliest], kind="stable")[:count]].tolist()
    return list(zip(tokens, np.maximum(logits[tokens] - log_total, _LOWEST_LOGPROB).tolist(), strict=True))
