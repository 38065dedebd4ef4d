"""Finds out, by a few runs at the load, how a text model's program may be called and what its answers depend on."""

import dataclasses
from collections.abc import Sequence

import numpy as np

import torchless
from torchless_service._host.assets import AssetError
from torchless_service._models.loaded import LoadedModule
from torchless_service._tasks.batching import Limits
from torchless_service._tasks.signature import Array, Signature
from torchless_service._tasks.text.program import IDS, MASK, TextProgram, input_matchings
from torchless_service._tasks.text.tokens import TextTokenizer, Tokens

_PREFERRED_OUTPUTS = ("sentence_embedding", "logits", "last_hidden_state", "token_embeddings")
_MAX_ROWS = 256
_LONG = 24
_TOLERANCE = 1e-4
_REDUCED_TOLERANCE = 0.2
"""int8 rounds by a scale that its neighbours may change. Padding that is not masked changes far more than this."""


class Trials:
    """Its constructor and methods raise AssetError."""

    def __init__(self, loaded: LoadedModule, tokenizer: TextTokenizer, pad_id: int, max_tokens: int | None) -> None:
        self._loaded = loaded
        self._tokenizer = tokenizer
        signature = Signature.of(loaded)
        matchings = input_matchings(signature)
        bounds = [spec.max_size(1) for spec in matchings[0].values()]
        self.max_tokens = min(filter(None, [max_tokens, *bounds]), default=512)
        if self.max_tokens <= tokenizer.pair.num_special + 1:
            raise AssetError(f"the model takes only {self.max_tokens} tokens")
        self._short = self._sample(2, seed=0)
        self._long = self._sample(min(_LONG, self.max_tokens - tokenizer.single.num_special), seed=1)
        self.program = self._choose([TextProgram(signature, inputs, pad_id) for inputs in matchings])
        outputs = self.program.run(loaded, [self._short])
        signature.require_stateless(loaded)
        self.output = signature.choose_output(outputs, *_PREFERRED_OUTPUTS)
        self.output_name = signature.output_name(self.output)
        self._require_row_for_each_text(outputs[self.output])
        self.sample = self._answer(self.program, [self._short])
        """The output for one short text: a vector for each token, or one vector."""
        is_reduced = loaded.options.precision != "float32" or outputs[self.output].itemsize < 4
        self._tolerance = _REDUCED_TOLERANCE if is_reduced else _TOLERANCE

    def limits(self) -> Limits:
        """Texts are joined only in ways that have left the answer to a sample as it was alone."""
        program = self.program
        ids = program.inputs[IDS]
        max_rows = min(filter(None, [_MAX_ROWS, *(spec.max_size(0) for spec in program.inputs.values())]))
        limits = Limits(max_rows, True, program.min_length, has_fixed_rows=ids.fixed_size(0) is not None)
        if max_rows > 1 and self._is_unchanged_beside(self._long):
            return limits
        if max_rows > 1 and self._is_unchanged_beside(self._sample(2, seed=2)):
            return dataclasses.replace(limits, may_pad=False)
        return dataclasses.replace(limits, max_rows=1)

    def _choose(self, programs: list[TextProgram]) -> TextProgram:
        """The first that runs. Of two, the one whose mask works."""
        usable = []
        failure = None
        for program in programs:
            try:
                usable.append(self._with_least_sizes(program))
            except torchless.InvalidArgumentError as error:
                failure = failure or error
        if not usable:
            raise AssetError(f"the program fails on the tokenizer's tokens: {failure}")
        if len(usable) > 1:
            usable = [program for program in usable if self._has_working_mask(program)]
        if not usable:
            raise AssetError(f"the program's inputs have no names, and none of them acts as the {MASK}")
        return usable[0]

    def _with_least_sizes(self, program: TextProgram) -> TextProgram:
        """The metadata shows fixed sizes, but an export's lower bounds show only when a call is refused."""
        ids = program.inputs[IDS]
        lengths = [min(length, self.max_tokens) for length in (1, 4, 8, 16, 64, self.max_tokens)]
        candidates = [
            dataclasses.replace(program, min_rows=rows, min_length=length)
            for length in dict.fromkeys(ids.fixed_size(1) or length for length in lengths)
            for rows in dict.fromkeys(ids.fixed_size(0) or rows for rows in (1, 2))
        ]
        failures = []
        for candidate in candidates:
            # The shortest text, one that is just too long to be padded, and one with the vocabulary's last token.
            words = min(candidate.min_length + 1, self.max_tokens) - self._tokenizer.single.num_special
            samples = [self._sample(0 if self._tokenizer.single.num_special else 1, 0), self._sample(max(words, 1), 1)]
            try:
                for sample in samples:
                    candidate.run(self._loaded, [sample])
            except torchless.InvalidArgumentError as error:
                failures.append(error)
            else:
                return candidate
        raise failures[0]

    def _has_working_mask(self, program: TextProgram) -> bool:
        """Whether the answer depends on the text, and far less on what the padding holds."""
        padded = dataclasses.replace(program, min_length=max(program.min_length, len(self._long.ids)))
        other_padding = dataclasses.replace(padded, pad_id=self._long.ids[len(self._long.ids) // 2])
        self.output = program.signature.choose_output(padded.run(self._loaded, [self._short]), *_PREFERRED_OUTPUTS)
        answer = self._answer(padded, [self._short])
        by_padding = _difference(self._answer(other_padding, [self._short]), answer)
        other_text = self._answer(padded, [self._sample(2, seed=2)])
        # A token's own state differs with the token even if attention sees nothing, so the first special one is used.
        is_per_token = answer.ndim == 2 and self._tokenizer.single.num_special > 0
        by_text = _difference(other_text[0], answer[0]) if is_per_token else _difference(other_text, answer)
        return by_padding < by_text / 4

    def _require_row_for_each_text(self, output: Array) -> None:
        length = max(len(self._short.ids), self.program.min_length)
        is_per_token = output.ndim == 3 and output.shape[1] == length
        if not (output.ndim in (1, 2) or is_per_token) or len(output) != self.program.min_rows or not output.size:
            wanted = "[batch, length, width] or [batch, width]"
            raise AssetError(f"the program gives {self.output_name} as {list(output.shape)}, and not as {wanted}")
        if not np.isfinite(output[0, : len(self._short.ids)] if is_per_token else output[0]).all():
            raise AssetError(f"the program gives NaN or infinity in {self.output_name}")
        if output.ndim == 2 and self._answer(self.program, [self._long]).shape != output.shape[1:]:
            raise AssetError(f"{self.output_name} has a number for each token, which no task here can use")

    def _is_unchanged_beside(self, neighbour: Tokens) -> bool:
        try:
            joined = self._answer(self.program, [neighbour, self._short])
        except (torchless.InvalidArgumentError, IndexError):
            return False
        return joined.shape == self.sample.shape and _difference(joined, self.sample) <= self._tolerance

    def _answer(self, program: TextProgram, rows: Sequence[Tokens]) -> Array:
        """The output for the last row, without its padding."""
        row = np.atleast_1d(program.run(self._loaded, rows)[self.output][len(rows) - 1]).astype(np.float32)
        return row[: len(rows[-1].ids)] if row.ndim == 2 else row

    def _sample(self, num_words: int, seed: int) -> Tokens:
        """Tokens from the upper half of the vocabulary, where few are special. Seed 1 begins with the very last."""
        size = self._tokenizer.base_vocabulary_size
        words = np.random.default_rng(seed).integers(size // 2, max(size, 1), num_words).tolist()
        return self._tokenizer.single.fill([size - 1, *words[1:]] if seed == 1 else words)


def _difference(found: Array, wanted: Array) -> float:
    """Relative to the size of the values, though never to less than 1, since a logit may well be near zero."""
    return float(np.linalg.norm(found - wanted)) / max(float(np.linalg.norm(wanted)), 1.0)
