"""Ways of looking back at how a tensor was made."""

from collections.abc import Iterator
from typing import Any

from torchless._trace import Tensor, made_by


def either_way(tensor: Tensor, op_type: str) -> Iterator[tuple[Tensor, Tensor]]:
    """The operands of a commutative operator, in both orders."""
    operands = made_by(tensor, op_type)
    if operands:
        yield operands[0], operands[1]
        yield operands[1], operands[0]


def attribute(tensor: Tensor, name: str, default: Any = None) -> Any:
    """An attribute of the node that made `tensor`."""
    node = tensor.value.producer()
    return node.attributes[name].value if node is not None and name in node.attributes else default


def number(tensor: Tensor) -> float | None:
    """The element of a constant that has only one."""
    return float(tensor.data.item()) if tensor.data is not None and tensor.data.size == 1 else None


def unreshaped(tensor: Tensor) -> Tensor:
    """The tensor that has the same elements in the same order, before any change of shape."""
    while inputs := made_by(tensor, "Reshape") or made_by(tensor, "Squeeze") or made_by(tensor, "Unsqueeze"):
        tensor = inputs[0]
    return tensor


def unscaled(tensor: Tensor) -> tuple[Tensor, float]:
    """Splits `tensor` into a tensor of the same shape and the constant factor that it was multiplied by."""
    for source, constant in either_way(tensor, "Mul"):
        factor = number(constant)
        if factor and source.shape == tensor.shape:
            source, earlier = unscaled(source)
            return source, earlier * factor
    operands = made_by(tensor, "Div")
    divisor = number(operands[1]) if operands else None
    if divisor and operands[0].shape == tensor.shape:
        source, earlier = unscaled(operands[0])
        return source, earlier / divisor
    return tensor, 1.0


def cut_from(tensor: Tensor) -> tuple[Tensor, range] | None:
    """What `tensor` is a part of along the last dimension, and which positions it has."""
    node = tensor.value.producer()
    inputs = made_by(tensor, "Slice") or made_by(tensor, "Split") or made_by(tensor, "Gather")
    if node is None or not inputs:
        return None
    source = inputs[0]
    width = source.shape[-1]
    if not isinstance(width, int):
        return None
    limits = [limit.data.ravel().tolist() for limit in inputs[1:] if limit.data is not None]
    if len(limits) != len(inputs) - 1:
        return None
    match node.op_type, limits:
        case "Slice", [[start], [stop], [axis], [step]] if axis == source.ndim - 1:
            return source, range(width)[start:stop:step]
        case "Split", [sizes] if attribute(tensor, "axis") == source.ndim - 1:
            index = node.outputs.index(tensor.value)
            return source, range(sum(sizes[:index]), sum(sizes[: index + 1]))
        case "Gather", [[index]] if attribute(tensor, "axis") == source.ndim - 1:
            return source, range(index % width, index % width + 1)
    return None
