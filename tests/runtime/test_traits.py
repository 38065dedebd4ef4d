"""Small ONNX graphs, judged by the compiler and by running them."""

import functools
import random
from contextlib import suppress

import numpy as np
import onnx
import onnxruntime
import pytest

import torchless
from torchless._compiler.traits import traits_of
from torchless._core.manifest import CompiledMethod, Graph
from torchless._core.signature import Signature, Spec

PRELUDE = """
    zero = Constant<value_int = 0>() one = Constant<value_int = 1>() two = Constant<value_int = 2>()
    first = Constant<value_ints = [0]>() second = Constant<value_ints = [1]>() last = Constant<value_ints = [-1]>()
    end = Constant<value_ints = [99999999999]>() w = Constant<value = float[2, 2] {1, -2, 3, 0.5}>()
    shape = Shape(x) n = Gather(shape, zero) ns = Unsqueeze(n, first) i = Range(zero, n, one)
"""


def model(body, shape="n, 2, 2", opset=21):
    header = f'<ir_version: 10, opset_import: ["" : {opset}]> g (float[{shape}] x) => (float[] y)'
    return onnx.parser.parse_model(f"{header} {{ {PRELUDE} {body} }}")


@pytest.fixture
def traits(tmp_path):
    def of(model):
        onnx.save(model, tmp_path / "graph.onnx")
        shape = tuple(dim.dim_value or -1 for dim in model.graph.input[0].type.tensor_type.shape.dim)
        signature = Signature("forward", (Spec("x", "Tensor", "float32", shape),), (Spec("y", "Tensor"),), {}, 0)
        return traits_of(tmp_path, CompiledMethod(signature, Graph("graph.onnx", ("x",), ("y",))))

    return of


def goes_row_by_row(model):
    """Whether calls of 1, 2 and 3 rows give the parts of what they give together. None if both ways fail."""
    options = onnxruntime.SessionOptions()
    options.log_severity_level, options.intra_op_num_threads = 4, 1
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    x = np.random.default_rng(0).normal(size=(6, 2, 2)).astype(np.float32)
    session = functools.cache(lambda: onnxruntime.InferenceSession(model.SerializeToString(), options))

    def run(call):
        with suppress(Exception):  # onnxruntime's errors have no common base
            return session().run(None, {"x": call})[0]

    whole, parts = run(x), [run(call) for call in np.split(x, [1, 3])]
    if any(part is None for part in parts):
        return None if whole is None else False
    if whole is None or whole.shape[:1] != (6,):
        return False
    pairs = zip(np.split(whole, [1, 3]), parts, strict=True)
    return all(a.shape == b.shape and np.allclose(a, b, 1e-4, 1e-5, equal_nan=True) for a, b in pairs)


def ints(name, *values):
    return f"{name} = Constant<value_ints = {list(values)}>()"


PICK = f"""best = ArgMax<axis = 1, keepdims = 0>(r) {ints("s", -1, 2)} flat = Reshape(x, s)
    above = GreaterOrEqual(best, zero) below = Less(best, two) valid = And(above, below) j = Where(valid, best, zero)"""
