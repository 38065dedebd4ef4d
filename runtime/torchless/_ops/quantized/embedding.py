"""Quantised embeddings. Only the rows that are looked up are unpacked."""

from collections.abc import Callable

from torchless._core.dtypes import FLOAT32, INT32, UINT8, DType
from torchless._ops.quantized.affine import dequantize_groups
from torchless._ops.support.arguments import checked_indices
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, as_tensor, op


def _embedding(bits: int, shifts: list[int]) -> Callable[..., Tensor]:
    """Makes the lowering for `bits`-wide weights. `shifts` gives the bit position of each element within a byte."""

    def embedding(
        weight: Tensor,
        weight_scales: Tensor,
        weight_zero_points: Tensor | None,
        weight_quant_min: int,
        weight_quant_max: int,
        indices: Tensor,
        dtype: DType | None = None,
    ) -> Tensor:
        rows = checked_indices(indices.flatten(), weight.shape[0])
        levels = weight.take(0, rows)
        width = weight.shape[1] * len(shifts)
        if bits < 8:
            shifted = op.BitShift(levels.to(UINT8).unsqueeze(-1), as_tensor(shifts, UINT8), direction="RIGHT")
            fields = shifted & (2**bits - 1)
            levels = (fields.to(INT32) - 2 ** (bits - 1)).reshape([rows.numel, width])
        zero_points = None if weight_zero_points is None else weight_zero_points.take(0, rows)
        real = dequantize_groups(
            levels, weight_scales.take(0, rows), zero_points, 0, 0, levels.dtype, output_dtype=FLOAT32
        )
        return real.reshape([*indices.shape, width]).to(dtype or weight_scales.dtype)

    return embedding


for _name, _bits, _shifts in (("byte", 8, [0]), ("4bit", 4, [4, 0]), ("2bit", 2, [0, 2, 4, 6])):
    _operator = f"quantized_decomposed.embedding_{_name}"
    lowers(_operator, f"{_operator}.dtype")(_embedding(_bits, _shifts))
