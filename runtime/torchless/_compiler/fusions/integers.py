"""Products with integer weights, as torchao spells them, on kernels that read those integers."""

from typing import NamedTuple

import numpy as np

from torchless._compiler.fusions.patterns import attribute, either_way, number, unreshaped
from torchless._core.dtypes import FLOAT32, INT8, INT32, UINT8, Array
from torchless._trace import Tensor, as_tensor, made_by, op
from torchless._trace.tensor import SMALL

_FLOAT32_COMPUTE = 1  # the kernel's `accuracy_level`. Any other would round the activations.
_BLOCKS = (128, 64, 32, 16)
_OFFSET = 128


class _Weight(NamedTuple):
    """The matrix `(levels - zero_points) * scales`. All three have the shape `[out, groups, in / groups or 1]`."""

    levels: Array
    zero_points: Array
    scales: Array


def packed_product(result: Tensor) -> Tensor | None:
    """Floats times a weight that is dequantised. onnxruntime would otherwise keep that as floats, at 4 bytes each."""
    product = unreshaped(result)
    operands = made_by(product, "Gemm") or made_by(product, "MatMul")
    settings = [attribute(product, name, default) for name, default in (("alpha", 1), ("beta", 1), ("transA", 0))]
    if not operands or operands[1].ndim != 2 or settings != [1, 1, 0]:
        return None
    input, matrix, *bias = operands
    weight = _dequantized(matrix, is_by_rows=bool(attribute(product, "transB")))
    packed = weight and _multiplied(input, weight)
    return None if packed is None else (packed + bias[0] if bias else packed).reshape(result.shape)


def _dequantized(matrix: Tensor, is_by_rows: bool) -> _Weight | None:
    """`is_by_rows` says that the matrix is `[out, in]`."""
    transposed = made_by(matrix, "Transpose")
    if transposed:
        return _dequantized(transposed[0], not is_by_rows)
    plain = _levels(matrix)
    if plain is not None:
        rows = (plain if is_by_rows else plain.T)[:, None]
        return _Weight(rows, np.zeros((len(rows), 1, 1), INT8), np.ones((len(rows), 1, 1), FLOAT32))
    for centred, scales in either_way(unreshaped(matrix), "Mul") if is_by_rows else ():
        uncentred, *subtracted = made_by(centred, "Sub") or [centred]
        levels = _levels(uncentred)
        zero_points = _constant(subtracted[0]) if subtracted else np.zeros(())
        if levels is None or zero_points is None or scales.data is None or levels.ndim not in (2, 3):
            continue
        each_group = (*levels.shape[:-1], 1)
        is_grouped = all(
            np.broadcast_shapes(part.shape, each_group) == each_group for part in (zero_points, scales.data)
        )
        if is_grouped and len(levels) == matrix.shape[0] and np.isfinite(scales.data).all():
            parts = levels, np.broadcast_to(zero_points, each_group), np.broadcast_to(scales.data, each_group)
            return _Weight(*(part.reshape(len(levels), -1, part.shape[-1]) for part in parts))
    return None


def _constant(tensor: Tensor) -> Array | None:
    """A constant's elements, also from before a cast of integers to floats."""
    cast = made_by(tensor, "Cast")
    return cast[0].data if cast and cast[0].dtype.kind in "iu" else tensor.data


def _levels(tensor: Tensor) -> Array | None:
    data = _constant(tensor)
    return data if data is not None and data.dtype == INT8 and data.size > SMALL else None


