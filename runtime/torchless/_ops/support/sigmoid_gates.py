"""Recognises `x * sigmoid(a * x)`, as in SiLU, where onnxruntime's rough Sigmoid is good enough and gets fused."""

from dataclasses import dataclass

from torchless._trace import Tensor, made_by, notes, op


@dataclass(frozen=True)
class Gate:
    """The note on a tensor that is the sigmoid of `logits`."""

    logits: Tensor


def as_gate(factor: Tensor, gated: Tensor) -> Tensor:
    """`factor`, recomputed with onnxruntime's Sigmoid if it is the sigmoid of `gated` or of a multiple of it."""
    gate = notes().get(factor.value)
    if not isinstance(gate, Gate):
        return factor
    sources = [gate.logits, *made_by(gate.logits, "Mul")]
    return op.Sigmoid(gate.logits) if any(gated.value is source.value for source in sources) else factor
