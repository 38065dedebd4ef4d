"""Other names for the operators of the other families, and the overloads that Python's spellings do not choose."""

import torch

from conformance.case import Case, bools, floats, ints, uniform

aten = torch.ops.aten


def each(names, *settings):
    """A function that gives its inputs and then `settings` to each of the overloads."""
    return lambda *inputs: [overload(name)(*inputs, *settings) for name in names.split()]


def after(number, names):
    """A function that gives `number` and then its input to each of the overloads."""
    return lambda x: [overload(name)(number, x) for name in names.split()]


def overload(name):
    packet, _, variant = name.partition(".")
    return getattr(getattr(aten, packet), variant or "default")


def divisions(x, y):
    return [
        (aten.div.Scalar_mode(x, -3, rounding_mode=mode), aten.divide.Scalar_mode(x, -3, rounding_mode=mode))
        for mode in ("floor", "trunc")
    ], aten.divide.Tensor_mode(x, y, rounding_mode="floor")


def special(x):
    return aten.special_multigammaln(x + 2, 3), aten.special_polygamma(2, x), aten.special_round(x * 9, decimals=1)


def conversions(x, y):
    return aten.to.other(x, y), aten.type_as(x, y), aten.to.device(x, "cpu", torch.int32)


def views(x, y):
    return (
        each("_unsafe_view _reshape_copy", [3, 2])(x),
        each("_reshape_alias _reshape_alias_copy", [3, 2], [2, 1])(x),
        each("transpose_copy.int swapdims moveaxis.int", 0, -1)(x),
        each("squeeze_copy.dim", 0)(x[:1]),
        aten.squeeze_copy(x[:, :1]),
        aten.view_as(x, y),
        aten.moveaxis.intlist(x, [0, 1], [1, 0]),
        aten.broadcast_to(x, [2, 2, 3]),
        aten.meshgrid([x[0], y]),
        aten.view_copy.dtype(x, torch.int32),
        aten.unfold_copy(y, 0, 3, 2),
        aten.as_strided_copy(y, [2, 2], [1, 2], 1),
        aten.diagonal_copy(x, 1),
    )


def joins(x, y):
    return [overload(name)([x, y], 1) for name in ("concat", "concatenate", "_stack")], aten.row_stack([x, y])


def splits(x):
    return (
        each("unsafe_split_with_sizes split.sizes", [1, 3], 1)(x),
        each("split_copy.Tensor unsafe_split.Tensor unsafe_chunk", 3, 1)(x),
        each("vsplit.int dsplit.int", 2)(x),
        aten.hsplit.array(x, [1, 3]),
        aten.unbind_copy.int(x, 2),
    )


def norms(x):
    return (
        aten.linalg__powsum(x, 3, [1]),
        aten.norm.Scalar(x, 3),
        aten.norm.ScalarOpt_dim(x, 1, [1], True),
        aten.norm.ScalarOpt_dim_dtype(x, 2, [0], False, dtype=torch.float64),
        aten.norm.ScalarOpt_dtype(x, None, dtype=torch.float64),
        aten.frobenius_norm.dim(x, [0, 1]),
        aten.linalg_norm(x, 1),
        aten.linalg_norm(x, 3, [1]),
        aten.linalg_norm.ord_str(x, "fro"),
        aten.norm_except_dim(x, 2, 1),
    )


def products(x, y):
    return (
        each("linalg_matmul mm")(x, y),
        aten.ger(x[0], y[0]),
        aten.chain_matmul([x, y, x]),
        aten.matrix_power(x @ y, 3),
    )


def gradients(x, points):
    return (
        aten.gradient.scalararray(x, spacing=0.5, dim=[1]),
        aten.gradient.scalarrayint(x, spacing=[0.5], dim=1),
        aten.gradient.scalarrayarray(x, spacing=[0.5, 2.0], dim=[1, 0]),
        aten.gradient.tensorarray(x, spacing=[points], dim=[1]),
        aten.gradient.array(x, dim=[0], edge_order=2),
        aten.trapz.x(x, points),
        aten.trapezoid.dx(x, dx=0.5, dim=0),
    )


def spaced(start, end):
    return (
        aten.linspace.Tensor_Scalar(start, 3.0, 5),
        aten.linspace.Scalar_Tensor(-1.0, end, 4),
        aten.logspace.Tensor_Tensor(start, end, 3),
        aten.logspace.Scalar_Tensor(0.5, end, 3, 2.0),
    )


