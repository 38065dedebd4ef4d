"""Rewrites products with constant matrices so that they read weights of 4 or 8 bits, with a scale for each block.

The kernel rounds activations to 8 bits in the same blocks. So one large channel spoils only its neighbours, and no
token's answer depends on the others in its batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import onnx_ir as ir
from msgspec.structs import replace

from torchless._compiler import editing
from torchless._compiler.tuning.int8.layers import weight_of
from torchless._compiler.weights import WeightStore
from torchless._core.dtypes import FLOAT32, Array
from torchless._core.manifest import Graph
from torchless._trace.tensor import SMALL

_INT8_ACTIVATIONS = 4  # the kernel's `accuracy_level`
_SMALLEST_BLOCK = 32
_CHUNK = 2**16  # elements that are rounded at a time, which stay in the processor's cache


@dataclass(frozen=True)
class Format:
    bits: int
    block_size: int

    def fitted(self, width: int) -> "Format":
        """With smaller blocks if these would have to be padded."""
        size = self.block_size
        while width % size and size > _SMALLEST_BLOCK:
            size //= 2
        return Format(self.bits, size)


@dataclass(frozen=True)
class Layer:
    shape: tuple[int, ...]
    """Of its weight, as `[in, out]`."""
    bits: int | None
    """None if it was left in float32."""


def rewritten(graph: Graph, folder: Path, choose: Callable[[Array], Format | None]) -> tuple[Graph, list[Layer]]:
    """The graph in a new file, which replaces an earlier one, and its products with constant matrices.

    `choose` takes a weight as `[out, in]`, and gives None for float32. Products in control flow are left out.
    """
    source = folder / str(graph.file)
    target = source.with_suffix(".blocks.onnx")
    store = source.with_suffix(".blocks")
    store.unlink(missing_ok=True)
    weights = WeightStore(store, {})
    model = ir.load(source)
    model.graph.opset_imports.setdefault("com.microsoft", 1)
    layers = []
    for node in list(model.graph):
        weight = weight_of(node)
        if weight is None or weight.size <= SMALL:
            continue
        format = choose(weight.T) if np.isfinite(weight.sum()) else None
        if format is not None:
            _replace(node, weight.T, format.fitted(len(weight)), weights)
        layers.append(Layer(weight.shape, format.bits if format else None))
    editing.write(model, target)
    return replace(graph, file=target.name), layers


def float_layers(layers: Sequence[Layer]) -> tuple[dict[str, int | tuple[int, ...]], ...]:
    """As `Deviation` lists them."""
    return tuple({"index": index, "shape": layer.shape} for index, layer in enumerate(layers) if not layer.bits)


def _replace(node: ir.Node, weight: Array, format: Format, weights: WeightStore) -> None:
    result = node.outputs[0]
    constants = []
    for kind, array in zip(("levels", "scales"), quantized(weight, format), strict=True):
        name = f"{result.name}/{kind}"
        constants.append(ir.Value(name=name, const_value=weights.external(name, array)))
        assert node.graph is not None
        node.graph.register_initializer(constants[-1])
    sizes = {"N": weight.shape[0], "K": weight.shape[1], "bits": format.bits, "block_size": format.block_size}
    patch = editing.Patch(node)
    product = patch("com.microsoft.MatMulNBits", node.inputs[0], *constants, **sizes, accuracy_level=_INT8_ACTIVATIONS)
    bias = editing.optional_input(node, 2)
    patch.replace_result(product if bias is None else patch("Add", product, bias))


def quantized(weight: Array, format: Format) -> tuple[Array, Array]:
    """The `[out, in]` weight as the kernel takes it: packed levels, and the scale of each block."""
    rows, width = weight.shape
    num_blocks = -(-width // format.block_size)
    levels = np.empty((rows, num_blocks * format.block_size), np.uint8)
    scales = np.empty((rows, num_blocks), FLOAT32)
    step = max(_CHUNK // width, 1)
    for first in range(0, rows, step):
        part = np.zeros(levels[first : first + step].shape, FLOAT32)
        part[:, :width] = weight[first : first + step]
        rounded, steps = _rounded(part.reshape(-1, format.block_size), format.bits)
        levels[first : first + step] = rounded.reshape(part.shape) + 2 ** (format.bits - 1)
        scales[first : first + step] = steps.reshape(-1, num_blocks)
    if format.bits == 4:
        levels = levels[:, ::2] | levels[:, 1::2] << 4
    return levels.reshape(rows, num_blocks, -1), scales


def _rounded(blocks: Array, bits: int) -> tuple[Array, Array]:
    """Signed levels, and each block's scale. Its sign puts the largest weight on the side that has one level more."""
    half = 2 ** (bits - 1)
    peaks = np.take_along_axis(blocks, np.abs(blocks).argmax(axis=1)[:, None], axis=1)
    scales = np.where(peaks == 0, 1, peaks / -half)
    return np.clip(np.rint(blocks / scales), -half, half - 1), scales
