"""Maps ExecuTorch's kernels, which write to `out` arguments, to the operators that return the same results."""

import re

from torchless._formats.out_variants import without_out
from torchless._formats.pte.plan import KernelCall, ListSlot, Plan, TensorSlot
from torchless._formats.source import require
from torchless._graph.aliasing import functional_form

_FUNCTIONAL = {
    "aten::empty.out": "aten.zeros.default",
    "dim_order_ops::_empty_dim_order.out": "aten.zeros.default",
    "dim_order_ops::_to_dim_order_copy.out": "aten._to_copy.default",
    "dim_order_ops::_clone_dim_order.out": "aten.clone.default",
    "et_copy::_d2h_copy.out": "aten.clone.default",
    "et_copy::_h2d_copy.out": "aten.clone.default",
    "executorch_prim::et_view.default": "aten.view.default",
    "executorch_prim::et_copy_index.tensor": "executorch_prim.et_copy_index.default",
    "quantized_decomposed::choose_qparams_per_token_asymmetric.out": "executorch_prim.choose_qparams_per_token.default",
    # These three truncate, as in C.
    "executorch_prim::floordiv.int": "executorch_prim.truncdiv.default",
    "executorch_prim::mod.int": "executorch_prim.truncmod.default",
    "executorch_prim::mod.Scalar": "executorch_prim.truncmod.default",
}
# Their out variants have no dtype argument: `out` says it.
_TAKES_DTYPE = re.compile(
    r"aten\.(_to_copy|arange|eye|full|full_like|linspace|ones|rand|randn|scalar_tensor|zeros)\..*"
)
_SCALAR_PRIMS = {"aten::sym_size", "aten::sym_numel", "aten::_local_scalar_dense"}


def spelling(call: KernelCall) -> str:
    return f"{call.name}.{call.overload}" if call.overload else call.name


def functional_name(call: KernelCall) -> str:
    if spelling(call) in _FUNCTIONAL:
        return _FUNCTIONAL[spelling(call)]
    if call.name.startswith("executorch_prim::") and call.overload == "Scalar":
        return f"python.{call.name.partition('::')[2]}.default"
    return without_out(f"{call.name.replace('::', '.')}.{call.overload}")


def takes_dtype(op: str) -> bool:
    return _TAKES_DTYPE.fullmatch(op) is not None


def split_arguments(call: KernelCall, plan: Plan) -> tuple[list[int], list[int]]:
    """The indices of the operator's own arguments, and of its results.

    After every argument of its schema, `out` ones included, a call has one more for the return value.
    """
    op = functional_name(call)
    *args, returned = call.args
    if op == "executorch_prim.et_copy_index.default":
        return call.args, []
    if (
        call.name.startswith("executorch_prim::")
        or call.name in _SCALAR_PRIMS
        or (op.startswith("aten.") and functional_form(op))
    ):
        return args, [returned]
    require(args, f"a call of {call.name} has no place for its result")
    slot = plan.values[returned]
    last = plan.values[args[-1]]
    if isinstance(slot, ListSlot):
        out_count = 1 if isinstance(last, ListSlot) else len(slot.items)
        return args[:-out_count], slot.items
    if not isinstance(slot, TensorSlot) and isinstance(last, ListSlot):
        return args[:-1], last.items  # early releases return None from a `Tensor[] out` operator
    return args[:-1], [returned]
