"""What ATen requires of shapes and settings, where a lowering relies on it without checking. See `misuse`.

Operators are matched by name, without a namespace, an overload or a `_copy`. A rule's parameters select the
operator's arguments, and `first` is its first one. A rule is passed over if one of those is absent or None.
"""

import inspect
import math
import re
from collections.abc import Callable, Iterator, Mapping
from typing import Any

from torchless._trace import Tensor

_PRODUCTS = r"linear\w*|matmul|dot|mv|mm|bmm|addmm|addmv|addbmm|baddbmm|_int_mm"
_WINDOWS = r"\w*(pool|conv|upsample|im2col|col2im)\w*"

# By operators and arguments, the fewest and the most dimensions.
_RANKS: list[tuple[str, str, int, float]] = [
    (_PRODUCTS, "input weight other vec tensor", 1, math.inf),
    (_PRODUCTS, "mat mat1 mat2", 2, 3),
    (_PRODUCTS, "batch1 batch2", 3, 3),
    (
        r"matmul|dot|(linalg_)?cross|glu|diff|diag_embed|rot90|sym_size|(cumulative_)?trap\w+",
        "first other",
        1,
        math.inf,
    ),
    (r"(select|slice)(_scatter)?|unbind|(unsafe_|[hvd]|tensor_)?(chunk|split\w*)|gradient", "first", 1, math.inf),
    (r"\w*(cross_entropy|nll)_loss\w*|dequantize_per_channel", "first weight", 1, math.inf),
    (r"bucketize|searchsorted|segment_reduce", "boundaries sorted_sequence lengths", 1, math.inf),
    (r"bincount|embedding_bag", "self offsets", 1, 1),
    (r"arange|range|full(_like)?|new_full|scalar_tensor", "start end step fill_value s", 0, 0),
    (r"repeat_interleave", "repeats", 0, 1),
    (r"mm|mv|_int_mm|_?pdist\w*", "first", 2, 2),
    (r"bmm|bilinear", "self weight", 3, 3),
    (r"_?embedding\w*|linear_\w+", "weight", 2, 2),
    (r"embedding_\w+", "weight_scales", 1, 2),
    (r"mT|mH|linalg_matrix_\w+|histogramdd|\w*(batch|group|instance)_norm\w*", "first", 2, math.inf),
    (r"\w*attention\w*", "query key value", 2, math.inf),
    (r"lstm|gru|rnn_tanh|rnn_relu", "input", 3, 3),
    (r"pixel_(un)?shuffle|channel_shuffle", "first", 3, math.inf),
    (r"\w*conv\w*", "first weight", 2, 5),
    (r"im2col", "first", 3, 4),
]
_POSITIVE = "chunks num_chunks groups num_groups group upscale_factor downscale_factor kernel_size dilation bins"
_NOT_EMPTY = "tensors hx params normalized_shape kernel_size shifts"
_PER_AXIS = "kernel_size stride padding before after output_padding dilation output_size scale_factors"
_SAME_LENGTH = [("size", "stride"), ("source", "destination"), ("dims_self", "dims_other"), ("spacing", "dim")]


def _divides(divisor: Any, size: Any) -> bool:
    return not (isinstance(divisor, int) and isinstance(size, int)) or size % divisor == 0


def _differ(dims: Any, rank: int) -> bool:
    axes = [dim % max(rank, 1) for dim in _items(dims) if isinstance(dim, int)]
    return len(set(axes)) == len(axes)


def _can_reshape(first: Tensor, size: list[Any]) -> bool:
    return _holds(size, first.numel)


def _can_unflatten(first: Tensor, dim: int, sizes: list[Any]) -> bool:
    return first.ndim > 0 and len(sizes) > 0 and _holds(sizes, first.shape[dim])


def _holds(size: list[Any], count: Any) -> bool:
    if not all(isinstance(item, int) for item in (count, *size)):
        return size.count(-1) <= 1
    known = math.prod(item for item in size if item != -1)
    if -1 not in size:
        return bool(known == count)
    return size.count(-1) == 1 and known > 0 and _divides(known, count)


def _broadcasts(source: Tensor, target: Tensor) -> bool:
    sizes = zip(reversed(source.shape), reversed(target.shape), strict=False)
    fixed = [(given, wanted) for given, wanted in sizes if isinstance(given, int) and isinstance(wanted, int)]
    return source.ndim <= target.ndim and all(given in (1, wanted) for given, wanted in fixed)


def _can_expand(first: Tensor, size: list[Any]) -> bool:
    added = len(size) - first.ndim
    return added >= 0 and -1 not in size[:added]