UNARY = """negative absolute sgn fix special_expm1 special_exp2 special_log1p special_sinc arctan arcsin arccos arcsinh
arctanh special_expit special_erf special_erfc special_erfinv special_i0 special_modified_bessel_i0
special_modified_bessel_i1"""
UNCHANGED = "alias alias_copy detach_copy positive conj conj_physical _conj_physical resolve_conj resolve_neg"
COMPARISONS = ["not_equal", "less", "less_equal", "greater", "greater_equal"]
BITWISE = ["bitwise_and", "bitwise_or", "bitwise_xor"]
TENSORS = """rsub.Tensor multiply.Tensor divide.Tensor true_divide.Tensor arctan2 clip.Tensor clamp_min.Tensor
clamp_max.Tensor _add_relu.Tensor"""
SCALARS = """sub.Scalar subtract.Scalar multiply.Scalar copysign.Scalar div.Scalar divide.Scalar true_divide.Scalar
floor_divide.Scalar _add_relu.Scalar"""


def variants(names, *overloads):
    return " ".join(f"{name}.{variant}" for name in names for variant in overloads)


CASES = [
    Case("unary", each(UNARY), uniform(2, 5, low=-0.9, high=0.9)),
    Case("unary-positive", each("special_logit special_gammaln special_digamma special_psi"), uniform(7, low=0.1)),
    Case("arccosh", each("arccosh"), uniform(7, low=1, high=9)),
    Case("special", special, uniform(7, low=0.5, high=3)),
    Case("unchanged", each(UNCHANGED), floats(2, 3)),
    Case("conversions", conversions, floats(5, scale=4), floats(2).half()),
    Case("two-tensors", each(TENSORS), floats(2, 4), floats(2, 4)),
    Case("tensor-and-scalar", each(SCALARS, -0.7), floats(2, 4)),
    Case("compared-tensors", each(variants(COMPARISONS, "Tensor")), ints(9, low=0, high=3), ints(9, low=0, high=3)),
    Case("compared-scalar", each(variants(COMPARISONS, "Scalar"), 1), ints(9, low=0, high=3)),
    Case("divisions", divisions, ints(9), ints(9, low=1)),
    Case("positive-tensors", each("special_xlogy special_gammainc special_gammaincc"), *uniform(2, 7, low=0.2, high=4)),
    Case(
        "positive-and-scalar",
        each(
            "xlogy.Scalar_Other special_xlogy.other_scalar special_xlog1py.other_scalar special_zeta.other_scalar "
            "float_power.Tensor_Scalar",
            2.5,
        ),
        uniform(7, low=1.5, high=4),
    ),
    Case(
        "scalar-and-positive",
        after(
            2.5,
            "xlogy.Scalar_Self special_xlogy.self_scalar special_xlog1py.self_scalar special_zeta.self_scalar "
            "float_power.Scalar remainder.Scalar_Tensor",
        ),
        uniform(7, low=0.5, high=4),
    ),
    Case(
        "bits-of-tensors",
        each(f"{variants(BITWISE, 'Tensor')} __or__.Tensor __lshift__.Tensor __rshift__.Tensor"),
        ints(9),
        ints(9, low=0),
    ),
    Case(
        "bits-and-scalar",
        each(
            f"{variants(BITWISE, 'Scalar')} __xor__.Scalar bitwise_left_shift.Tensor_Scalar "
            "bitwise_right_shift.Tensor_Scalar",
            3,
        ),
        ints(9, low=-99, high=99),
    ),
    Case("scalar-and-bits", after(77, variants([*BITWISE, "bitwise_right_shift"], "Scalar_Tensor")), ints(9, low=0)),
    Case("transposes", each("t_copy numpy_T matrix_H mT mH adjoint"), floats(2, 3)),
    Case("at-least", each("atleast_1d atleast_2d atleast_3d"), floats(3)),
    Case("views", views, floats(2, 3), floats(6)),
    Case("joins", joins, floats(2, 3), floats(2, 3)),
    Case("splits", splits, floats(2, 4, 2)),
    Case("whole", each("_aminmax var std var_mean std_mean std_mean.correction argsort"), floats(3, 4)),
    Case("along-one", each("_aminmax.dim _logcumsumexp special_softmax special_log_softmax", 1), floats(3, 4)),
    Case(
        "along-some", each("special_logsumexp var_mean.dim std_mean.dim count_nonzero.dim_IntList", [0]), floats(3, 4)
    ),
    Case(
        "truth", each("_is_any_true _is_all_true"), bools(9), also=[(torch.ones(9).bool(),), (torch.zeros(9).bool(),)]
    ),
    Case("norms", norms, floats(3, 4)),
    Case("products", products, floats(3, 4), floats(4, 3)),
    Case("gradients", gradients, floats(3, 4), torch.tensor([0.0, 0.5, 2.0, 2.25])),
    Case("spaced", spaced, torch.tensor(-0.5), torch.tensor(1.5)),
]
