"""Maps an operator that writes to `out` arguments to the one that returns the same results."""

import re

# An out variant's overload is its functional one plus `_out`, except for these.
_IRREGULAR = {
    "aten.add.out": "aten.add.Tensor",
    "aten.sub.out": "aten.sub.Tensor",
    "aten.mul.out": "aten.mul.Tensor",
    "aten.div.out": "aten.div.Tensor",
    "aten.div.out_mode": "aten.div.Tensor_mode",
    "aten.all.all_out": "aten.all.default",
    "aten.all.out": "aten.all.dim",
    "aten.any.all_out": "aten.any.default",
    "aten.any.out": "aten.any.dim",
    "aten.arange.start_out": "aten.arange.start_step",
    "aten.max.dim_max": "aten.max.dim",
    "aten.max.unary_out": "aten.max.default",
    "aten.min.dim_min": "aten.min.dim",
    "aten.min.unary_out": "aten.min.default",
    "aten.mean.dtype_out": "aten.mean.default",
    "aten.mean.out": "aten.mean.dim",
    "aten.prod.int_out": "aten.prod.dim_int",
    "aten.sum.IntList_out": "aten.sum.dim_IntList",
    "aten.sort.values": "aten.sort.default",
    "aten.sort.values_stable": "aten.sort.stable",
    "aten.topk.values": "aten.topk.default",
    "aten.var.out": "aten.var.dim",
}


def without_out(op: str) -> str:
    """`aten.add.Tensor` for `aten.add.out`. Any other operator stays as it is."""
    name, _, overload = op.rpartition(".")
    if not overload.endswith("layout"):
        overload = re.sub("_?out$", "", overload)
    return _IRREGULAR.get(op, f"{name}.{overload or 'default'}")
