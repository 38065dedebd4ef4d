"""Which operators give views of their argument, and which write to it."""

import math

from torchless._core.dtypes import COMPLEXES
from torchless._core.errors import UnsupportedError
from torchless._graph.ir import Layout, Node, TensorType, Value

RESHAPING_VIEWS = frozenset(
    """alias detach lift_fresh positive real conj _conj resolve_conj resolve_neg view view_as _unsafe_view
    _reshape_alias squeeze unsqueeze unflatten atleast_1d atleast_2d atleast_3d""".split()
)
"""Views that keep every element, in order."""
OTHER_VIEWS = frozenset(
    """permute transpose t numpy_T mT mH matrix_H adjoint swapaxes swapdims movedim moveaxis select slice
    narrow diagonal linalg_diagonal unfold as_strided expand expand_as broadcast_to broadcast_tensors
    meshgrid split split_with_sizes unsafe_split unsafe_split_with_sizes chunk unsafe_chunk tensor_split
    hsplit vsplit dsplit unbind imag view_as_real view_as_complex _neg_view""".split()
)
CONJUGATES = frozenset({"conj", "_conj", "mH", "matrix_H", "adjoint"})
"""Of a complex tensor, these are views whose conjugation is pending until a `resolve_conj`, which then copies."""
RESHAPES = frozenset({"reshape", "reshape_as", "flatten", "ravel"})
"""Views when the strides allow it, and copies otherwise."""
CONVERSIONS = frozenset({"contiguous", "to", "type_as", "sum_to_size", "conj_physical"})
"""These give back their argument when it is already as asked."""
DROPOUTS = frozenset({"dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout"})
_PASS_THROUGH = frozenset(
    "positive real conj resolve_conj resolve_neg flatten atleast_1d atleast_2d atleast_3d".split()
)
RESTRIDING = frozenset({"squeeze", "unsqueeze", "transpose", "t", "swapaxes", "swapdims", "detach", "as_strided"})
"""In place, these change how a tensor is seen and none of its elements."""

_WRITTEN_ARGUMENT = {
    "executorch_prim.et_copy_index.default": 0,
    "llama.update_cache.default": 1,
    "llama.update_cache_with_indices.default": 1,
}
# An in-place operator is its functional one with an underscore after the name, except for these.
_FUNCTIONAL = {
    "aten.bernoulli_.float": "aten.bernoulli.p",
    "aten.float_power_.Scalar": "aten.float_power.Tensor_Scalar",
    "aten.float_power_.Tensor": "aten.float_power.Tensor_Tensor",
    "aten.floor_divide_.Tensor": "aten.floor_divide.default",
    "aten.ldexp_.default": "aten.ldexp.Tensor",
    "aten.normal_.default": "aten.normal_functional.default",
    "aten.pow_.Scalar": "aten.pow.Tensor_Scalar",
    "aten.pow_.Tensor": "aten.pow.Tensor_Tensor",
    "aten.transpose_.default": "aten.transpose.int",
}


def name_of(op: str) -> str:
    """`add` for `aten.add.Tensor`; other namespaces keep their prefix."""
    return op.rpartition(".")[0].removeprefix("aten.")


def functional_form(op: str) -> tuple[str, int] | None:
    """For an in-place operator: the one that returns what it would write, and which argument it writes."""
    if op in _WRITTEN_ARGUMENT:
        return op, _WRITTEN_ARGUMENT[op]
    name = name_of(op)
    overload = op.rpartition(".")[2]
    if not op.startswith("aten."):
        return None
    if name.startswith("__i") and name.endswith("__"):
        return f"aten.__{name.removeprefix('__i')}.{overload}", 0
    if name.endswith("_") and not name.endswith("__"):
        return _FUNCTIONAL.get(op, f"aten.{name[:-1]}.{overload}"), 0
    return None