_RULES: list[tuple[str, Callable[..., Any], str]] = [
    (r"arange|range|unfold|slice\w*", lambda step: step != 0, "the step must not be 0"),
    (r"expand|broadcast_to", _can_expand, "there must be a size for each dimension, and no -1 for a new one"),
    (r"view|_unsafe_view", _can_reshape, "the shape does not fit the number of elements"),
    (r"reshape", lambda first, shape: _can_reshape(first, shape), "the shape does not fit the number of elements"),
    (r"conv\w*", lambda weight, groups: _divides(groups, weight.shape[0]), "the groups must be equal"),
    (r"linear_dynamic", lambda weight, scales: scales.shape == weight.shape[:1], "each row must have one scale"),
    (r"linear\w*", lambda weight, bias: bias.numel in (1, weight.shape[0]), "the bias does not fit the weight"),
    (r"lstm|gru|rnn_tanh|rnn_relu", lambda params: all(w.ndim == 2 for w in params[:2]), "a weight is no matrix"),
    (r"copy", lambda first, src: _broadcasts(src, first), "the source does not broadcast to the tensor"),
    (r"linear_4bit", lambda scales, width: 0 < scales.shape[-1] <= width, "there is no scale for each group"),
    (r"(linalg_)?cross", lambda first: 3 in first.shape, "no dimension has the size 3"),
    (r"expand_as", lambda first, other: first.ndim <= other.ndim, "it cannot remove dimensions"),
    (r"repeat", lambda first, repeats: first.ndim <= len(repeats), "it cannot remove dimensions"),
    (r"sum_to_size", lambda first, size: len(size) <= first.ndim, "it cannot add dimensions"),
    (r"permute", lambda first, dims: len(dims) == first.ndim, "each dimension must be named once"),
    (r"\w*pad\w*", lambda first, pad: len(pad) % 2 == 0 and len(pad) <= 2 * first.ndim, "the padding does not fit"),
    (r"_?\w*index(_put)?", lambda first, indices: len(indices) <= first.ndim, "there are too many indices"),
    (r"index_copy", lambda first, source: first.ndim == source.ndim, "the tensors must have the same rank"),
    (r"slice_scatter", lambda first, src: first.ndim == src.ndim, "the tensors must have the same rank"),
    (r"diagonal_scatter", lambda first, src: first.ndim == src.ndim + 1, "the diagonal has one dimension fewer"),
    (r"diff", lambda first, prepend: first.ndim == prepend.ndim, "the tensors must have the same rank"),
    (r"diff", lambda first, append: first.ndim == append.ndim, "the tensors must have the same rank"),
    (r"bilinear", lambda input1, input2: input1.ndim == input2.ndim > 0, "the inputs must have the same rank"),
    (r"linear\w*", lambda input, weight: _divides(weight.shape[-1] or 1, input.shape[-1]), "the features do not fit"),
    (r"linalg_matrix_norm", lambda dim: len(dim) == 2, "it takes two dimensions"),
    (r"\w*(layer|rms)_norm", lambda first, normalized_shape: first.ndim >= len(normalized_shape), "too few dimensions"),
    (r"group_norm", lambda first, num_groups: _divides(num_groups, first.shape[1]), "the groups must be equal"),
    (r"native_group_norm", lambda first, group: _divides(group, first.shape[1]), "the groups must be equal"),
    (r"channel_shuffle", lambda first, groups: _divides(groups, first.shape[1]), "the groups must be equal"),
    (r"diag_embed", lambda first, dim1, dim2: _differ([dim1, dim2], first.ndim + 1), "a dimension is named twice"),
    (r"\w*diagonal\w*", lambda first, dim1, dim2: _differ([dim1, dim2], first.ndim), "a dimension is named twice"),
    (r"movedim|moveaxis", lambda first, source: _differ(source, first.ndim), "a dimension is named twice"),
    (r"movedim|moveaxis", lambda first, destination: _differ(destination, first.ndim), "a dimension is named twice"),
    (r"permute|flip", lambda first, dims: _differ(dims, first.ndim), "a dimension is named twice"),
    (
        r"\w+",
        lambda first, dim: not isinstance(first, Tensor) or _differ(dim, first.ndim),
        "a dimension is named twice",
    ),
    (r"view_as|reshape_as", lambda first, other: _can_reshape(first, list(other.shape)), "the shapes do not fit"),
    (r"unflatten", _can_unflatten, "the sizes do not fit the dimension"),
    (r"select_scatter", lambda first, src: first.ndim == src.ndim + 1, "the source has one dimension fewer"),
    (r"pixel_shuffle", lambda first, upscale_factor: _divides(upscale_factor**2, first.shape[-3]), "too few channels"),
    (r"max_unpool\dd", lambda first, indices: first.shape == indices.shape, "each element must have one index"),
    (r"roll", lambda shifts, dims: len(_items(shifts)) == max(len(_items(dims)), 1), "each dim must have one shift"),
    (r"einsum", lambda equation, tensors: equation.count(",") + 1 == len(tensors), "each tensor must have one term"),
    (r"block_diag", lambda tensors: all(tensor.ndim <= 2 for tensor in tensors), "it takes only matrices"),
    (r"linalg_multi_dot", lambda tensors: all(1 <= tensor.ndim <= 2 for tensor in tensors), "it takes only matrices"),
    (r"grid_sampler\w*", lambda interpolation_mode: 0 <= interpolation_mode <= 2, "the interpolation is unknown"),
    (r"grid_sampler\w*", lambda padding_mode: 0 <= padding_mode <= 2, "the padding mode is unknown"),
    (r"lstm", lambda hx: len(hx) == 2 and all(state.ndim == 3 for state in hx), "it takes two states of 3 dimensions"),
    (
        r"lstm|gru|rnn_tanh|rnn_relu",
        lambda params, has_biases, num_layers, bidirectional: (
            len(params) / max(num_layers, 1) / (1 + bidirectional) - 2 * has_biases in (2, 3) and num_layers > 0
        ),
        "the number of weights does not fit the number of layers",
    ),
]


