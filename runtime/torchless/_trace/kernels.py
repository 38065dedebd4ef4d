"""Works around the kernels that onnxruntime lacks, by computing in a wider dtype that holds every value exactly.

The table of kernels is onnxruntime's own. Graphs are traced for the CPU provider's, since it runs what the others
decline. There is nothing wider than float64 and int64: their gaps are filled by the lowerings, or refused.
"""

from collections.abc import Sequence

import onnx

from torchless._core.dtypes import BFLOAT16, BOOL, FLOAT16, FLOAT32, FLOAT64, INT8, INT16, INT32, INT64, UINT8, DType
from torchless._core.errors import UnsupportedError
from torchless._trace.kernel_table import OPSET, Table, cpu_kernels

OPSETS = {"": OPSET, "com.microsoft": 1}

_WIDER = {
    BOOL: (UINT8, INT32, INT64, FLOAT32),
    UINT8: (INT32, INT64, FLOAT32),
    INT8: (INT32, INT64, FLOAT32),
    INT16: (INT32, INT64, FLOAT32),
    INT32: (INT64, FLOAT64),
    FLOAT16: (FLOAT32,),
    BFLOAT16: (FLOAT32,),
}


def widening(
    name: str, dtypes: Sequence[DType | None], outputs: int, table: Table | None = None
) -> tuple[list[DType | None], list[DType | None]]:
    """For a standard operator: the dtype to give each input, and the one to cast each output back to, if any."""
    schema = onnx.defs.get_schema(name, OPSETS[""])
    kernel = (table or cpu_kernels()).get(name)
    variables = [schema.inputs[min(index, len(schema.inputs) - 1)].type_str for index in range(len(dtypes))]
    wanted = list(dtypes)
    restored = {}
    for index, (variable, dtype) in enumerate(zip(variables, dtypes, strict=True)):
        if kernel:
            supported = kernel.get(variable)
        elif index == 0:  # an operator without a kernel is a function of others, which we only trust in float32
            supported = {_spelling(FLOAT32)}
        else:
            supported = None
        if dtype is None or supported is None or _spelling(dtype) in supported:
            continue
        wanted[index] = next((wider for wider in _WIDER.get(dtype, ()) if _spelling(wider) in supported), None)
        if wanted[index] is None:
            raise UnsupportedError(f"onnxruntime has no {name} for {dtype}")
        restored[variable] = dtype
    results = [schema.outputs[min(index, len(schema.outputs) - 1)].type_str for index in range(outputs)]
    return wanted, [restored.get(variable) for variable in results]


def _spelling(dtype: DType) -> str:
    onnx_names = {"float32": "float", "float64": "double"}
    return f"tensor({onnx_names.get(dtype.name, dtype.name)})"
