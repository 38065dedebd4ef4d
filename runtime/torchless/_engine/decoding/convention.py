"""Tells from a method's signature how a language model is called."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from torchless._core.dtypes import DTYPES, Array
from torchless._core.errors import InvalidArgumentError, NotFoundError
from torchless._core.signature import Signature, Spec, Value
from torchless._engine.inputs import check_guards

METHOD = "forward"

_INTEGERS = ("int64", "int32")
_FLOATS = ("float32", "float16", "bfloat16", "float64")


class Role(enum.Enum):
    TOKENS = "token ids"
    POSITIONS = "the position of each token"
    START = "the position of the first token"
    MASK = "an attention mask"
    FIXED = "a value that the export fixed"


@dataclass(frozen=True)
class Convention:
    signature: Signature
    inputs: Sequence[tuple[Role, Spec]]
    logits: Spec | None
    """The first output, if the file describes it."""

    @classmethod
    def of(cls, signature: Signature, has_cache: bool) -> "Convention":
        """Raises NotFoundError unless the method takes token ids, and gives logits."""
        inputs = [(_role(spec, has_cache), spec) for spec in signature.inputs if not spec.has_default]
        unnamed = [index for index, (role, _) in enumerate(inputs) if role is Role.TOKENS]
        unnamed.sort(key=lambda index: inputs[index][1].name != "input_ids")
        if not unnamed or len(unnamed) > (1 if has_cache else 2):
            raise _refusal("it must take one tensor of token ids, as integers of the shape [1, tokens]")
        for index in unnamed[1:]:
            inputs[index] = Role.MASK, inputs[index][1]
        logits = signature.outputs[0] if signature.outputs else None
        if not signature.outputs_vary and not _are_logits(logits, has_cache):
            raise _refusal("its first output must be logits, as floats of the shape [1, tokens, vocabulary]")
        return cls(signature, inputs, logits)

    @property
    def tokens(self) -> Spec:
        return next(spec for role, spec in self.inputs if role is Role.TOKENS)

    @property
    def fixed_tokens(self) -> int | None:
        """How many tokens every call must have, if the export fixed that."""
        shape = self.tokens.shape
        return shape[1] if shape and shape[1] > 0 else None

    @property
    def max_tokens(self) -> int | None:
        """The most tokens that one call takes, if there is a limit."""
        bounds = self.tokens.max_shape
        return self.fixed_tokens or (bounds[1] if bounds else None)

    @property
    def vocabulary_size(self) -> int | None:
        shape = self.logits and self.logits.shape
        return shape[-1] if shape and shape[-1] > 0 else None

    @property
    def gives_last_logits_only(self) -> bool:
        shape = self.logits and self.logits.shape
        return bool(shape and (len(shape) == 2 or shape[1] == 1))

    def allows(self, num_tokens: int) -> bool:
        """Whether the export's conditions on sizes, such as a least one, hold for a call with so many tokens."""
        try:
            check_guards(self.signature, self.arguments([0] * num_tokens, 0))
        except InvalidArgumentError:
            return False
        return True

    def arguments(self, tokens: Sequence[int], start: int, padding: int = 0) -> list[Value]:
        """The inputs for tokens from the position `start` on. No token sees the padding, which comes last."""
        contents = {
            Role.TOKENS: [*tokens, *[0] * padding],
            Role.POSITIONS: range(start, start + len(tokens) + padding),
            Role.START: [start],
            Role.MASK: [1] * len(tokens) + [0] * padding,
        }
        return [spec.value if role is Role.FIXED else _tensor(contents[role], spec) for role, spec in self.inputs]


def _role(spec: Spec, has_cache: bool) -> Role:
    if spec.frozen:
        return Role.FIXED
    rank = 2 if spec.shape is None else len(spec.shape)
    is_integer = spec.tag == "Tensor" and spec.dtype in (*_INTEGERS, None)
    is_one_row = rank == 2 and (spec.shape is None or spec.shape[0] in (1, -1))
    if spec.name == "attention_mask" and is_one_row and not has_cache:
        return Role.MASK
    if is_integer and is_one_row and spec.name != "token_type_ids":
        return Role.POSITIONS if spec.name == "position_ids" else Role.TOKENS
    if is_integer and has_cache and rank < 2:
        return Role.START if spec.shape in ((), (1,)) else Role.POSITIONS
    if spec.name == "input_ids" and is_integer and rank == 2:
        raise _refusal(f"its input_ids ({spec}) have a fixed batch; export it with a batch of 1")
    raise _refusal(f"its input {spec.name} ({spec}) is not token ids, their positions or their mask")


def _are_logits(spec: Spec | None, has_cache: bool) -> bool:
    if spec is None or spec.tag != "Tensor" or spec.dtype not in (*_FLOATS, None):
        return False
    # Without a cache, `[1, classes]` is far more likely a classifier's than the last token's logits.
    return spec.shape is None or len(spec.shape) == 3 or (len(spec.shape) == 2 and has_cache)


def _tensor(values: Sequence[int], spec: Spec) -> Array:
    rank = 2 if spec.shape is None else len(spec.shape)
    return np.array(values, DTYPES[spec.dtype or "int64"]).reshape([(), (-1,), (1, -1)][rank])


def _refusal(reason: str) -> NotFoundError:
    return NotFoundError(f"{METHOD} is not a language model's: {reason}")
