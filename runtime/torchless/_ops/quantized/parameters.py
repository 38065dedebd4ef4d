"""Choosing scales and zero points at run time. ExecuTorch's kernels and PyTorch's differ on very narrow ranges."""

import numpy as np

from torchless._core.dtypes import FLOAT32, FLOAT64, INT64, UINT8, DType
from torchless._ops.support.lanes import require_elements
from torchless._ops.support.registry import lowers
from torchless._trace import Tensor, as_tensor, op, where

_SMALLEST_SCALE = float(np.float32(6.1e-5))


def _range(rows: Tensor) -> tuple[Tensor, Tensor]:
    """The minimum and maximum of each row, extended to include 0."""
    require_elements(rows, [-1])
    return op.Min(op.ReduceMin(rows, [-1]), 0.0), op.Max(op.ReduceMax(rows, [-1]), 0.0)


def _like_executorch(rows: Tensor, quant_min: int, quant_max: int) -> tuple[Tensor, Tensor]:
    """The scale and zero point of each row, as ExecuTorch's kernels choose them."""
    low, high = (end.to(FLOAT64) for end in _range(rows))
    scale = (high - low) / (quant_max - quant_min)
    scale = where(abs(1.0 / scale.to(FLOAT32)).eq(np.inf), 0.1, scale)
    zero_point = op.Clip(op.Round((quant_min - low / scale).to(FLOAT32)), quant_min, quant_max)
    return op.Max(scale, _SMALLEST_SCALE), zero_point.to(INT64)


@lowers("quantized_decomposed.choose_qparams.Tensor")
def executorch_per_tensor(
    input: Tensor, quant_min: int, quant_max: int, eps: float, dtype: DType
) -> tuple[Tensor, Tensor]:
    return _like_executorch(input.flatten(), quant_min, quant_max)


@lowers("executorch_prim.choose_qparams_per_token")
def executorch_per_token(input: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    return _like_executorch(input, -128, 127)


@lowers("quantized_decomposed.choose_qparams.tensor")
def choose_qparams(input: Tensor, quant_min: int, quant_max: int, eps: float, dtype: DType) -> tuple[Tensor, Tensor]:
    low, high = _range(input.flatten())
    scale = op.Max(((high - low) / (quant_max - quant_min)).to(FLOAT32), eps)
    zero_point = op.Clip(quant_min - op.Round(low.to(FLOAT32) / scale), quant_min, quant_max)
    return scale.to(FLOAT64), zero_point.to(INT64)


@lowers("quantized_decomposed.choose_qparams_symmetric.tensor")
def choose_qparams_symmetric(
    input: Tensor, quant_min: int, quant_max: int, eps: float, dtype: DType
) -> tuple[Tensor, Tensor]:
    require_elements(input, range(input.ndim))
    largest = op.ReduceMax(abs(input.flatten()), [-1])
    scale = op.Max((largest / ((quant_max - quant_min) / 2)).to(FLOAT32), eps)
    return scale.to(FLOAT64), as_tensor([128 if dtype == UINT8 else 0], INT64)


@lowers(
    "quantized_decomposed.choose_qparams_per_token_asymmetric",
    "quantized_decomposed._choose_qparams_per_token_asymmetric_impl",
)
def choose_qparams_per_token_asymmetric(input: Tensor, dtype: DType) -> tuple[Tensor, Tensor]:
    low, high = _range(input)
    scale = op.Max((high - low) / 255.0, float(np.finfo(np.float32).eps))
    below = low / scale
    above = high / scale
    zero_point = where((below - 128) + (above + 127) > 0, -128 - below, 127 - above)
    return scale.to(FLOAT64), op.Round(op.Clip(zero_point, -128, 127)).to(INT64)
