"""int8 and int4 for a language model that decodes in a shared pass, measured on text.

Logits can move by any common offset and mean the same, so the measure is on what is sampled from: the cosine between
the square roots of two next-token distributions, which is also called their Bhattacharyya coefficient.
"""

import functools
from collections.abc import Iterator, Sequence

import numpy as np
from msgspec.structs import replace

from torchless._compiler.checking.running import Subject
from torchless._compiler.checking.samples import in_order
from torchless._compiler.tuning import blocks
from torchless._compiler.tuning.blocks import Format
from torchless._compiler.tuning.precision import unchanged
from torchless._core.dtypes import Array
from torchless._core.errors import InvalidArgumentError
from torchless._core.manifest import CompiledMethod, Decoding, Deviation, SharedPass
from torchless._engine.decoding.backend import Segment
from torchless._engine.decoding.convention import Convention
from torchless._engine.decoding.together import Together, session_of
from torchless._engine.inputs import check_inputs
from torchless._engine.samples import Sample

_LADDERS: dict[str, Sequence[tuple[Format, Format | None]]] = {
    "int8": [(Format(8, 128), Format(8, 128)), (Format(8, 32), Format(8, 32)), (Format(8, 32), None)],
    "int4": [(Format(4, 32), Format(8, 128))],
}
"""The formats of the inner layers and of the output layer, from the fastest to the most exact."""
_SHARE_OF_LOSS = 0.5  # real text differs from the samples, so a faster format may use only this much of what is allowed
_MAX_TOKENS = 512
_LEAST_TOKENS = 32
_NUM_GENERATED = 8


def quantized(
    method: CompiledMethod, subject: Subject, supplied: Sequence[Sample], precision: str, min_similarity: float
) -> CompiledMethod:
    """The method with both of its graphs in the first format that is close enough, or else in the last."""
    decoding = method.decoding
    assert decoding is not None
    assert decoding.shared is not None
    convention = Convention.of(method.signature, has_cache=True)
    trial = _TextTrial(decoding, subject, convention, supplied)
    for inner, output in _LADDERS[precision]:
        choose = functools.partial(_format_of, inner, output, trial.vocabulary_size)
        graph, layers = blocks.rewritten(decoding.shared.graph, subject.folder, choose)
        if not any(layer.bits for layer in layers):
            return replace(method, deviation=unchanged(precision))
        shared = replace(decoding.shared, graph=graph)
        deviation, perplexity = trial.measure(shared, precision)
        if 1 - (deviation.cosine_similarity or 0) <= _SHARE_OF_LOSS * (1 - min_similarity):
            break
    return replace(
        method,
        graph=blocks.rewritten(method.graph, subject.folder, choose)[0],
        decoding=replace(decoding, shared=shared, perplexity={"float32": trial.perplexity, precision: perplexity}),
        deviation=replace(deviation, num_layers=len(layers), float_layers=blocks.float_layers(layers)),
    )


def _format_of(inner: Format, output: Format | None, vocabulary_size: int, weight: Array) -> Format | None:
    return output if len(weight) == vocabulary_size else inner


class _TextTrial:
    """Texts with float32's logits. With no samples, they are what the model itself writes."""

    def __init__(
        self, decoding: Decoding, subject: Subject, convention: Convention, supplied: Sequence[Sample]
    ) -> None:
        assert decoding.shared is not None
        self._subject = subject
        self._context_length = decoding.context_length or 1
        backend = self._backend(decoding.shared)
        self._texts = list(_texts_of(supplied, subject, convention, self._context_length))
        self._source = "supplied"
        if sum(map(len, self._texts)) < min(_LEAST_TOKENS, self._context_length):
            self._texts = self._generated(backend, convention.vocabulary_size or 2)
            self._source = "generated"
        self._expected = [_log_probabilities(backend, text) for text in self._texts]
        self.vocabulary_size = self._expected[0].shape[1]
        self.perplexity = self._perplexity([_chosen(*pair) for pair in zip(self._expected, self._texts, strict=True)])

    def measure(self, shared: SharedPass, precision: str) -> tuple[Deviation, float]:
        """How far the graph is from float32, and its perplexity."""
        backend = self._backend(shared)
        cosines = []
        errors = []
        same_choices = []
        chosen = []
        for text, expected in zip(self._texts, self._expected, strict=True):
            found = _log_probabilities(backend, text)
            cosines.append(np.exp((found + expected) / 2).sum(axis=1))
            errors.append(np.abs(np.exp(found) - np.exp(expected)).max())
            same_choices.append(found.argmax(axis=1) == expected.argmax(axis=1))
            chosen.append(_chosen(found, text))
        similarity = min(float(np.nan_to_num(np.concatenate(cosines).mean())), 1.0)
        deviation = Deviation(precision, similarity, float(max(errors)), None, self._source, len(self._texts))
        same_top_choice = float(np.concatenate(same_choices).mean())
        return replace(deviation, centered_similarity=similarity, same_top_choice=same_top_choice), self._perplexity(
            chosen
        )

    def _backend(self, shared: SharedPass) -> Together:
        session = session_of(shared, self._subject.folder, self._subject.target)
        return Together(shared, self._context_length, session, spare_bytes=0)

    def _generated(self, backend: Together, vocabulary_size: int) -> list[list[int]]:
        random = np.random.default_rng(0)
        # Tokenizers number their common tokens first.
        texts = random.integers(min(vocabulary_size, 2000), size=(_NUM_GENERATED, 1)).tolist()
        memories = [backend.new_memory() for _ in texts]
        for _ in range(min(_MAX_TOKENS // 2 // _NUM_GENERATED, self._context_length) - 1):
            segments = [Segment(memory, text[:-1], text[-1:], 1) for memory, text in zip(memories, texts, strict=True)]
            for text, logits in zip(texts, backend.run(segments, None), strict=True):
                text.append(int(np.argmax(logits + random.gumbel(size=logits.shape))))
        return list(texts)

    @staticmethod
    def _perplexity(chosen: Sequence[Array]) -> float:
        return float(np.exp(-np.concatenate(chosen).mean()))


def _texts_of(
    supplied: Sequence[Sample], subject: Subject, convention: Convention, context_length: int
) -> Iterator[list[int]]:
    """Each sample's tokens, until there are enough."""
    room = _MAX_TOKENS
    for sample in supplied:
        try:
            inputs = in_order(sample, subject.signature)
            check_inputs(subject.signature, inputs)
        except InvalidArgumentError as error:
            raise InvalidArgumentError(f"a sample for {subject.signature.name} does not fit: {error}") from error
        tokens = np.asarray(inputs[subject.signature.inputs.index(convention.tokens)])
        text = tokens.ravel().tolist()[: min(room, context_length)]
        if len(set(text)) > 1:
            room -= len(text)
            yield text


def _log_probabilities(backend: Together, text: Sequence[int]) -> Array:
    (logits,) = backend.run([Segment(backend.new_memory(), (), text, len(text))], None)
    shifted: Array = logits - logits.max(axis=1, keepdims=True)
    shifted -= np.log(np.exp(shifted).sum(axis=1, keepdims=True))
    return shifted


def _chosen(log_probabilities: Array, text: Sequence[int]) -> Array:
    """The log-probability of each token after the first."""
    return log_probabilities[np.arange(len(text) - 1), text[1:]]
