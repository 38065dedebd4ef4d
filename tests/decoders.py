"""Real exports of tiny language models, and transformers' logits for them."""

import functools

import numpy as np

import torchless
from tests.programs import FIXTURES

DECODERS = FIXTURES / "decoders"
SHARING = ["llama", "gpt2", "gemma3", "executorch", "executorch-one-token"]
NAMES = [*SHARING, "uncached"]


def path_of(name):
    return next((DECODERS / name).glob("model.*"))


@functools.cache
def module_of(name):
    return torchless.load(path_of(name), threads=1)


class Expected:
    """Three texts that fill the context, and the logits at some of their positions."""

    def __init__(self, name):
        stored = np.load(DECODERS / name / "expected.npz")
        self.texts = stored["tokens"].tolist()
        self._positions = stored["positions"].tolist()
        self._logits = stored["logits"]

    def assert_ends_at(self, text, stop, logits):
        rows = [self._positions.index(position) for position in range(stop - len(logits), stop)]
        assert rows
        np.testing.assert_allclose(logits, self._logits[text, rows], rtol=1e-4, atol=1e-4)

    def first_logits(self, text):
        """Those of the first 12 tokens."""
        return self._logits[text, :12]
