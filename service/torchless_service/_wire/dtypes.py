"""The dtypes that a request or an answer may have, and what each protocol calls them."""

from typing import Any, NamedTuple, TypeAlias

import ml_dtypes
import numpy as np

Dtype: TypeAlias = np.dtype[Any]


class _Row(NamedTuple):
    numpy: Dtype
    oip: str
    safetensors: str | None


_TABLE = [
    _Row(np.dtype("bool"), "BOOL", "BOOL"),
    _Row(np.dtype("uint8"), "UINT8", "U8"),
    _Row(np.dtype("int8"), "INT8", "I8"),
    _Row(np.dtype("int16"), "INT16", "I16"),
    _Row(np.dtype("int32"), "INT32", "I32"),
    _Row(np.dtype("int64"), "INT64", "I64"),
    _Row(np.dtype("float16"), "FP16", "F16"),
    _Row(np.dtype(ml_dtypes.bfloat16), "BF16", "BF16"),
    _Row(np.dtype("float32"), "FP32", "F32"),
    _Row(np.dtype("float64"), "FP64", "F64"),
    # The Open Inference Protocol has no complex datatypes, so these two names are our own.
    _Row(np.dtype("complex64"), "COMPLEX64", "C64"),
    _Row(np.dtype("complex128"), "COMPLEX128", None),
]

DTYPES = {row.numpy.name: row.numpy for row in _TABLE}
"""By numpy's names, which the native API uses."""
OIP_DTYPES = {row.oip: row.numpy for row in _TABLE}
SAFETENSORS_DTYPES = {row.safetensors: row.numpy for row in _TABLE if row.safetensors}

NAMES = {row.numpy: row.numpy.name for row in _TABLE}
"""Looking a name up here is quicker than `dtype.name`, which numpy works out each time."""
OIP_NAMES = {row.numpy.name: row.oip for row in _TABLE}
