"""Writes through views, control flow, regions and assertions."""

import torch
from torch._higher_order_ops import associative_scan, map, scan, while_loop
from torch._higher_order_ops.associative_scan import associative_scan_op
from torch.export import Dim

from conformance.case import Case, floats, ints, uniform

ROWS = [{0: Dim("rows")}]


def written(view, write=lambda seen: seen.mul_(2).add_(1)):
    """Writes through `view`, and returns everything that may or may not have changed."""

    def function(x):
        base = x + 1
        earlier, seen = base[:, 1:], view(base)
        write(seen)
        return base, earlier, seen

    return function


def in_place(write):
    return written(lambda x: x[:, 1:], write)


def restrided(x):
    base = x + 1
    seen = base[1:]
    seen.transpose_(0, 1).unsqueeze_(0)
    seen[0, 1] = 7
    base.t_().mul_(2)
    return base, seen.squeeze_(0)


def into_out(x):
    base, where = torch.zeros_like(x), torch.zeros(4, dtype=torch.int64)
    torch.add(x[0], x[1], alpha=2, out=base[1])
    torch.max(x, 0, out=(base[2], where))
    return base, where, torch.cat([x, x], out=torch.empty(0))


def for_each(x):
    base = x + 1
    rows = list(base.unbind())
    torch._foreach_mul_(rows, [1.0, 2.0, 3.0])
    torch._foreach_add_(rows[:2], [x[0], x[1]], alpha=2)
    torch._foreach_neg_(rows[1:])
    return base, torch._foreach_add(rows, 1), torch._foreach_norm(rows)


def doubling(x):
    return while_loop(lambda n, y: y.abs().sum() < 50, lambda n, y: (n + 1, y * 2), (x.new_zeros(()), x))


def counting(x):
    """The file cannot hold ints and tensors in one list, so this loop carries only ints."""
    return while_loop(lambda a, b: a < 20, lambda a, b: (b, a + b), (x.shape[0], x.shape[0] + 1))


def signed(x):
    return torch.cond(x.sum() > 0, lambda y: y.cos(), lambda y: y * 2, (x,))


def running(x, **options):
    return scan(lambda total, row: (total + row, total * row), x.sum(options.get("dim", 0)), x, **options)


def without_grad(x):
    y = x + 1
    with torch.no_grad():
        row = y[0]
        row.mul_(2)
    return y, row.add_(1)


def mixed(x, w):
    with torch.autocast("cpu", torch.bfloat16):
        low = torch.nn.functional.linear(x, w)
        with torch.autocast("cpu", enabled=False):
            exact = x @ w.T
        return low, exact, low + exact, torch.cat([low, exact]), low.softmax(1), low.prod(0), low.float().mul_(2)


def leading(x, count):
    n = count.item()
    torch._check(n >= 1)
    torch._check(n <= x.shape[0])
    return x[:n].sum(0), torch.ones(n)


def masked(x):
    kept = x[x[:, 0] > 0]
    kept.float().reshape(-1).mul_(2)
    kept[:, 1] += 1
    return kept, kept.shape[0], kept.t().reshape(-1)


def asserted(x):
    torch._assert_async((x > 0).all(), "not positive")
    return x.log()


VIEWS = {
    "step": lambda x: x[::2, 1::2],
    "diagonal": lambda x: x.t()[1:].diagonal(),
    "unfold": lambda x: x.unfold(1, 2, 2),
    "split": lambda x: x.split([1, 3], 1)[1].unbind(1)[2],
    "reshape-that-views": lambda x: x[:, ::2].reshape(-1),
    "reshape-that-copies": lambda x: x.t().reshape(-1),
    "contiguous-that-copies": lambda x: x.t().contiguous(),
    "to-that-views": lambda x: x.t().to(torch.float32),
    "to-that-copies": lambda x: x.to(torch.float32, copy=True),
    "to-only-a-new-stride": lambda x: x.view(3, 2, 2).movedim(2, 0)[None].to(memory_format=torch.channels_last),
    "sum-of-one-element": lambda x: x[0, 1].sum_to_size(()),
    "to-device": lambda x: x.to("cpu"),
    "as-strided": lambda x: x[1:].as_strided((2, 2), (1, 3)),
    "idle-dropout": lambda x: torch.dropout(x, 0.5, False),
}
WRITES = {
    "pow": lambda x: x.pow_(2).pow_(x.sign()),
    "floor-divide": lambda x: x.floor_divide_(x.abs() + 1),
    "ldexp": lambda x: x.ldexp_(x.floor()),
    "wider-operand": lambda x: x.add_(x.double()),
    "comparison": lambda x: x.gt_(1),
    "certain-bernoulli": lambda x: x.bernoulli_(1.0),
    "fill-diagonal": lambda x: x.fill_diagonal_(3),
}
X, ONE_ROW, MANY_ROWS = floats(3, 4), floats(1, 4), floats(6, 4)
OTHER_SIZES = {"dynamic": ROWS, "also": [(ONE_ROW,), (MANY_ROWS,), (-MANY_ROWS,)]}