def violations(op: str, arguments: Mapping[str, Any]) -> Iterator[str]:
    """`arguments` are all of the operator's, in order, and of the right types. Only the first result can be trusted."""
    name = op.split(".")[1]
    if name != "index_copy":
        name = name.removesuffix("_copy")
    given = {key: value for key, value in arguments.items() if value is not None}
    if arguments:
        given["first"] = next(iter(arguments.values()))
    yield from _wrong_ranks(name, given)
    yield from _wrong_settings(name, given)
    if re.fullmatch(_WINDOWS, name) and isinstance(given.get("first"), Tensor):
        yield from _wrong_windows(op, given)
    for names, rule, problem in _RULES:
        keys = inspect.signature(rule).parameters
        if re.fullmatch(names, name) and keys.keys() <= given.keys() and not rule(*(given[key] for key in keys)):
            yield problem


def _wrong_ranks(name: str, given: Mapping[str, Any]) -> Iterator[str]:
    for names, keys, fewest, most in _RANKS:
        if not re.fullmatch(names, name):
            continue
        for key in keys.split():
            tensor = given.get(key)
            if isinstance(tensor, Tensor) and not fewest <= tensor.ndim <= most:
                yield f"its {'input' if key == 'first' else key} cannot have {tensor.ndim} dimensions"


def _wrong_settings(name: str, given: Mapping[str, Any]) -> Iterator[str]:
    for key in _NOT_EMPTY.split():
        if key in given and not _items(given[key]):
            yield f"its {key} must not be empty"
    for key in _POSITIVE.split():
        if _has_one_below(given.get(key), 1):
            yield f"its {key} must be positive"
    for one, other in _SAME_LENGTH:
        lists = [given.get(one), given.get(other)]
        if all(isinstance(items, list) for items in lists) and len(given[one]) != len(given[other]):
            yield f"its {one} and its {other} must be equally long"
    if _has_one_below(given.get("size"), -1) or _has_one_below(given.get("shape"), -1):
        yield "a size is negative"
    first = given.get("first")
    if isinstance(first, Tensor) and name != "tile":  # whose `dims` are counts
        tensors = [value for value in given.values() if isinstance(value, Tensor)]
        rank = max(1, *(tensor.ndim for tensor in tensors)) + {"unsqueeze": 1, "diag_embed": 1}.get(name, 0)
        for key in ("dim", "dims", "dim0", "dim1", "dim2", "dimension", "axis"):
            if any(isinstance(dim, int) and not -rank <= dim < rank for dim in _items(given.get(key))):
                yield f"its {key} is out of range for {rank} dimensions"


def _wrong_windows(op: str, given: Mapping[str, Any]) -> Iterator[str]:
    """For convolutions, poolings and resizes, whose settings have one item or one for each spatial axis."""
    weight = given.get("weight")
    spelled = re.search(r"(\d)d", op)
    if spelled:
        axes = int(spelled[1])
    elif isinstance(weight, Tensor):
        axes = weight.ndim - 2
    else:
        axes = 2
    if isinstance(weight, Tensor) and (weight.ndim != axes + 2 or axes < 1):
        yield f"its weight cannot have {weight.ndim} dimensions"
    needs_batch = "upsample" in op or op.startswith("xnnpack.")
    if given["first"].ndim not in ([axes + 2] if needs_batch else [axes + 1, axes + 2]) and "col2im" not in op:
        yield f"its input cannot have {given['first'].ndim} dimensions"
    for key in _PER_AXIS.split():
        lengths = [1, axes]
        if key in ("output_size", "scale_factors"):
            lengths = [axes]
        elif key == "stride" and "pool" in op:
            lengths.append(0)  # which stands for the kernel's size
        if isinstance(given.get(key), list) and len(given[key]) not in lengths:
            yield f"its {key} must have {axes} items"
    if _has_one_below(given.get("stride"), 1) or _has_one_below(given.get("output_size"), 1):
        yield "its strides and output sizes must be positive"
    if _has_one_below(given.get("padding"), 0):
        yield "its padding must not be negative"


def _has_one_below(setting: Any, least: int) -> bool:
    return any(isinstance(item, int) and item < least for item in _items(setting))


def _items(setting: Any) -> list[Any]:
    return list(setting) if isinstance(setting, list | tuple) else [setting]
