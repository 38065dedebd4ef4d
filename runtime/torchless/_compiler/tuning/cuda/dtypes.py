"""Fits a graph's dtypes to the CUDA provider's kernels. They were chosen for the CPU provider's."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import onnx_ir as ir
from onnx_ir.passes.common import RemoveUnusedNodesPass

from torchless._compiler.editing import Patch, constant_of, standard_nodes
from torchless._core.dtypes import BOOL, FLOAT16, FLOAT32, INTEGERS, DType
from torchless._core.errors import UnsupportedError
from torchless._trace.kernel_table import cuda_kernels
from torchless._trace.kernels import widening
from torchless._trace.tensor import SMALL

_HALF = ir.DataType.FLOAT16
_SINGLE = ir.DataType.FLOAT

# These only choose among values or change their signs, so it is all one whether those are rounded before or after.
_EXACT = frozenset(
    """Abs Concat Expand Gather GatherElements Identity Max Min Neg Pad Relu Reshape Slice Squeeze Tile Transpose Trilu
    Unsqueeze Where""".split()
)
# In float16 these round each result once, or add up their terms in float32, as PyTorch's kernels do. Attention is not
# among them, because its scores may overflow float16.
_ROUNDING = frozenset(
    """Add BatchNormalization Conv ConvTranspose Gelu Gemm LayerNormalization LogSoftmax MatMul Mul RMSNormalization
    Softmax Sub""".split()
)
# A wider type gives these the same result. The first kind's result has a type of its own.
_COMPARING = "Equal Greater GreaterOrEqual Less LessOrEqual".split()
_CHOOSING = "Clip Max Min Pad ReduceMax ReduceMin Relu Tile Where".split()


@dataclass(frozen=True)
class _Twin:
    """The float16 counterpart of a float32 value."""

    value: ir.Value
    is_rounded: bool


def keep_float16(model: ir.Model) -> bool:
    """Runs in float16 what takes float16 values, and is rounded to float16 after one step of arithmetic.

    The lowerings widen such an operator to float32, which on a GPU would double its weights and idle the tensor cores.
    Each node that can have one gets a twin in float16, and those that nothing reads in the end are removed.
    """
    twins: dict[ir.Value | None, _Twin] = {}
    changed = False
    for node in standard_nodes(model, "Cast", *_EXACT, *_ROUNDING):
        source = node.inputs[0]
        result = node.outputs[0]
        if node.op_type != "Cast":
            twin = _twin_of(node, twins)
            if twin:
                twins[result] = twin
        elif source is not None and source.dtype == _HALF and result.dtype == _SINGLE:
            twins[result] = _Twin(source, is_rounded=False)
        elif result.dtype == _HALF and source in twins:
            node.replace_input_with(0, twins[source].value)
            node.op_type = "Identity"
            node.attributes.clear()
            changed = True
    if changed:
        _measure_twins(model, twins)
    return changed


def _twin_of(node: ir.Node, twins: dict[ir.Value | None, _Twin]) -> _Twin | None:
    result, *others = node.outputs
    floats = [value for value in node.inputs if value is not None and value.dtype == _SINGLE]
    known = [twins[value] for value in floats if value in twins]
    if result.dtype != _SINGLE or others or not known or not _has_float16_kernel(node):
        return None
    if not all(value in twins or _fits_float16(value) for value in floats):
        return None
    is_rounded = any(twin.is_rounded for twin in known)
    if is_rounded and node.op_type in _ROUNDING:
        return None

    inputs: list[ir.Value | None] = []
    nodes = []
    for index, value in enumerate(node.inputs):
        if value in twins:
            inputs.append(twins[value].value)
        elif value in floats:
            narrow = ir.tensor(np.asarray(constant_of(value), FLOAT16))
            constant = ir.Value(name=f"{result.name}/float16/{index}")
            nodes.append(ir.node("Constant", [], {"value": narrow}, outputs=[constant]))
            inputs.append(constant)
        else:
            inputs.append(value)
    twin = ir.val(f"{result.name}/float16", _HALF, result.shape)
    node.append([*nodes, ir.node(node.op_type, inputs, dict(node.attributes), outputs=[twin])])
    return _Twin(twin, is_rounded or node.op_type in _ROUNDING)


def _has_float16_kernel(node: ir.Node) -> bool:
    dtypes = [FLOAT16 if dtype == FLOAT32 else dtype for dtype in _dtypes_of(node.inputs)]
    return _for_cuda(node, dtypes) == dtypes


def _fits_float16(value: ir.Value) -> bool:
    """Whether it is a small constant that float16 holds exactly. A large weight is still behind its Cast."""
    data = constant_of(value)
    if data is None or data.size > SMALL:
        return False
    with np.errstate(over="ignore"):
        return bool(np.array_equal(data.astype(FLOAT16), data))


def _measure_twins(model: ir.Model, twins: dict[ir.Value | None, _Twin]) -> None:
    """Makes Shape nodes read the float16 twins, so that no float32 value is computed only for its shape."""
    RemoveUnusedNodesPass()(model)
    for node in standard_nodes(model, "Shape"):
        twin = twins.get(node.inputs[0])
        if twin is not None and twin.value.uses():
            node.replace_input_with(0, twin.value)


def widen_integers(model: ir.Model) -> bool:
    """Casts bools and narrow integers to a wider dtype where the CUDA kernel lacks theirs."""
    changed = False
    for node in standard_nodes(model, *_COMPARING, *_CHOOSING):
        dtypes = _dtypes_of(node.inputs)
        wider = _for_cuda(node, dtypes)
        result_type = node.outputs[0].dtype
        if wider is None or wider == dtypes or result_type is None:
            continue
        widened = {index: dtype for index, dtype in enumerate(wider) if dtype is not None and dtype != dtypes[index]}
        if not all(dtypes[index] in (BOOL, *INTEGERS) for index in widened):
            continue
        if node.op_type.startswith("Reduce") and dtypes[0] != BOOL:
            continue  # the extreme of no values depends on their type
        patch = Patch(node)
        for index, dtype in widened.items():
            patch.replace_input(index, patch("Cast", node.inputs[index], to=ir.DataType.from_numpy(dtype)))
        if node.op_type in _CHOOSING:
            patch.replace_result(patch("Cast", node.outputs[0], to=result_type))
            node.outputs[0].type = ir.TensorType(ir.DataType.from_numpy(widened[max(widened)]))
        changed = True
    return changed


def _dtypes_of(values: Sequence[ir.Value | None]) -> list[DType | None]:
    return [None if value is None or value.dtype is None else value.dtype.numpy() for value in values]


def _for_cuda(node: ir.Node, dtypes: Sequence[DType | None]) -> list[DType | None] | None:
    """The dtypes in which the CUDA kernel can take these inputs, if there are any."""
    if node.op_type not in cuda_kernels():
        return None
    try:
        return widening(node.op_type, dtypes, 1, cuda_kernels())[0]
    except UnsupportedError:
        return None
