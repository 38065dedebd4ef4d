"""Matrix products, with the transposes, scales, sums and activations that are folded into them."""

from fuzzing.builder import Builder, Shape, Value
from fuzzing.patterns.elementwise import activate, scaled
from fuzzing.patterns.norms import batch_normed


def matmul(b: Builder) -> None:
    dtype = b.usually(b.float_dtype, b.float_dtype, "float64", "int64", "int32")
    inner = b.size()
    batch = b.shape(b.pick(0, 0, 0, 1, 1, 2))
    left = b.pick((*batch, b.size(), inner), (*batch, b.size(), inner), (*batch, b.size(), inner), (inner,))
    right = b.pick((inner, b.size()), (*batch, inner, b.size()), (*b.broadcastable(batch), inner, b.size()), (inner,))
    product = b.let(f"{_factor(b, left, dtype, is_input=True)} @ {_factor(b, right, dtype, is_input=False)}")
    _epilogue(b, product)


def _factor(b: Builder, shape: Shape, dtype: str, is_input: bool) -> Value:
    """A tensor of this shape, which may come from a transpose, a scale or a cast."""
    make = b.input if is_input else b.operand
    rank = len(shape)
    if rank < 2 or b.chance(0.4):
        x = make(shape, dtype)
    else:
        swapped = [*range(rank - 2), rank - 1, rank - 2]
        batch_first = [*range(1, rank - 1), 0, rank - 1]
        order = b.pick(swapped, swapped, batch_first, [*range(1, rank), 0], b.permutation(rank))
        source_dtype = b.usually(dtype, dtype, "float16")
        source = make([shape[order.index(axis)] for axis in range(rank)], source_dtype)
        x = b.let(f"{source}.permute({order})")
        if source_dtype != dtype:
            x = b.let(f"{x}.to(torch.{dtype})")
    return scaled(b, x) if b.chance(0.25) else x


def linear(b: Builder) -> None:
    x = b.tensor(1, 2, 2, 3, 3, 4)
    width = b.fixed_size()
    weight = b.operand((width, x.shape[-1]))
    bias = b.pick(None, b.constant(b.usually((width,), (1,), ())))
    _epilogue(b, b.let(b.pick(f"F.linear({x}, {weight}, {bias})", f"{x} @ {weight}.t()")))


def gemm(b: Builder) -> None:
    rows, inner, columns = b.shape(3)
    left = _factor(b, (rows, inner), b.float_dtype, is_input=True)
    right = _factor(b, (inner, columns), b.float_dtype, is_input=False)
    bias = b.operand(b.broadcastable((rows, columns)))
    factors = f"beta={b.pick(1, 1, 0, 0.5, -2)}, alpha={b.pick(1, 1, 0.5, -2)}"
    _epilogue(b, b.let(b.pick(f"torch.addmm({bias}, {left}, {right}, {factors})", f"torch.mm({left}, {right})")))


def _epilogue(b: Builder, x: Value) -> Value:
    for _ in range(b.pick(0, 1, 1, 2, 3)):
        match b.pick("scale", "add", "add", "activate", "transpose", "batch norm", "reshape"):
            case "scale":
                x = scaled(b, x)
            case "add":
                shape = b.usually(b.pick(x.shape[-1:], x.shape), b.broadcastable(x.shape), (2, *x.shape), (1, *x.shape))
                x = b.either_way(x, b.usually("+", "-"), b.operand(b.pick(shape, b.broadcastable(x.shape)), x.dtype))
            case "activate":
                x = activate(b, x)
            case "transpose":
                x = b.let(f"{x}.transpose(-1, {b.pick(0, -2)})")
            case "batch norm" if x.rank > 1:
                x = batch_normed(b, x)
            case "reshape" if x.rank:
                x = b.let(b.pick(f"{x}.reshape(-1, {x}.shape[-1])", f"{x}.unsqueeze({b.axis(x)})"))
    return x


def einsum(b: Builder) -> None:
    sizes = dict(zip("bijk", b.shape(4), strict=True))
    equation = b.pick(
        "bij,bjk->bik", "bij,bkj->bik", "ij,j->i", "ji,j->i", "bij,bij->b", "i,j->ij", "bij,jk->kib", "bii->bi"
    )
    operands = [b.input([sizes[letter] for letter in term]) for term in equation.split("->")[0].split(",")]
    _epilogue(b, b.let(f"torch.einsum({equation!r}, {', '.join(map(str, operands))})"))


def pick_a_token(b: Builder) -> None:
    """Work that treats each token alone, or nearly so, after which one token is kept."""
    first = x = b.tensor(3)
    width = b.fixed(x.shape[-1])
    for step in ["linear", *(b.pick("linear", "norm", "add", "activate") for _ in range(b.pick(0, 1, 3)))]:
        match b.usually(step, "mix", "reshape"):
            case "linear":
                x = b.let(f"F.linear({x}, {b.constant((width, width))}, {b.pick(None, b.constant((width,)))})")
            case "norm":
                x = b.let(f"F.layer_norm({x}, ({width},), {b.constant((width,))})")
            case "add":
                x = b.either_way(x, b.pick("+", "*"), b.usually(first, b.operand(b.broadcastable(x.shape))))
            case "activate":
                x = activate(b, x)
            case "mix":
                x = b.let(b.pick(f"{x}.softmax(1)", f"{x}.transpose(0, 1)", f"{x} - {x}.mean(1, keepdim=True)"))
            case "reshape":
                x = b.let(f"{x}.reshape({x}.shape[1], {x}.shape[0], -1)")
    index = b.pick(":, 0", ":, -1", ":, -1:", ":, :1", ":, 1:2")
    b.let(f"{x}[{b.usually(index, '0', ':, :, 0', ':, -2:', ':, ::9', ':, [0]')}]")


PATTERNS = {matmul: 8, linear: 4, gemm: 3, einsum: 1, pick_a_token: 3}