def _multiplied(input: Tensor, weight: _Weight) -> Tensor | None:
    outputs, groups, group_size = weight.levels.shape
    block = next((size for size in _BLOCKS if group_size % size == 0), None)
    if block is None or not _fits(weight.zero_points, bits=8):
        return None
    if not (_fits(weight.levels, bits=4) and _fits(weight.zero_points, bits=4)):
        # The kernel for 8 bits is many times slower in float32, so the high and the low 4 bits get one product each.
        levels, zero_points = weight.levels, weight.zero_points.astype(INT8)
        high = _multiplied(input, _Weight(levels >> 4, zero_points >> 4, weight.scales * 16))
        low = _multiplied(input, _Weight((levels & 15) - 8, (zero_points & 15) - 8, weight.scales))
        return None if high is None or low is None else high + low

    def by_block(part: Array) -> Array:
        return np.repeat(part.reshape(outputs, groups), group_size // block, axis=1)

    return op.microsoft(
        "MatMulNBits",
        input,
        as_tensor(_packed(weight.levels.reshape(outputs, -1, block)), UINT8),
        as_tensor(by_block(weight.scales), FLOAT32),
        as_tensor(_packed(by_block(weight.zero_points)), UINT8) if weight.zero_points.any() else None,
        dtype=FLOAT32,
        shape=[*input.shape[:-1], outputs],
        K=groups * group_size,
        N=outputs,
        bits=4,
        block_size=block,
        accuracy_level=_FLOAT32_COMPUTE,
    )


def _fits(levels: Array, bits: int) -> bool:
    is_whole = levels.dtype.kind in "iu" or bool((levels % 1 == 0).all())
    return is_whole and -(2 ** (bits - 1)) <= levels.min() and bool(levels.max() < 2 ** (bits - 1))


def _packed(levels: Array) -> Array:
    """Signed levels of 4 bits as the kernel takes them: unsigned, and two to a byte along the last dimension."""
    unsigned = np.ascontiguousarray(levels + 8, UINT8)
    even = np.pad(unsigned, [*[(0, 0)] * (levels.ndim - 1), (0, levels.shape[-1] % 2)])
    return np.asarray(even[..., ::2] | even[..., 1::2] << 4)


def integer_product(result: Tensor) -> Tensor | None:
    """The product of int8 activations and weights, as floats, and scaled by row and then by column."""
    for by_row, column_scales in either_way(result, "Mul"):
        for floats, row_scales in either_way(by_row, "Mul") if column_scales.data is not None else ():
            operands = _signed_operands(*made_by(floats, "Cast")) if made_by(floats, "Cast") else None
            if operands and floats.shape == result.shape and column_scales.shape == result.shape[-1:]:
                levels, weight = operands
                inputs = _unsigned(levels), weight, as_tensor(1, FLOAT32), column_scales, as_tensor(_OFFSET, UINT8)
                return op.microsoft("MatMulIntegerToFloat", *inputs, dtype=FLOAT32, shape=result.shape) * row_scales
    return None


def _signed_operands(product: Tensor) -> tuple[Tensor, Tensor] | None:
    """Two int8 matrices, if this is their product and the second is a constant.

    Where it has VNNI, torchao adds 128 to the activations, and takes the weight's share of that off the result.
    """
    uncorrected, *corrections = made_by(product, "Sub") or [product]
    operands = made_by(uncorrected, "MatMulInteger")
    if len(operands) != 2 or _levels(operands[1]) is None or operands[1].ndim != 2:
        return None
    levels, weight = operands
    if not corrections:
        return (levels, weight) if levels.dtype == INT8 else None
    if levels.dtype != UINT8 or not _is_offset_share(corrections[0], weight):
        return None
    for wide, offset in either_way((made_by(levels, "Cast") or [levels])[0], "Add"):
        signed = made_by(wide, "Cast")
        if number(offset) == _OFFSET and signed and signed[0].dtype == INT8 and signed[0].shape == levels.shape:
            return signed[0], weight
    return None


def _is_offset_share(correction: Tensor, weight: Tensor) -> bool:
    sums = np.asarray(weight.data).sum(axis=0, dtype=INT32, keepdims=True)
    return any(
        number(offset) == _OFFSET and factor.data is not None and np.array_equal(factor.data, sums)
        for factor, offset in either_way(correction, "Mul")
    )


def _unsigned(levels: Tensor) -> Tensor:
    """int8 levels plus 128. If they are floats that were rounded and clipped, one kernel does all of that."""
    floats = unreshaped(levels)
    while floats.dtype.kind == "i" and (wider := made_by(floats, "Cast")):
        floats = unreshaped(wider[0])
    clipped = made_by(floats, "Clip")
    if [number(end) for end in clipped[1:]] == [-128, 127]:
        for steps, zero_point in either_way(clipped[0], "Add"):
            rounded = made_by(steps, "Round")
            if rounded and steps.dtype == FLOAT32 and steps.shape == clipped[0].shape and _is_zero(zero_point):
                return op.QuantizeLinear(rounded[0], 1.0, as_tensor(_OFFSET, UINT8)).reshape(levels.shape)
    return levels.to(UINT8) ^ _OFFSET


def _is_zero(tensor: Tensor) -> bool:
    while inputs := made_by(tensor, "Cast") or made_by(tensor, "Reshape") or made_by(tensor, "Expand"):
        tensor = inputs[0]
    return tensor.data is not None and not tensor.data.any()