CASES = [
    *(Case(f"write-through-{name}", written(view), X) for name, view in VIEWS.items()),
    *(Case(f"in-place-{name}", in_place(write), X) for name, write in WRITES.items()),
    Case("write-dynamic", written(lambda x: x.t()[1:].unsqueeze(0)), X, **OTHER_SIZES),
    Case("write-to-input", lambda x: (x[0].zero_() + 1, x), X),
    Case("write-through-dtype", written(lambda x: x.view(torch.int32), torch.Tensor.zero_), X, refused="another dtype"),
    Case("restride-in-place", restrided, X),
    Case("print", lambda x: (torch.ops.aten._print("hello"), x + 1), X),
    Case("restride-the-same-tensor", written(lambda x: x.contiguous().real, lambda x: x.t_()[0].zero_()), floats(3, 3)),
    Case("out", into_out, X),
    Case("foreach", for_each, X),
    Case("resize", lambda x: (x + 1).resize_(2, 2), X, refused="resize"),
    Case("cond", signed, X, **OTHER_SIZES),
    Case(
        "cond-on-size",
        lambda x: torch.cond(x.shape[0] > 4, lambda y: y.repeat(2, 1), lambda y: signed(y) + 1, (x,)),
        X,
        **OTHER_SIZES,
    ),
    Case("while", doubling, X, dynamic=ROWS, also=[(ONE_ROW,), (MANY_ROWS * 100,)]),
    Case("while-int-carry", counting, X, **OTHER_SIZES),
    Case("scan", running, X, **OTHER_SIZES),
    Case("scan-reversed", lambda x: running(x, dim=1, reverse=True), X),
    Case("map-of-cond", lambda x: map(signed, x), X, **OTHER_SIZES),
    Case("map-of-while", lambda x: map(doubling, x), X, **OTHER_SIZES),
    Case(
        "associative-scan",
        lambda x: associative_scan(lambda a, b: (a[0] * b[0], a[1] * b[0] + b[1]), (x, x + 1), 0, False, "generic"),
        X,
    ),
    Case("associative-scan-pointwise", lambda x: associative_scan_op(lambda a, b: [a * b], [x], ()), X, **OTHER_SIZES),
    Case("vmap", lambda x: torch.vmap(lambda row: row.cumsum(0) * row.sum())(x), X, **OTHER_SIZES),
    Case("vmap-write", in_place(torch.vmap(lambda row: row.mul_(2))), X),
    Case("vmap-as-strided", torch.vmap(lambda row: row.as_strided((2,), (1,))), X, refused="inside vmap"),
    Case(
        "vmap-nested", lambda x: torch.vmap(torch.vmap(lambda a, b: (a * b).sum(), (0, None)), (None, 1))(x, x.t()), X
    ),
    Case("no-grad", torch.enable_grad()(without_grad), X),
    Case("autocast", mixed, X, floats(2, 4)),
    Case(
        "checked-item",
        leading,
        X,
        torch.tensor(2),
        also=[(X, torch.tensor(3))],
        invalid=[(X, torch.tensor(0)), (X, torch.tensor(4))],
    ),
    Case("masked-rows", masked, X, dynamic=ROWS, also=[(MANY_ROWS,), (-ONE_ROW.abs(),)]),
    Case("assertion", asserted, uniform(3), invalid=[(-uniform(3),)]),
    Case(
        "failure-in-branch",
        lambda x, i: torch.cond(x.sum() > 0, lambda y: y[i], lambda y: y[:2].clone(), (x,)),
        X.abs(),
        ints(2, low=0, high=3),
        also=[(-X.abs(), torch.tensor([0, 9]))],
        invalid=[(X.abs(), torch.tensor([0, 9]))],
    ),
]
