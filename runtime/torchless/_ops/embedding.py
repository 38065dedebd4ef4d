"""Looking up rows of a table."""

from torchless._ops.arguments import checked_indices
from torchless._ops.registry import lowers
from torchless._trace import Size, Tensor


@lowers("aten.embedding")
def embedding(
    weight: Tensor, indices: Tensor, padding_idx: Size = -1, scale_grad_by_freq: bool = False, sparse: bool = False
) -> Tensor:
    """All but the first two arguments concern only gradients."""
    return weight.take(0, checked_indices(indices, weight.shape[0]))
