"""The conditions on sizes that `torch.export` would have recorded, and that the lowerings take for granted.

Each becomes an assumption about the inputs if it can, and otherwise an assertion in the graph.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TypeAlias

from torchless._compiler.straight.assumptions import Assumptions
from torchless._compiler.straight.symbols import Symbol, SymbolicTensor, size_of
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._graph import aliasing
from torchless._ops import Lowering
from torchless._ops.support.numbers import Number
from torchless._trace import Size, SymInt
from torchless._trace.context import current

_Integer: TypeAlias = int | Symbol
_Pairs: TypeAlias = Iterator[tuple[_Integer, _Integer]]
_Arguments: TypeAlias = Mapping[str, Any]

# These take any sizes that broadcast, or check their own at run time. So does every pointwise operator.
_CHECK_THEMSELVES = frozenset(
    """alias detach clone contiguous lift_fresh resolve_conj resolve_neg _to_copy copy fill zero dropout feature_dropout
    view _unsafe_view reshape view_as reshape_as flatten unflatten unsqueeze permute transpose t numpy_T mT movedim
    select slice narrow split split_with_sizes chunk unbind cat concat concatenate stack repeat tile flip roll
    pad constant_pad_nd reflection_pad1d reflection_pad2d replication_pad1d replication_pad2d pixel_shuffle
    zeros ones full empty arange scalar_tensor zeros_like ones_like full_like empty_like new_zeros new_ones new_full
    new_empty tril triu embedding index index_select softmax log_softmax _softmax sum mean amax amin max min argmax
    argmin any all var std var_mean norm linalg_vector_norm frobenius_norm logsumexp cumsum topk sort argsort glu
    max_pool1d max_pool2d max_pool3d avg_pool1d avg_pool2d avg_pool3d adaptive_avg_pool1d adaptive_avg_pool2d
    adaptive_avg_pool3d adaptive_max_pool1d adaptive_max_pool2d upsample_nearest1d upsample_nearest2d upsample_linear1d
    upsample_bilinear2d upsample_bicubic2d stft fft_rfft fft_fft view_as_real real imag""".split()
)
_RESHAPES = frozenset({"view", "_unsafe_view", "reshape", "view_as", "reshape_as", "unflatten"})
_POINTWISE = "torchless._ops.pointwise."


class Conditions:
    """`names` has the name of each size that is simply one of an input's."""

    def __init__(
        self,
        assumptions: Assumptions,
        names: Mapping[Size, str],
        add_assertion: Callable[[str, _Integer, _Integer], None],
    ) -> None:
        self._assumptions = assumptions
        self._names = names
        self._assert = add_assertion
        self._asserted: set[frozenset[Size]] = set()

    def before(self, op: str, lowering: Lowering, arguments: _Arguments, is_in_place: bool) -> None:
        name = aliasing.name_of(op)
        tensors = [item for value in arguments.values() for item in _as_list(value) if isinstance(item, SymbolicTensor)]
        if name in _MUST_MATCH:
            for pair in _MUST_MATCH[name](arguments):
                self._require_equal(*pair)
        elif name == "squeeze":
            self._require_kept(arguments["self"], arguments.get("dim"))
        elif is_in_place and name in ("copy", "fill"):
            self._require_fit(tensors[0], tensors[1:])
        elif lowering.function.__module__.startswith(_POINTWISE) and name != "prelu":
            if is_in_place:
                self._require_fit(tensors[0], tensors[1:])
            else:
                self._broadcast(tensors)
        elif name not in _CHECK_THEMSELVES and any(
            isinstance(size, SymInt) for t in tensors for size in t.traced.shape
        ):
            raise UnsupportedError(f"{op} is not compiled for sizes that vary")

    def after(self, op: str, args: Sequence[Any], results: Sequence[SymbolicTensor]) -> None:
        if aliasing.name_of(op) in _RESHAPES and math.prod(args[0].traced.shape) != math.prod(results[0].traced.shape):
            self._require_equal(math.prod(args[0].shape), math.prod(results[0].shape))

    def with_known_sizes(self, result: Number) -> Number:
        """Two sizes that have been asserted to be equal broadcast to the simpler of them."""
        broadcasts = current().broadcasts
        shape = [
            min(broadcasts[size], key=lambda member: len(repr(member)))
            if broadcasts.get(size) in self._asserted
            else size
            for size in result.shape
        ]
        return result if tuple(shape) == result.shape else result.with_shape(shape)

    def _require_equal(self, first: _Integer, second: _Integer, may_broadcast: bool = False) -> None:
        sizes = size_of(first), size_of(second)
        if sizes[0] == sizes[1] or frozenset(sizes) in self._asserted:
            return
        dims = [size if isinstance(size, int) else self._names.get(size) for size in sizes]
        if None not in dims:
            dims.sort(key=lambda dim: isinstance(dim, int))
            if isinstance(dims[0], str):
                self._assumptions.equate(dims[0], dims[1])
            if may_broadcast and isinstance(dims[0], str):
                return  # the example has a size of 1 there
            raise InvalidProgramError("the inputs' sizes do not fit")
        self._assert("eq", first, second)
        self._asserted.add(frozenset(sizes))

    def _broadcast(self, tensors: Sequence[SymbolicTensor]) -> None:
        """As in an export, a size that varies is taken not to be the 1 that would broadcast."""
        for axis in range(-max((tensor.traced.ndim for tensor in tensors), default=0), 0):
            having = [tensor for tensor in tensors if tensor.traced.ndim >= -axis and tensor.traced.shape[axis] != 1]
            for other in having[1:]:
                if other.traced.shape[axis] != having[0].traced.shape[axis]:
                    self._require_equal(having[0].size(axis), other.size(axis), may_broadcast=True)

    def _require_fit(self, target: SymbolicTensor, operands: Sequence[SymbolicTensor]) -> None:
        for operand in operands:
            for pair in _expanded(operand, target.shape):
                self._require_equal(*pair)

    def _require_kept(self, tensor: SymbolicTensor, dims: int | Sequence[int] | None) -> None:
        """The lowering of `squeeze` keeps every dimension whose size varies."""
        for axis in range(tensor.traced.ndim) if dims is None else _as_list(dims):
            size = tensor.size(axis) if tensor.traced.ndim else 1
            if isinstance(size, Symbol):
                if size.size in self._names:
                    self._assumptions.equate(self._names[size.size], 1, unless_guessed=True)
                self._assert("ne", size, 1)