def viewed(node: Node, index: int) -> Value | None:
    """The value whose memory output `index` of `node` shares, or may share."""
    name = name_of(node.op)
    if not node.args or node.casts:
        return None
    if name == "einsum":  # with one operand and nothing summed, it only permutes and takes diagonals
        operands = node.argument(1, "tensors")
        return operands[0] if len(operands) == 1 and not _sums(node.args[0]) else None
    source = node.args[0]
    if name in RESHAPING_VIEWS or name in OTHER_VIEWS:
        source = source[index] if isinstance(source, list) else source
    elif not (name in RESHAPES or name in CONVERSIONS or name in DROPOUTS) or _copies(node):
        return None
    return source if isinstance(source, Value) else None


def is_same_tensor(node: Node, view: Value, parent: Value) -> bool:
    """Whether `node` returned the argument itself and not a view, so that transposing one in place transposes both."""
    passes = name_of(node.op) in CONVERSIONS | DROPOUTS | _PASS_THROUGH and not conjugates(node)
    return passes and layout_of(view) is not None and view.type == parent.type


def conjugates(node: Node) -> bool:
    return name_of(node.op) in CONJUGATES and is_complex(node.args[0])


def is_complex(value: Value) -> bool:
    return isinstance(value.type, TensorType) and value.type.dtype in COMPLEXES


def require_certain(node: Node) -> None:
    """Refuses a reshape or a conversion if the file does not record enough to tell whether it copies.

    It is only called when the memory is written to, since otherwise the answer does not matter.
    """
    if name_of(node.op) not in RESHAPES | CONVERSIONS:
        return
    ends = node.args[0], node.outputs[0]
    both_contiguous = all(isinstance(end.type, TensorType) and end.type.contiguous for end in ends)
    if None in map(layout_of, ends) and not both_contiguous:
        raise UnsupportedError(f"cannot tell whether {node.op} copies, and its memory is written to; add a .clone()")


def layout_of(value: Value) -> Layout | None:
    return value.type.layout if isinstance(value.type, TensorType) else None


def is_row_major(value: Value) -> bool:
    """Whether a tensor's elements fill the start of its storage in order. Without recorded strides, they do."""
    layout = layout_of(value)
    if layout is None:
        return True
    strides = [stride for _, stride in _runs(layout)]
    return not layout.offset and strides in ([], [1])


def _sums(equation: str) -> bool:
    """Whether an einsum equation of one operand sums over any dimension."""
    operand, arrow, result = equation.replace(" ", "").partition("->")
    if arrow:
        return set(operand) != set(result)
    letters = operand.replace(".", "")
    return len(set(letters)) < len(letters)


def _copies(node: Node) -> bool:
    """Whether a reshape, conversion or dropout is known to give new memory."""
    name = name_of(node.op)
    before = node.args[0].type
    after = node.outputs[0].type
    if name in DROPOUTS:
        return bool(node.argument(2, "train") and node.argument(1, "p"))
    if not isinstance(before, TensorType) or not isinstance(after, TensorType):
        return False
    if before.dtype != after.dtype or before.device != after.device:
        return True
    if name == "conj_physical" and before.dtype in COMPLEXES:
        return True
    if node.kwargs.get("copy") or (name == "sum_to_size" and not after.shape):
        return True
    if name in CONVERSIONS and before.shape != after.shape:
        return True
    if before.layout is None or after.layout is None:
        return False
    if name in RESHAPES:
        return _runs(before.layout) != _runs(after.layout)
    return before.layout.strides != after.layout.strides


def _runs(layout: Layout) -> list[tuple[int, int]]:
    """The (count, stride) of each evenly spaced run of dimensions: equal runs visit the same addresses in order."""
    runs: list[tuple[int, int]] = []
    if math.prod(layout.sizes) == 0:
        return runs
    for size, stride in zip(layout.sizes, layout.strides, strict=True):
        if size > 1 and runs and runs[-1][1] == size * stride:
            runs[-1] = (runs[-1][0] * size, stride)
        elif size > 1:
            runs.append((size, stride))
    return runs
