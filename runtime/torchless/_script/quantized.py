"""The `quantized::` operators, as the engine of a file's kind computes them: QNNPACK on phones, and FBGEMM on x86."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from typing import Any

from torchless._core.dtypes import DTYPES, FLOAT16, FLOAT32, QUANTIZED_SCALAR_TYPES, limits, scalar_type
from torchless._formats.bytecode import QuantizedWeight
from torchless._script.aten import apply
from torchless._script.call import CallContext
from torchless._script.packed import Convolution, Linear
from torchless._script.quantization import from_levels, levels_of, rounded
from torchless._script.registry import implements
from torchless._script.tensors import item
from torchless._script.values import Quantization, Several, Tensor


def real(call: CallContext, value: Tensor | QuantizedWeight) -> Tensor:
    """The real values of a quantised operand, straight from a dequantise node, as an integer kernel requires."""
    if isinstance(value, Tensor):
        return rounded(call, value, _quantization_of(value)) if value.recipe else value
    if value.axis is None:
        return from_levels(call, value.levels, value.scale, value.zero_point)
    dtype = value.levels.dtype
    arguments = value.levels, value.scale, value.zero_point, value.axis, *limits(dtype), scalar_type(dtype)
    return call("quantized_decomposed.dequantize_per_channel.default", *arguments)


def _quantization_of(tensor: Tensor) -> Quantization:
    if tensor.quantization is None:
        raise TypeError("the tensor is not quantised")
    return tensor.quantization


def _requantized(
    call: CallContext, result: Tensor, like: Tensor, scale: float, zero_point: int, relu: bool = False
) -> Tensor:
    """Rounds `result` to this scale and zero point, in the quantised dtype of `like`."""
    return rounded(call, result, Quantization(float(scale), zero_point, _quantization_of(like).dtype), relu=relu)


@implements("aten::quantize_per_tensor", "aten::quantize_per_tensor.tensor_qparams")
def quantize(call: CallContext, self: Tensor, scale: Any, zero_point: Any, dtype: int) -> Tensor:
    scale, zero_point = (item(call, each) if isinstance(each, Tensor) else each for each in (scale, zero_point))
    return rounded(call, self, Quantization(float(scale), int(zero_point), QUANTIZED_SCALAR_TYPES[dtype].name))


@implements("aten::dequantize.self", "aten::dequantize.tensor", "aten::dequantize.tensors", "aten::dequantize.list")
def dequantize(call: CallContext, self: Any) -> Any:
    if isinstance(self, list):
        return [dequantize(call, each) for each in self]
    return call("aten.clone.default", self if isinstance(self, Tensor) else real(call, self))


implements("aten::q_scale")(lambda call, self: _quantization_of(real(call, self)).scale)
implements("aten::q_zero_point")(lambda call, self: _quantization_of(real(call, self)).zero_point)
implements("aten::int_repr")(lambda call, self: levels_of(call, self, _quantization_of(self)))
implements("quantized::dropout")(lambda call, self, scale, zero_point, p=0.5, training=False: self)
implements("quantized::linear_prepack", "quantized::linear_prepack_fp16")(lambda call, w, bias=None: Linear(w, bias))
implements("quantized::linear_unpack", "quantized::linear_unpack_fp16", "quantized::conv2d_unpack")(
    lambda call, packed: Several((packed.weight, packed.bias))
)
implements("quantized::conv2d_prepack", "quantized::conv3d_prepack")(
    lambda call, weight, bias, stride, padding, dilation, groups: Convolution(
        weight, bias, stride, padding, None, dilation, groups
    )
)
implements("quantized::conv_transpose2d_prepack", "quantized::conv_transpose3d_prepack")(
    lambda call, weight, bias, stride, padding, output_padding, dilation, groups: Convolution(
        weight, bias, stride, padding, output_padding, dilation, groups
    )
)


@implements("quantized::conv1d_prepack")
def prepack_1d(
    call: CallContext, weight: Any, bias: Any, stride: Any, padding: Any, dilation: Any, groups: int
) -> Convolution:
    return prepack_transposed_1d(call, weight, bias, stride, padding, None, dilation, groups)


@implements("quantized::conv_transpose1d_prepack")
def prepack_transposed_1d(
    call: CallContext,
    weight: Any,
    bias: Any,
    stride: Any,
    padding: Any,
    output_padding: Any,
    dilation: Any,
    groups: int,
) -> Convolution:
    """Packs a 1-d convolution as a 2-d one over an image of one row."""
    weight = replace(weight, levels=apply(call, "aten.unsqueeze.default", weight.levels, 2))
    extra = None if output_padding is None else [0, output_padding[0]]
    return Convolution(weight, bias, [1, stride[0]], [0, padding[0]], extra, [1, dilation[0]], groups)


def _parameters(call: CallContext, input: Tensor, packed: Linear | Convolution) -> tuple[Tensor, Tensor | None]:
    """The layer's real weight, and its bias as rounded for QNNPACK's integer accumulator."""
    bias = packed.bias and call(
        "qnnpack.round_bias.default", packed.bias, _quantization_of(input).scale, packed.weight.scale
    )
    return real(call, packed.weight), bias


def _linear(call: CallContext, input: Tensor, packed: Linear, scale: float, zero_point: int, *, relu: bool) -> Tensor:
    product = call("aten.linear.default", real(call, input), *_parameters(call, input, packed))
    return _requantized(call, product, input, scale, zero_point, relu)


def _convolve(
    call: CallContext, input: Tensor, packed: Convolution, scale: float, zero_point: int, *, relu: bool
) -> Tensor:
    product = packed.apply(call, real(call, input), *_parameters(call, input, packed))
    return _requantized(call, product, input, scale, zero_point, relu)


def _convolve_1d(
    call: CallContext, input: Tensor, packed: Convolution, scale: float, zero_point: int, *, relu: bool
) -> Tensor:
    image = _convolve(call, apply(call, "aten.unsqueeze.default", input, 2), packed, scale, zero_point, relu=relu)
    return apply(call, "aten.squeeze.dim", image, 2)


def _convolve_old(
    call: CallContext,
    input: Tensor,
    packed: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
    scale: float,
    zero_point: int,
    *,
    relu: bool,
) -> Tensor:
    """An older overload that repeats the stride, padding, dilation and groups. PyTorch uses the packed ones."""
    return _convolve(call, input, packed, scale, zero_point, relu=relu)


def _linear_dynamic(
    call: CallContext, input: Tensor, packed: Linear, reduce_range: bool = False, *, relu: bool
) -> Tensor:
    result = call("qnnpack.linear_dynamic.default", input, *dynamic_parameters(call, packed, reduce_range))
    return call("aten.relu.default", result) if relu else result


def dynamic_parameters(call: CallContext, packed: Linear, reduce_range: bool) -> list[Any]:
    """What `qnnpack.linear_dynamic` takes after its input. QNNPACK ignores `reduce_range`."""
    weight = packed.weight
    return [weight.levels, weight.scale, weight.zero_point, packed.bias, bool(reduce_range) and not call.is_mobile]


def as_half(call: CallContext, weight: Tensor) -> Tensor:
    """Rounds a weight to float16, saturating, and returns it as float32."""
    clamped = call("aten.clamp.default", weight, *limits(FLOAT16))
    half = call("aten._to_copy.default", clamped, scalar_type(FLOAT16))
    return call("aten._to_copy.default", half, scalar_type(FLOAT32))


def _linear_fp16(call: CallContext, input: Tensor, packed: Linear, *, relu: bool) -> Tensor:
    result = call("aten.linear.default", input, as_half(call, packed.weight), packed.bias)
    return call("aten.relu.default", result) if relu else result


def _binary(op: str, call: CallContext, a: Any, b: Any, scale: float, zero_point: int, *, relu: bool) -> Tensor:
    a = real(call, a)
    return _requantized(call, call(op, a, real(call, b)), a, scale, zero_point, relu)


def _add_scalar(call: CallContext, a: Any, b: Any, *, relu: bool) -> Tensor:
    """The quantised range moves with the values, and is widened if it would then no longer hold zero."""
    tensor, number = _tensor_and_number(call, a, b)
    scale, zero_point, dtype = _quantization_of(tensor)
    low, high = limits(DTYPES[dtype])
    steps = round(number / scale)
    moved = zero_point - steps
    widening = (max(high, moved) - min(low, moved)) / (high - low)
    total = call("aten.add.Scalar", tensor, steps * scale)
    return _requantized(call, total, tensor, scale * widening, int(min(max(moved, low), high)), relu)


def _mul_scalar(call: CallContext, a: Any, b: Any, *, relu: bool) -> Tensor:
    tensor, number = _tensor_and_number(call, a, b)
    scale, zero_point, dtype = _quantization_of(tensor)
    if number == 0:
        zero_point = 0
    elif not number > 0:  # the levels are mirrored
        zero_point = int(sum(limits(DTYPES[dtype]))) - zero_point
    product = call("aten.mul.Scalar", tensor, number)
    return _requantized(call, product, tensor, scale * abs(number) or 1.0, zero_point, relu)


def _tensor_and_number(call: CallContext, a: Any, b: Any) -> tuple[Tensor, float]:
    tensor, number = (b, a) if isinstance(a, int | float) else (a, b)
    return real(call, tensor), float(item(call, number) if isinstance(number, Tensor) else number)


def _cat(
    call: CallContext, parts: list[Any], dim: int, scale: float | None, zero_point: int | None, *, relu: bool
) -> Tensor:
    parts = [real(call, part) for part in parts]
    first = _quantization_of(parts[0])
    scale = first.scale if scale is None else scale
    zero_point = first.zero_point if zero_point is None else zero_point
    return _requantized(call, call("aten.cat.default", parts, dim), parts[0], scale, zero_point, relu)


def _batch_norm(
    call: CallContext,
    x: Tensor,
    weight: Any,
    bias: Any,
    mean: Any,
    var: Any,
    eps: float,
    scale: float,
    zero_point: int,
    *,
    relu: bool,
) -> Tensor:
    result = call("aten.batch_norm.default", x, weight, bias, mean, var, False, 0.0, eps, False)
    return _requantized(call, result, x, scale, zero_point, relu)


# Each of these also has a form that ends in a ReLU, whose name has `_relu` in place of the `@`.
_WITH_RELU: dict[str, Callable[..., Tensor]] = {
    "linear@": _linear,
    "linear@_dynamic": _linear_dynamic,
    "linear@_dynamic_fp16": _linear_fp16,
    "conv1d@": _convolve_1d,
    "conv2d@.new conv3d@.new": _convolve,
    "conv2d@ conv3d@": _convolve_old,
    "add@": partial(_binary, "aten.add.Tensor"),
    "mul@": partial(_binary, "aten.mul.Tensor"),
    "add@.Scalar add@.Scalar2 add_scalar@ add_scalar@.Tensor": _add_scalar,
    "mul@.Scalar mul@.Scalar2 mul_scalar@ mul_scalar@.Tensor": _mul_scalar,
    "cat@": _cat,
    "batch_norm@ batch_norm1d@ batch_norm2d@ batch_norm3d@": _batch_norm,
}
for _names, _function in _WITH_RELU.items():
    for _suffix in ("", "_relu"):
        _operators = (f"quantized::{name}" for name in _names.replace("@", _suffix).split())
        implements(*_operators)(partial(_function, relu=bool(_suffix)))

implements("quantized::conv_transpose1d")(partial(_convolve_1d, relu=False))
implements("quantized::conv_transpose2d", "quantized::conv_transpose3d")(partial(_convolve, relu=False))
implements("quantized::matmul")(partial(_binary, "aten.matmul.default", relu=False))


def _in_floats(op: str, call: CallContext, input: Tensor, scale: float, zero_point: int, *args: Any) -> Tensor:
    """Runs the float operator `op` on a quantised tensor, and quantises its result."""
    return _requantized(call, call(op, input, *args), input, scale, zero_point)


# In these, `s` and `z` are the scale and the zero point of the result.
_IN_FLOATS: dict[str, Callable[..., Tensor]] = {
    "hardswish": lambda call, x, s, z: _in_floats("aten.hardswish.default", call, x, s, z),
    "sigmoid": lambda call, x, s, z: _in_floats("aten.sigmoid.default", call, x, s, z),
    "softmax": lambda call, x, dim, s, z: _in_floats("aten.softmax.int", call, x, s, z, dim),
    "leaky_relu": lambda call, x, slope, _inplace, s, z: _in_floats("aten.leaky_relu.default", call, x, s, z, slope),
    "elu": lambda call, x, s, z, a=1, b=1, c=1: _in_floats("aten.elu.default", call, x, s, z, a, b, c),
    "relu6": lambda call, x, inplace=False: apply(call, f"aten.relu6{'_' * inplace}.default", x),
    "layer_norm": lambda call, x, n, w, b, eps, s, z: _in_floats(
        "aten.layer_norm.default", call, x, s, z, n, w, b, eps
    ),
    "group_norm": lambda call, x, n, w, b, eps, s, z: _in_floats(
        "aten.group_norm.default", call, x, s, z, n, w, b, eps
    ),
    "instance_norm": lambda call, x, w, b, eps, s, z: _in_floats(
        "aten.instance_norm.default", call, x, s, z, w, b, None, None, True, 0.0, eps, False
    ),
}
for _name, _function in _IN_FLOATS.items():
    implements(f"quantized::{_name}")(_function)


@implements("quantized::embedding_byte")
def embedding(call: CallContext, table: QuantizedWeight, indices: Tensor, pruned_weights: bool = False) -> Tensor:
    if pruned_weights:
        raise ValueError("pruned weights are not supported")
    parameters = table.levels, table.scale, table.zero_point, 0, 255
    return call("quantized_decomposed.embedding_byte.dtype", *parameters, indices, scalar_type(FLOAT32))


@implements("quantized::embedding_bag_byte")
def embedding_bag(
    call: CallContext,
    table: QuantizedWeight,
    indices: Tensor,
    offsets: Tensor | None = None,
    scale_grad_by_freq: bool = False,
    mode: int = 0,
    pruned_weights: bool = False,
    per_sample_weights: Tensor | None = None,
    compressed_indices_mapping: Tensor | None = None,
    include_last_offset: bool = False,
) -> Tensor:
    """PyTorch's kernel sums, whatever the mode."""
    rows = embedding(call, table, indices, pruned_weights)
    if offsets is None:
        weighted = per_sample_weights and apply(call, "aten.unsqueeze.default", per_sample_weights, -1)
        return call("aten.sum.dim_IntList", call("aten.mul.Tensor", rows, weighted) if weighted else rows, [1])
    arguments = offsets, False, 0, False, per_sample_weights, include_last_offset
    return call("aten.embedding_bag.default", rows, call("aten.arange.default", rows.shape[0]), *arguments)