PICK = f"r = ReduceSum<keepdims = 0>(x, last) {PICK}"
BATCHABLE = {
    "linear": "h = MatMul(x, w) y = Relu(h)",
    "softmax of a row": "y = Softmax<axis = 1>(x)",
    "attention": "t = Transpose<perm = [0, 2, 1]>(x) s = MatMul(x, t) p = Softmax(s) y = MatMul(p, x)",
    "rows merged with tokens": f"{ints('s', -1, 2)} r = Reshape(x, s) g = Gemm(r, w) y = Reshape(g, shape)",
    "tokens first": f"""t = Transpose<perm = [1, 0, 2]>(x) {ints("s", -1, 2)} r = Reshape(t, s) g = Gemm(r, w)
        {ints("b", 2, -1, 2)} u = Reshape(g, b) y = Transpose<perm = [1, 0, 2]>(u)""",
    "a class token": f"{ints('o', 1, 1)} s = Concat<axis = 0>(ns, o) e = Expand(w, s) y = Concat<axis = 1>(e, x)",
    "each row's own pick": f"{PICK} start = Mul(i, two) at = Add(start, j) y = Gather(flat, at)",
    "each row's own coordinates": f"""{PICK} a = Unsqueeze(i, last) b = Unsqueeze(j, last) c = Concat<axis = -1>(a, b)
        y = GatherND(x, c)""",
    "divided by another size": "k = Gather(shape, one) f = Cast<to = 1>(k) y = Div(x, f)",
    "resized": f"{ints('o', 3, 5)} s = Concat<axis = 0>(ns, o) y = Resize(x, , , s)",
    "all the rows, sliced": "y = Slice(x, first, ns, first)",
}
MIXING = {
    "softmax": "y = Softmax<axis = 0>(x)",
    "centred": "m = ReduceMean(x, first) y = Sub(x, m)",
    "running sum": "y = CumSum(x, zero)",
    "sorted": "y, order = TopK<axis = 0>(x, ns)",
    "flipped": f"{ints('far', -99999)} y = Slice(x, last, far, first, last)",
    "rolled": "a = Slice(x, second, end, first) b = Slice(x, first, second, first) y = Concat<axis = 0>(a, b)",
    "similarities": "f = Flatten(x) y = Gemm<transB = 1>(f, f)",
    "divided by the count": "f = Cast<to = 1>(n) y = Div(x, f)",
    "divided by the size": "k = Size(x) f = Cast<to = 1>(k) y = Div(x, f)",
    "plus the position": f"f = Cast<to = 1>(i) {ints('s', -1, 1, 1)} r = Reshape(f, s) y = Add(x, r)",
    "minus the first": "f = Gather(x, first) y = Sub(x, f)",
    "a table by position": "t = Slice(w, first, ns, first) u = Unsqueeze(t, last) y = Add(x, u)",
    "a weight by position": "u = Unsqueeze(w, last) y = Add(x, u)",
    "quantised as a whole": "q, s, z = DynamicQuantizeLinear(x) y = DequantizeLinear(q, s, z)",
    "batch statistics": """v = Gather(w, zero) y, m, s = BatchNormalization<training_mode = 1>(x, v, v, v, v)""",
    "normalised as a whole": "v = Gather(w, zero) y = LayerNormalization<axis = 0>(x, v)",
    "reshaped across rows": "t = Transpose<perm = [1, 0, 2]>(x) y = Reshape(t, shape)",
    "squeezed when alone": "y = Squeeze(x)",
    "an even number of rows": f"{ints('s', -1, 8)} r = Reshape(x, s) y = Reshape(r, shape)",
    "the neighbour's pick": f"{PICK} at = Add(i, j) y = Gather(flat, at)",
    "too low": f"{PICK} back = Neg(two) start = Mul(i, two) k = Add(start, j) at = Add(k, back) y = Gather(flat, at)",
    "positions in the batch": "p, at = MaxPool<kernel_shape = [2]>(x) y = Cast<to = 1>(at)",
    "a branch on all rows": """t = ReduceSum<keepdims = 0>(x) k = Constant<value_float = 0.0>() c = Less(t, k)
        y = If(c) <then_branch = a () => (float[] p) { p = Neg(x) },
                   else_branch = b () => (float[] q) { q = Abs(x) }>""",
    "random": "r = RandomUniformLike(x) y = Add(x, r)",
    "one draw for all": "r = RandomNormalLike(w) y = Add(x, r)",
}


@pytest.mark.parametrize("name", [*BATCHABLE, *MIXING])
def test_only_what_goes_row_by_row_is_batchable(name, traits):
    graph = model((BATCHABLE | MIXING)[name])
    assert traits(graph).batchable == (name in BATCHABLE)
    assert bool(goes_row_by_row(graph)) == (name in BATCHABLE)


def test_the_guards_around_a_users_kernels_keep_it_batchable(tmp_path):
    body = "v = Gather(w, zero) h = InstanceNormalization(x, v, v) k = Div(ns, ns) y = Expand(h, k)"
    onnx.save(model(body, "n, 2, m"), tmp_path / "model.onnx")
    assert torchless.load(tmp_path / "model.onnx").method_meta()["batchable"]


def test_an_old_softmax_takes_in_all_later_axes(traits):
    def old(axis):
        header = '<ir_version: 7, opset_import: ["" : 11]> g (float[n, 2, 2] x) => (float[] y)'
        swap = "Transpose<perm = [1, 0, 2]>"
        return onnx.parser.parse_model(f"{header} {{ t = {swap}(x) s = Softmax<axis = {axis}>(t) y = {swap}(s) }}")

    assert [(traits(old(axis)).batchable, goes_row_by_row(old(axis))) for axis in (0, 2)] == [(False,) * 2, (True,) * 2]