def _as_list(value: Any) -> list[Any]:
    return value if isinstance(value, list) else [value]


def _expanded(tensor: SymbolicTensor, shape: Sequence[_Integer]) -> _Pairs:
    if tensor.traced.ndim > len(shape):
        raise InvalidProgramError("a tensor has too many dimensions to be broadcast")
    for axis in range(-tensor.traced.ndim, 0):
        if tensor.traced.shape[axis] != 1 and size_of(shape[axis]) != -1:
            yield tensor.size(axis), shape[axis]


def _product(left: SymbolicTensor, right: SymbolicTensor) -> _Pairs:
    yield left.size(-1), right.size(-2 if right.traced.ndim > 1 else 0)
    for axis in range(-min(left.traced.ndim, right.traced.ndim), -2):
        if 1 not in (left.traced.shape[axis], right.traced.shape[axis]):
            yield left.size(axis), right.size(axis)


def _added_product(added: SymbolicTensor, left: SymbolicTensor, right: SymbolicTensor) -> _Pairs:
    yield from _product(left, right)
    yield from _expanded(added, [*left.shape[:-1], right.size(-1)])


def _convolution(given: _Arguments, is_transposed: bool = False) -> _Pairs:
    weight = given["weight"]
    is_transposed = given.get("transposed", is_transposed)
    channels = weight.size(0) if is_transposed else weight.size(1) * given.get("groups", 1)
    yield given["input"].size(1 - weight.traced.ndim), channels


def _trailing(given: _Arguments) -> _Pairs:
    return zip(given["input"].shape[::-1], given["normalized_shape"][::-1], strict=False)


def _channels(given: _Arguments) -> _Pairs:
    parameters = (given.get(name) for name in ("weight", "bias", "running_mean"))
    return ((given["input"].size(1), parameter.size(0)) for parameter in parameters if parameter is not None)


def _attention(given: _Arguments) -> _Pairs:
    query, key, value = (given[name].shape for name in ("query", "key", "value"))
    shared = slice(-3 if given.get("enable_gqa") else -2)
    yield from zip(query[shared], key[shared], strict=False)
    yield from zip(key[:-1], value[:-1], strict=False)
    yield query[-1], key[-1]
    if given.get("attn_mask") is not None:
        yield from _expanded(given["attn_mask"], [*query[:-1], key[-2]])


def _gather(given: _Arguments) -> _Pairs:
    pairs = enumerate(zip(given["self"].shape, given["index"].shape, strict=False))
    return (pair for axis, pair in pairs if axis != given["dim"] % len(given["self"].shape) and size_of(pair[1]) != 1)


def _einsum(given: _Arguments) -> _Pairs:
    sizes: dict[str, _Integer] = {}
    for labels, tensor in zip(
        given["equation"].replace(" ", "").partition("->")[0].split(","), given["tensors"], strict=False
    ):
        before, _, after = labels.partition("...")
        hidden = [str(number) for number in range(tensor.traced.ndim - len(before + after), 0, -1)]
        for label, size in zip([*before, *hidden, *after], tensor.shape, strict=False):
            if size_of(size) != 1:
                yield sizes.setdefault(label, size), size


def _recurrent(given: _Arguments) -> _Pairs:
    input = given["input"]
    yield input.size(-1), given["params"][0].size(1)
    for state in _as_list(given["hx"]):
        yield input.size(0 if given["batch_first"] else 1), state.size(1)


_MUST_MATCH: dict[str, Callable[[_Arguments], _Pairs]] = {
    "linear": lambda given: iter([(given["input"].size(-1), given["weight"].size(-1))]),
    "matmul": lambda given: _product(given["self"], given["other"]),
    **dict.fromkeys(("mm", "bmm"), lambda given: _product(given["self"], given["mat2"])),
    "addmm": lambda given: _added_product(given["self"], given["mat1"], given["mat2"]),
    "baddbmm": lambda given: _added_product(given["self"], given["batch1"], given["batch2"]),
    **dict.fromkeys("convolution _convolution _convolution_mode conv1d conv2d conv3d".split(), _convolution),
    **{f"conv_transpose{rank}d": lambda given: _convolution(given, is_transposed=True) for rank in (1, 2, 3)},
    **dict.fromkeys(("layer_norm", "rms_norm"), _trailing),
    **dict.fromkeys(("batch_norm", "group_norm", "instance_norm"), _channels),
    **dict.fromkeys(("lstm", "gru"), _recurrent),
    "scaled_dot_product_attention": _attention,
    "gather": _gather,
    "einsum": _einsum,
    "expand": lambda given: _expanded(given["self"], given["size"]),
    "expand_as": lambda given: _expanded(given["self"], given["other"].shape),
}
"""For each operator, the pairs of sizes that must be equal."""
