"""Operators whose own lowering does the work, on one part at a time."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from torchless._core.dtypes import BOOL, DType, real_dtype
from torchless._core.errors import UnsupportedError
from torchless._ops.complex.rules import Arguments, add_rule, is_complex, promoted, real_part
from torchless._ops.shape.copies import to_copy
from torchless._ops.support.numbers import magnitude, parts
from torchless._trace import Complex, Tensor, full

_Lower = Callable[..., Any]
_MAX_FACTORS = 6  # each complex factor doubles the number of real products

# Each key names the parameters that hold the numbers. The result is linear in all of those together.
_LINEAR = {
    "self": """alias alias_copy detach detach_copy lift_fresh lift_fresh_copy positive resolve_conj resolve_neg clone
        contiguous neg negative zero zeros_like empty_like new_zeros new_empty new_empty_strided _to_copy
        _unsafe_view _reshape_copy reshape _reshape_alias _reshape_alias_copy flatten ravel unflatten
        squeeze squeeze_copy unsqueeze unsqueeze_copy permute permute_copy transpose transpose_copy swapdims swapaxes
        t t_copy numpy_T mT movedim moveaxis expand expand_copy broadcast_to
        select select_copy slice slice_copy narrow narrow_copy unfold unfold_copy as_strided as_strided_copy
        index _unsafe_index index_select gather take take_along_dim masked_select
        split split_copy split_with_sizes split_with_sizes_copy unsafe_split unsafe_split_with_sizes chunk unsafe_chunk
        unbind unbind_copy tensor_split hsplit vsplit dsplit
        repeat tile repeat_interleave flip fliplr flipud rot90 roll fft_fftshift fft_ifftshift combinations
        pixel_shuffle pixel_unshuffle channel_shuffle native_channel_shuffle im2col col2im
        diagonal diagonal_copy diag_embed diag diagflat trace tril triu
        reflection_pad1d reflection_pad2d reflection_pad3d replication_pad1d replication_pad2d replication_pad3d
        _pad_circular sum sum_to_size mean cumsum nan_to_num gradient""",
    "a": "device_put copy_strided",
    "A": "linalg_diagonal",
    "weight": "embedding",
    "y": "trapezoid trapz cumulative_trapezoid",
    "s": "scalar_tensor",
    "start end": "linspace",
    "self tensors": """atleast_1d atleast_2d atleast_3d broadcast_tensors meshgrid cat concat concatenate stack _stack
        hstack vstack row_stack dstack column_stack _chunk_cat block_diag cartesian_prod""",
    "self other": "where",
    "self value": "fill masked_fill index_fill pad _pad_enum constant_pad_nd",
    "self fill_value": "full full_like new_full fill_diagonal",
    "self fill": "_unsafe_masked_index",
    "self src": "select_scatter slice_scatter as_strided_scatter diagonal_scatter scatter_add",
    "self source": "index_copy masked_scatter put",
    "self values": "index_put _unsafe_index_put _index_put_impl _unsafe_masked_index_put_accumulate",
    "self prepend append": "diff",
    "sequences padding_value": "pad_sequence",
    "": "zeros empty empty_strided empty_permuted _efficientzerotensor",
}
# The result is linear in each of these parameters on its own. A `bias` is added to it.
_MULTILINEAR = {
    "self other": "matmul linalg_matmul inner kron tensordot linalg_cross cross",
    "self mat2": "mm bmm",
    "self vec": "mv",
    "self tensor": "dot",
    "self vec2": "outer ger",
    "tensors": "einsum linalg_multi_dot",
    "matrices": "chain_matmul",
    "input weight": """linear convolution _convolution _convolution_mode conv1d conv2d conv3d
        conv_transpose1d conv_transpose2d conv_transpose3d""",
    "input1 input2 weight": "bilinear",
}
_OF_SHAPE = "sym_size size sym_numel numel sym_storage_offset positions _assert_tensor_metadata"
_REAL_VALUED = "ones ones_like new_ones eye"
_OF_TRUTH = """any all count_nonzero nonzero nonzero_numpy nonzero_static argwhere is_nonzero
    logical_and logical_or logical_xor logical_not"""
_OF_MAGNITUDE = "linalg_vector_norm linalg__powsum norm frobenius_norm"


def linear(names: Sequence[str], lower: _Lower, arguments: Arguments) -> Any:
    """Calls the lowering with the real parts of the arguments in `names`, and then with their imaginary parts."""
    numbers = {name: arguments[name] for name in names if name in arguments}
    options = _options(arguments, names)
    dtype = arguments.get("dtype")
    if dtype is not None and not is_complex(dtype):
        return _to_real(lower, numbers, options, dtype)
    real = lower(**{name: real_part(value) for name, value in numbers.items()}, **options)
    imag = lower(**{name: _imaginary_part(value) for name, value in numbers.items()}, **options)
    return _paired(real, imag)


def _to_real(lower: _Lower, numbers: Arguments, options: Arguments, dtype: DType) -> Any:
    """A cast keeps only the real part, except one to bool, which asks whether either part is not 0."""
    part = _truth if dtype == BOOL else real_part
    return lower(**{name: part(value) for name, value in numbers.items()}, **options)


def _multilinear(names: Sequence[str], lower: _Lower, arguments: Arguments) -> Complex:
    """Multiplies out the parts of all factors. A product of k imaginary parts counts i to the power k times."""
    factors = [item for name in names for item in _as_list(arguments[name])]
    if len(factors) > _MAX_FACTORS:
        raise UnsupportedError(f"it cannot take more than {_MAX_FACTORS} complex tensors")
    options = _options(arguments, [*names, "bias"])
    bias = arguments.get("bias")
    biases = [real_part(bias), _imaginary_part(bias)]
    sums: dict[int, Tensor] = {}
    for choice in itertools.product(*(range(len(parts(factor))) for factor in factors)):
        chosen = (parts(factor)[index] for factor, index in zip(factors, choice, strict=True))
        given = {name: _refilled(arguments[name], chosen) for name in names}
        turns, part = divmod(sum(choice), 2)
        if "bias" in arguments:
            given["bias"] = None if part in sums else biases[part]
        term = lower(**given, **options)
        if part not in sums:
            sums[part] = term
        else:
            sums[part] = sums[part] - term if turns % 2 else sums[part] + term
    if len(sums) < 2:
        raise UnsupportedError("only its bias is complex")
    return Complex(sums[0], sums[1])


def _of_parts(part: Callable[[Any], Any], lower: _Lower, arguments: Arguments) -> Any:
    """Calls the lowering with `part` of each complex tensor."""
    tensors = {name: part(value) for name, value in arguments.items() if isinstance(value, Complex)}
    return lower(**tensors, **_options(arguments, list(tensors)))


def _real_valued(lower: _Lower, arguments: Arguments) -> Any:
    result = _of_parts(real_part, lower, arguments)
    dtype = arguments.get("dtype")
    return Complex.of(result) if dtype is None or is_complex(dtype) else result


def _shaped_as_other(lower: _Lower, arguments: Arguments) -> Any:
    given = {**arguments, "other": real_part(arguments["other"])}
    return linear(["self"], lower, given) if is_complex(arguments["self"]) else lower(**given)


def _converted(lower: _Lower, arguments: Arguments) -> Any:
    """For `to` and `type_as`, which take their dtype from an argument of that name, or else from `other`."""
    self = arguments["self"]
    dtype = arguments["other"].dtype if "other" in arguments else arguments.get("dtype") or self.dtype
    return linear(["self"], to_copy, {"self": self, "dtype": dtype})


def _view(lower: _Lower, arguments: Arguments) -> Any:
    if "dtype" in arguments:
        raise UnsupportedError("it cannot reinterpret complex numbers; use `view_as_real` or `view_as_complex`")
    return linear(["self"], lower, arguments)


def _copy(lower: _Lower, arguments: Arguments) -> Any:
    self = arguments["self"]
    if is_complex(self):
        return linear(["self", "src"], lower, arguments)
    return _to_real(lower, {"src": arguments["src"]}, {"self": self}, self.dtype)


def _scatter(lower: _Lower, arguments: Arguments) -> Any:
    if arguments.get("reduce") not in (None, "add"):
        raise UnsupportedError("it cannot multiply complex numbers")
    return linear(["self", "src", "value"], lower, arguments)


def _index_add(lower: _Lower, arguments: Arguments) -> Any:
    alpha = arguments.get("alpha", 1)
    if is_complex(alpha):
        source, factor = promoted(arguments["source"], alpha)
        arguments = {**arguments, "source": source * factor, "alpha": 1}
    return linear(["self", "source"], lower, arguments)


def _random(scale: float, lower: _Lower, arguments: Arguments) -> Any:
    dtype = arguments.get("dtype")
    if dtype is not None and not is_complex(dtype):
        return _of_parts(real_part, lower, arguments)
    return Complex(_of_parts(real_part, lower, arguments), _of_parts(real_part, lower, arguments)) * scale


def _conjugated(lower: _Lower, arguments: Arguments) -> Complex:
    result: Complex = linear(["self"], lower, arguments)
    return result.conj()


def _options(arguments: Arguments, numbers: Sequence[str]) -> dict[str, Any]:
    """The arguments that every call of the lowering shares. They must be real."""
    options = {name: value for name, value in arguments.items() if name not in numbers}
    if options.get("dtype") is not None:
        options["dtype"] = real_dtype(options["dtype"])
    for name, value in options.items():
        if is_complex(value):
            raise UnsupportedError(f"its {name} cannot be complex")
    return options


def _imaginary_part(argument: Any) -> Any:
    """For a real argument, zeros that take the same part in type promotion."""
    if isinstance(argument, list):
        return [_imaginary_part(item) for item in argument]
    if isinstance(argument, Complex | complex):
        return argument.imag
    if isinstance(argument, Tensor):
        return replace(full(argument.shape, 0, argument.dtype), weak=argument.weak)
    if argument is None:
        return None
    return 0.0 if isinstance(argument, float) else 0


def _truth(argument: Any) -> Any:
    if isinstance(argument, complex):
        return argument != 0
    return ~argument.eq(0) if isinstance(argument, Complex) else argument


def _paired(real: Any, imag: Any) -> Any:
    if isinstance(real, list | tuple):
        return [_paired(*parts) for parts in zip(real, imag, strict=True)]
    return Complex(real, imag.with_shape(real.shape))


def _as_list(argument: Any) -> list[Any]:
    return argument if isinstance(argument, list) else [argument]


def _refilled(argument: Any, items: Any) -> Any:
    return [next(items) for _ in argument] if isinstance(argument, list) else next(items)


for _parameters, _operators in _LINEAR.items():
    add_rule(_operators, functools.partial(linear, _parameters.split()))
for _parameters, _operators in _MULTILINEAR.items():
    add_rule(_operators, functools.partial(_multilinear, _parameters.split()))
add_rule(_OF_SHAPE, functools.partial(_of_parts, real_part))
add_rule(_OF_TRUTH, functools.partial(_of_parts, _truth))
add_rule(_OF_MAGNITUDE, functools.partial(_of_parts, magnitude))
add_rule("abs absolute", lambda _, arguments: magnitude(arguments["self"]))
add_rule(_REAL_VALUED, _real_valued)
add_rule("view_as reshape_as expand_as", _shaped_as_other)
add_rule("to type_as", _converted)
add_rule("view view_copy", _view)
add_rule("copy", _copy)
add_rule("scatter", _scatter)
add_rule("index_add", _index_add)
add_rule("rand rand_like", functools.partial(_random, 1))
add_rule("randn randn_like", functools.partial(_random, math.sqrt(0.5)))
add_rule("conj _conj conj_physical _conj_physical mH adjoint matrix_H", _conjugated)