def random_step(rng, a, b, out):
    """Every value has three dimensions, mostly of size 2, so that most programs run."""
    axis, order = rng.randrange(-3, 3), rng.sample(range(3), 3)
    k, t, u = f"k{out}", f"t{out}", f"u{out}"
    sizes = rng.sample(rng.choice([[-1, 2, 2], [-1, 4, 1], [-1, 1, 1], [-1, 2, 1], [0, -1, 2]]), 3)
    along = ints(k, axis)
    steps = [
        *[f"{out} = Transpose<perm = {order}>({a})"] * 4,
        *[f"{ints(k, *sizes)} {out} = Reshape({a}, {k})"] * 4,
        *[f"{out} = Reshape({a}, shape)"] * 2,
        *[f"{out} = {rng.choice(['Add', 'Mul', 'MatMul'])}({a}, {rng.choice([b, b, 'w'])})"] * 3,
        f"{out} = {rng.choice(['Softmax', 'LpNormalization'])}<axis = {axis}>({a})",
        f"{along} {out} = ReduceSum({a}, {k})",
        f"{k} = Constant<value_int = {axis}>() {out} = CumSum({a}, {k})",
        f"{out} = Concat<axis = {axis}>({a}, {b})",
        f"{out}, {t} = Split<axis = {axis}, num_outputs = 2>({a})",
        f"{out}, {t} = TopK<axis = {axis}>({a}, second)",
        f"{along} {out} = Slice({a}, {rng.choice(['first', 'second'])}, {rng.choice(['end', 'ns', 'last'])}, {k})",
        f"{out} = Gather<axis = {axis}>({a}, {rng.choice(['first', 'i'])})",
        f"{t} = ArgMax<axis = {axis}>({b}) {out} = GatherElements<axis = {rng.randrange(3)}>({a}, {t})",
        f"{t} = ArgMax<axis = {axis}>({a}) {u} = ReduceSum({a}, last) {out} = ScatterElements({a}, {t}, {u})",
        f"{ints(k, *rng.sample([1, 1, 2], 3))} {out} = {rng.choice(['Tile', 'Expand'])}({a}, {k})",
        f"{k} = Concat<axis = 0>({', '.join(rng.sample(['ns', 'second', 'second'], 3))}) {out} = Tile({a}, {k})",
        f"{t} = Shape({b}) {out} = {rng.choice(['Expand', 'Reshape'])}({a}, {t})",
        f"{ints(k, *rng.sample([0, 0, 0, 0, 1, -1], 6))} {out} = Pad({a}, {k})",
        f"{out} = Trilu({a})",
        f"{out} = AveragePool<kernel_shape = [2]>({a})",
        f'{out} = Einsum<equation = "abc,{rng.choice(["abd", "dbc", "adc", "dab"])}->{"".join(rng.sample("acd", 3))}">'
        f"({a}, {b})",
    ]
    return rng.choice(steps)


def random_layouts(rng):
    names, steps = ["x"], []
    for out in [*"abcd"[: rng.randint(1, 4)], "y"]:
        steps.append(random_step(rng, names[-1], rng.choice(names), out))
        names.append(out)
    return " ".join(steps)


def random_lookup(rng):
    """Arithmetic on the positions of rows, their number and their data, used as an index or as a value."""
    names, steps = ["start", "i", "j", "best", "n", "zero", "one", "two"], [PICK, "start = Mul(i, two)"]
    for out in "abc"[: rng.randint(1, 3)]:
        p, q, r, s = (rng.choice([names[0], *names]) for _ in range(4))
        order = rng.choice(["Less", "LessOrEqual", "Greater", "GreaterOrEqual"])
        choice = f"if{out} = {order}({p}, {q}) {out} = Where(if{out}, {rng.choice([p, r])}, {s})"
        steps.append(rng.choice([choice, f"{out} = {rng.choice(['Add', 'Add', 'Mul', 'Sub', 'Max'])}({p}, {q})"]))
        names.insert(0, out)
    uses = ["y = Gather(flat, {})", "y = Gather(x, {})", "k = Add(start, {}) y = Gather(flat, k)", "y = Add(j, {})"]
    return " ".join([*steps, rng.choice(uses).format(names[0])])


@pytest.mark.parametrize("make", [random_layouts, random_lookup])
def test_whatever_is_proven_of_random_graphs_holds(make, traits):
    proven = 0
    for seed in range(400):
        if traits(graph := model(body := make(random.Random(seed)))).batchable:
            verdict = goes_row_by_row(graph)
            assert verdict is not False, body
            proven += bool(verdict)
    assert proven > 20


@pytest.mark.parametrize(
    ("body", "fixed"),
    [
        (BATCHABLE["attention"], True),
        (BATCHABLE["each row's own pick"], True),
        (MIXING["sorted"], True),
        (MIXING["a branch on all rows"], False),
        ("at = NonZero(x) y = Cast<to = 1>(at)", False),
        ("f = ReduceMax<keepdims = 0>(x) k = Cast<to = 7>(f) r = Range(zero, k, one) y = Cast<to = 1>(r)", False),
        ("f = ReduceMax(x) k = Cast<to = 7>(f) s = Reshape(k, last) y = Expand(w, s)", False),
        ("f = RandomUniform<shape = [2], high = 9999.0>() s = Cast<to = 7>(f) y = Tile(w, s)", False),
    ],
)
def test_the_cost_is_fixed_unless_data_chooses_a_size_or_a_way(body, fixed, traits):
    assert traits(model(body)).fixed_cost == fixed


def test_the_largest_tensor_is_found_where_the_file_declares_none(traits):
    huge = f"{ints('s', 100_000, 100_000)} big = ConstantOfShape(s) t = ReduceSum(big)"
    assert traits(model(f"{huge} y = Add(x, t)")).largest_tensor_bytes == 4 * 10**10
    branches = f"then_branch = a () => (float[] t) {{ {huge} }}, else_branch = b () => (float[] q) {{ q = Abs(x) }}"
    assert traits(model(f"c = Less(n, two) y = If(c) <{branches}>")).largest_tensor_bytes == 4 * 10**10
    assert traits(model("y = Relu(x)", "300, 2, 2")).largest_tensor_bytes == 4800
