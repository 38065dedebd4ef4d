"""Stops a run before it reaches a kernel that its sizes would crash.

A `check` is only reported once the run has ended. A guard makes onnxruntime fail on the spot: a Gather goes out of
range, and the kernel depends on that Gather through a Reshape, which copies nothing. The Reshape goes as far upstream
as it can, usually onto an input of the graph, where it comes between no two nodes that onnxruntime would fuse.
"""

from collections.abc import Iterator, Sequence

import onnx_ir as ir

from torchless._core.dtypes import INT64
from torchless._core.errors import InvalidProgramError
from torchless._trace.context import current
from torchless._trace.size import Size, bounds, smaller
from torchless._trace.tensor import Tensor, as_tensor

GUARD = "torchless.guard"
"""Marks a Reshape that changes no shape in a call that has elements to work on."""
WINDOWED = frozenset({"AveragePool", "Conv", "ConvTranspose", "MaxPool"})
"""The kernels whose guards leave no spatial size of their results at 0."""


def unproven(tensor: Tensor, sizes: Sequence[Size]) -> list[Size]:
    """Those of `sizes` that may be below 1 when `tensor` is computed."""
    doubtful = [size for size in sizes if bounds(size)[0] < 1]
    for node, _ in upstream(tensor):
        if not doubtful:
            break
        if node.op_type in WINDOWED:
            proven = current().tensor_of(node.outputs[0]).shape[2:]
            doubtful = [size for size in doubtful if size not in proven]
    return doubtful


def least_of(tensor: Tensor, sizes: Sequence[Size]) -> Size:
    """1 if each of `sizes` is at least that, and less otherwise."""
    least: Size = 1
    for size in unproven(tensor, sizes):
        least = smaller(least, size)
    return least


def guarded(tensor: Tensor, sizes: Sequence[Size], message: str) -> Tensor:
    """`tensor`, for a kernel that must not run unless each of `sizes` is at least 1. Otherwise the call fails."""
    builder = current()
    is_broken = least_of(tensor, sizes) < 1
    if is_broken is False:
        return tensor
    if is_broken is True:
        raise InvalidProgramError(message)
    (zero,) = builder.emit("Gather", [as_tensor([0], INT64), is_broken.to(INT64)])
    sources = _ancestors(zero.value)
    sources[0].name = f"guard {str(zero.value.name).lstrip('v')}: {builder.place}: {message};"
    earliest = None
    for node, index in upstream(tensor):
        if node in sources:
            break
        earliest = node, index
    if earliest is None:
        return _after(tensor, zero)
    node, index = earliest
    value = node.inputs[index]
    assert value is not None
    node.replace_input_with(index, _after(builder.tensor_of(value), zero).value)
    builder.scope.graph.sort()
    return tensor


def marked_reshape(tensor: Tensor, target: Tensor, shape: Sequence[Size]) -> Tensor:
    builder = current()
    (result,) = builder.emit_typed("Reshape", [tensor, target], {"allowzero": 1}, [(tensor.dtype, shape)])
    builder.scope.graph[-1].metadata_props[GUARD] = "identity"
    return result


def _after(tensor: Tensor, zero: Tensor) -> Tensor:
    """The same tensor, but not until `zero` has been computed."""
    (shape,) = current().emit("Shape", [tensor])
    return marked_reshape(tensor, shape + zero, tensor.shape)


def upstream(tensor: Tensor) -> Iterator[tuple[ir.Node, int]]:
    """The nodes of the current graph that lead to `tensor`, nearest first, each with its first input that varies."""
    value = tensor.value
    while (node := value.producer()) is not None and node.graph is current().scope.graph:
        varying = [(i, input) for i, input in enumerate(node.inputs) if input and input.const_value is None]
        if not varying:
            return
        index, value = varying[0]
        yield node, index


def _ancestors(value: ir.Value) -> list[ir.Node]:
    """The node that makes `value`, and then all that it depends on, through the bodies of branches and loops too."""
    found: dict[ir.Node, None] = {}
    pending = [value.producer()]
    while pending:
        node = pending.pop()
        if node is not None and node not in found:
            found[node] = None
            pending += node.predecessors()
            for attribute in node.attributes.values():
                if attribute.type == ir.AttributeType.GRAPH:
                    pending += attribute.as_graph()
    return list(found)
