"""One request's generation: its tokens so far, and what each new row of logits adds to its answer."""

from collections import deque
from collections.abc import Collection
from dataclasses import dataclass, field
from time import perf_counter

from torchless_service._tasks.generation.answers import Answer, Candidate, ScoredToken, Usage
from torchless_service._tasks.generation.detokenizing import Detokenizer, StopStrings
from torchless_service._tasks.generation.sampling import Floats, Sampler, log_probabilities


@dataclass(eq=False)
class Conversation:
    tokens: list[int]
    """The prompt, and then what has been generated."""
    max_length: int
    end_tokens: Collection[int]
    alternatives: int | None
    sampler: Sampler
    detokenizer: Detokenizer
    stop_strings: StopStrings
    answer: Answer

    cached_tokens: int = 0
    first_token_time: float | None = None
    """By `perf_counter`."""
    is_finished: bool = False
    failure: Exception | None = None
    has_left: bool = False
    """Whether its request has ended, as it does when the client leaves or the deadline passes."""
    _length: int = 0
    """The characters that have been generated, of which the last may be held back."""
    _released_length: int = 0
    _held_scores: deque[ScoredToken] = field(default_factory=deque)

    def __post_init__(self) -> None:
        self.prompt_length = len(self.tokens)

    @property
    def is_over(self) -> bool:
        return self.is_finished or self.has_left or self.failure is not None

    @property
    def usage(self) -> Usage:
        return Usage(self.prompt_length, self.cached_tokens, len(self.tokens) - self.prompt_length)

    def advance(self, logits: Floats) -> None:
        """Chooses the next token, and adds to the answer whatever that settles."""
        token = self.sampler.choose(logits)
        self.tokens.append(token)
        self.first_token_time = self.first_token_time or perf_counter()
        has_ended = token in self.end_tokens
        is_last = has_ended or len(self.tokens) >= self.max_length
        text = "" if has_ended else self._text_of(token, logits)
        if is_last:
            text += self.detokenizer.flush()
        text = self.stop_strings.add(text)
        if self.stop_strings.found:
            self._finish(text, "stop")
        elif is_last:
            self._finish(text + self.stop_strings.flush(), "stop" if has_ended else "length")
        else:
            self._released_length += len(text)
            self.answer.add(text, self._released_scores())

    def _text_of(self, token: int, logits: Floats) -> str:
        candidates = []
        if self.alternatives is not None:
            for other, logprob in log_probabilities(logits, token, self.alternatives):
                candidates.append(Candidate(self.detokenizer.bytes_of(other), logprob))
        text = self.detokenizer.add(token)
        if candidates:
            self._held_scores.append(ScoredToken(candidates[0], candidates[1:], self._length, self._length + len(text)))
        self._length += len(text)
        return text

    def _released_scores(self) -> list[ScoredToken]:
        """A token's score waits for its text, or it would give away the start of a stop string."""
        held = self._held_scores
        released = []
        while held and held[0].start < self._released_length and held[0].end <= self._released_length:
            released.append(held.popleft())
        return released

    def _finish(self, text: str, reason: str) -> None:
        scored = list(self._held_scores)
        if self.stop_strings.found:
            scored = [token for token in scored if token.start < self._released_length + len(text)]
        self.answer.add(text, scored)
        self.answer.finish(reason, self.usage)
        self.is_finished = True
