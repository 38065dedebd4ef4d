"""The twelve dtypes, as numpy dtypes."""

from typing import Any, TypeAlias

import ml_dtypes
import numpy as np

from torchless._core.errors import UnsupportedError

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = np.ndarray[Any, DType]

BOOL: DType = np.dtype(np.bool_)
UINT8: DType = np.dtype(np.uint8)
INT8: DType = np.dtype(np.int8)
INT16: DType = np.dtype(np.int16)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
FLOAT16: DType = np.dtype(np.float16)
BFLOAT16: DType = np.dtype(ml_dtypes.bfloat16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)
COMPLEX64: DType = np.dtype(np.complex64)
COMPLEX128: DType = np.dtype(np.complex128)

INTEGERS = (UINT8, INT8, INT16, INT32, INT64)
HALVES = (FLOAT16, BFLOAT16)
FLOATS = (*HALVES, FLOAT32, FLOAT64)
COMPLEXES = (COMPLEX64, COMPLEX128)
DTYPES = {dtype.name: dtype for dtype in (BOOL, *INTEGERS, *FLOATS, *COMPLEXES)}

# c10::ScalarType, which ATen's arguments, ExecuTorch and mobile files all use.
_SCALAR_TYPES = dict(enumerate((*INTEGERS, FLOAT16, FLOAT32, FLOAT64)))
_SCALAR_TYPES |= {9: COMPLEX64, 10: COMPLEX128, 11: BOOL, 15: BFLOAT16}
QUANTIZED_SCALAR_TYPES = {12: INT8, 13: UINT8, 14: INT32}
"""The numbers of qint8, quint8 and qint32, each with the dtype of the integers that such a tensor stores."""


def from_scalar_type(code: int) -> DType:
    """The dtype with this c10::ScalarType number."""
    if code not in _SCALAR_TYPES:
        kind = "complex32" if code == 8 else f"ScalarType {code}"
        raise UnsupportedError(f"{kind} is not supported; the dtypes are {', '.join(DTYPES)}")
    return _SCALAR_TYPES[code]


def scalar_type(dtype: DType) -> int:
    """The inverse of `from_scalar_type`."""
    return next(code for code, known in _SCALAR_TYPES.items() if known == dtype)


def complex_dtype(part: DType) -> DType:
    """The complex dtype whose real and imaginary parts have this one."""
    if part not in (FLOAT32, FLOAT64):
        raise UnsupportedError(f"complex numbers of {part} are not supported")
    return COMPLEX64 if part == FLOAT32 else COMPLEX128


def real_dtype(dtype: DType) -> DType:
    """The dtype of a complex number's parts. Any other dtype is its own."""
    return {COMPLEX64: FLOAT32, COMPLEX128: FLOAT64}.get(dtype, dtype)


def limits(dtype: DType) -> tuple[int | float, int | float]:
    """The lowest and highest finite values of `dtype`."""
    if dtype in FLOATS:
        highest = float(ml_dtypes.finfo(dtype).max)
        return -highest, highest
    return (False, True) if dtype == BOOL else (int(np.iinfo(dtype).min), int(np.iinfo(dtype).max))


def epsilon(dtype: DType) -> float:
    """The gap between 1 and the next value of a floating-point dtype."""
    return float(ml_dtypes.finfo(dtype).eps)
