"""Keeps onnxruntime's kernels from the empty or tiny tensors on which they crash, hang or give a wrong result.

Each function stands in for one operator, and adds nothing where the sizes are known to be safe.
`conformance/test_small_sizes.py` is what finds such kernels.
"""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from torchless._trace.context import current
from torchless._trace.guards import guarded, marked_reshape, unproven, upstream
from torchless._trace.size import Size, bounds, larger, smaller
from torchless._trace.tensor import Tensor, size_vector


@dataclass(frozen=True)
class Kernel:
    """A node that is about to be added, apart from its first input."""

    name: str
    others: Sequence[Tensor | None]
    attributes: Mapping[str, Any]
    shapes: Sequence[Sequence[Size | None] | None]

    def __call__(self, input: Tensor) -> list[Tensor]:
        return current().emit(self.name, [input, *self.others], self.attributes, self.shapes)

    @property
    def weight(self) -> Tensor:
        return next(tensor for tensor in self.others if tensor is not None)


def _sliding(input: Tensor, kernel: Kernel) -> list[Tensor]:
    """With no room for one window, a kernel divides by zero or makes up an answer. Conv hangs on an empty filter."""
    if input.shape[0] == 0:  # the result is then a constant
        return kernel(input)
    axes = input.ndim - 2
    attributes = kernel.attributes
    filters = kernel.weight.shape if kernel.name == "Conv" else ()
    window = filters[2:] or attributes["kernel_shape"]
    pads = attributes.get("pads") or [0] * 2 * axes
    dilations = attributes.get("dilations") or [1] * axes
    needed = [*input.shape[2:], *filters]
    for axis, size in enumerate(input.shape[2:]):
        overhang = attributes["strides"][axis] - 1 if attributes.get("ceil_mode") else 0
        shortfall = (window[axis] - 1) * dilations[axis] - pads[axis] - pads[axes + axis] - overhang
        if bounds(shortfall)[1] > 0:
            needed.append(size - shortfall)
        if kernel.name == "MaxPool" and pads[axis] and dilations[axis] > 1:
            needed.append(size - dilations[axis] + 1)  # a window that steps over every element would not give -inf
    return kernel(guarded(input, needed, "the input is empty, or smaller than the kernel"))


def _transposed_convolution(input: Tensor, kernel: Kernel) -> list[Tensor]:
    """In three dimensions, ConvTranspose crashes on a spatial size of 0."""
    if input.shape[0] == 0:
        return kernel(input)
    results = [size for size in (kernel.shapes[0] or ())[2:] if size is not None]
    return kernel(
        guarded(input, [*input.shape[2:], *kernel.weight.shape, *results], "the input or the result is empty")
    )


def _global_pool(input: Tensor, kernel: Kernel) -> list[Tensor]:
    """GlobalAveragePool divides by zero if both the batch and the image are empty."""
    return kernel(input if input.shape[0] == 0 else guarded(input, input.shape[2:], "the input is empty"))


def _instance_norm(input: Tensor, kernel: Kernel) -> list[Tensor]:
    """The kernel reads from a null pointer for channels without elements, so those are passed as an empty batch."""
    batch, channels, *sizes = input.shape
    doubtful = unproven(input, sizes)
    if not doubtful:
        return kernel(input)
    for size in doubtful:
        batch *= smaller(size, 1)
    shape = [batch, channels, *(larger(size, 1) if size in doubtful else size for size in sizes)]
    (result,) = kernel(marked_reshape(input, size_vector(shape), shape))
    return [marked_reshape(result, size_vector(input.shape), input.shape)]


def _recurrent(input: Tensor, kernel: Kernel) -> list[Tensor]:
    """GRU aborts on any empty input, and LSTM on an empty batch."""
    return kernel(guarded(input, input.shape, "the input is empty"))


def _integer_product(input: Tensor, kernel: Kernel) -> list[Tensor]:
    """MatMulInteger leaves a sum of no terms unwritten, so such a product is multiplied by 0."""
    (product,) = kernel(input)
    return [product * smaller(input.shape[-1], 1)]


def _product(input: Tensor, kernel: Kernel) -> list[Tensor]:
    """onnxruntime turns a product of dequantised operands into an integer one, which needs at least one term."""
    depth = input.shape[-1]
    if bounds(depth)[0] < 1 and any(node.op_type == "DequantizeLinear" for node, _ in upstream(kernel.weight)):
        input = guarded(input, [depth], "a quantised product needs at least one term")
    return kernel(input)


FRAGILE: dict[str, Callable[[Tensor, Kernel], list[Tensor]]] = {
    "AveragePool": _sliding,
    "Conv": _sliding,
    "ConvTranspose": _transposed_convolution,
    "GRU": _recurrent,
    "Gemm": _product,
    "GlobalAveragePool": _global_pool,
    "InstanceNormalization": _instance_norm,
    "LSTM": _recurrent,
    "MatMul": _product,
    "MatMulInteger": _integer_product,
    "MaxPool": _sliding,
    "RNN": _recurrent,
}
