"""What OpenVINO cannot be relied on for.

onnxruntime gives it every node that it claims, and it claims some that it gets wrong: it computes float64 and some
integers in float32, saturates where PyTorch wraps, and crashes on loops.
"""

import onnx_ir as ir

_EXACT_INTEGERS = 2**24
_HALVES = (ir.DataType.FLOAT16, ir.DataType.BFLOAT16)

_TAKING_SIZES = frozenset("ConstantOfShape Expand Reshape Slice Split".split())
_MOVING = _TAKING_SIZES | frozenset(
    """Concat Constant DepthToSpace Flatten Gather GatherElements GatherND Identity Pad Range ScatterND Shape Size
    SpaceToDepth Squeeze Tile Transpose Trilu Unsqueeze Where""".split()
)
_COMPARING = frozenset(
    """And ArgMax ArgMin Cast CastLike Clip Equal Greater GreaterOrEqual IsInf IsNaN Less LessOrEqual Max Min Not Or
    ReduceMax ReduceMin TopK Xor""".split()
)
_ADDING = frozenset("Abs Add CumSum Neg ReduceSum Sign Sub Sum".split())
_FLOATING = frozenset(
    """AveragePool BatchNormalization Ceil Conv ConvTranspose Cos Div Einsum Elu Erf Exp Floor GRU Gelu Gemm
    GlobalAveragePool GlobalMaxPool HardSigmoid HardSwish InstanceNormalization LSTM LayerNormalization LeakyRelu Log
    LogSoftmax MatMul MaxPool Mod Mul PRelu Pow Reciprocal ReduceL1 ReduceL2 ReduceMean ReduceProd Relu Resize Round
    Sigmoid Sin Softmax Softplus Sqrt Tanh""".split()
)
"""On integers, these are trusted with sizes only."""
_TRUSTED = _MOVING | _COMPARING | _ADDING | _FLOATING


def first_fault(graph: ir.Graph) -> str | None:
    from_data = set(graph.inputs)
    has_halves = any(value.dtype in _HALVES for node in graph for value in node.outputs)
    for node in graph:
        fault = _fault(node, from_data)
        if fault is not None:
            return fault
        if has_halves and node.op_type in ("Ceil", "Floor", "Round"):  # it keeps more bits, and so rounds otherwise
            return f"{node.op_type} in half precision"
        if node.op_type not in ("Shape", "Size") and not from_data.isdisjoint(node.inputs):
            from_data.update(node.outputs)
    return None


def _fault(node: ir.Node, from_data: set[ir.Value]) -> str | None:
    operator = node.op_type
    inputs = [value for value in node.inputs if value is not None]
    if node.domain or operator not in _TRUSTED or (operator == "MaxPool" and len(node.outputs) > 1):
        return operator
    if operator == "Pad" and len(inputs) > 1 and ir.convenience.get_const_tensor(inputs[1]) is None:
        return "padding by an amount that varies"  # it fails to crop if that is negative
    dtypes = [value.dtype for value in (*inputs, *node.outputs)]
    if None in dtypes or ir.DataType.DOUBLE in dtypes:
        return "values of unknown type" if None in dtypes else "float64"
    if operator not in _TAKING_SIZES and any(map(_is_large, inputs)):
        return "large integers"
    result = node.outputs[0].dtype
    if result is None or not result.is_integer() or from_data.isdisjoint(inputs):
        return None
    if operator in ("Cast", "CastLike"):
        source = inputs[0].dtype
        is_safe = source is not None and not source.is_floating_point() and result.bitwidth >= min(source.bitwidth, 32)
    else:
        is_masking = operator == "Mul" and any(map(_is_mask, inputs))
        is_safe = operator in _MOVING | _COMPARING or (result.bitwidth >= 32 and (operator in _ADDING or is_masking))
    return None if is_safe else f"{operator} in {result.numpy()}"


def _is_large(value: ir.Value) -> bool:
    tensor = ir.convenience.get_const_tensor(value)
    if tensor is None or not tensor.dtype.is_integer():
        return False
    return bool((abs(tensor.numpy().astype(float)) > _EXACT_INTEGERS).any())


def _is_mask(value: ir.Value | None) -> bool:
    node = None if value is None else value.producer()
    if node is not None and node.op_type == "Cast":
        return _is_mask(node.inputs[0])
    return value is not None and value.dtype == ir.DataType.BOOL
