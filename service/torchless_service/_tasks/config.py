"""What a model's `config.json` says."""

from typing import Annotated, Any, Self

import msgspec

from torchless_service._host.assets import Assets

Size = Annotated[int, msgspec.Meta(ge=1, le=2**31)]

# These count positions from the padding token's id onwards, so their first positions hold no text.
_OFFSET_POSITIONS = ("roberta", "xlm-roberta", "xlm-roberta-xl", "camembert", "mpnet", "longformer", "data2vec-text")


class ModelConfig(msgspec.Struct, frozen=True):
    model_type: str | None = None
    architectures: list[str] | None = None
    problem_type: str | None = None
    id2label: dict[str, str | int] | None = None
    vocab_size: Size | None = None
    type_vocab_size: int | None = None
    pad_token_id: int | None = None
    max_position_embeddings: int | None = None
    n_positions: int | None = None
    hidden_size: Size | None = None
    dim: Size | None = None
    d_model: Size | None = None
    n_embd: Size | None = None
    # The rest are timm's.
    pretrained_cfg: dict[str, Any] | None = None
    label_names: list[str] | None = None

    @classmethod
    def of(cls, assets: Assets) -> Self:
        return assets.json("config.json", cls)

    @property
    def width(self) -> int | None:
        """The size of a hidden state."""
        return self.hidden_size or self.dim or self.d_model or self.n_embd

    @property
    def max_tokens(self) -> int | None:
        positions = self.max_position_embeddings or self.n_positions
        if positions is None or positions < 0:
            return None
        if self.model_type in _OFFSET_POSITIONS:
            return positions - 1 - (1 if self.pad_token_id is None else self.pad_token_id)
        return positions

    def has_head(self, *endings: str) -> bool:
        """Whether the model's class has a name with one of these endings, such as `ForSequenceClassification`."""
        return any(name.endswith(endings) for name in self.architectures or ())
