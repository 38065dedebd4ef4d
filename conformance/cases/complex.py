import torch
from torch.export import Dim

from conformance.case import Case, bools, floats, uniform

ANY = Dim.DYNAMIC
aten = torch.ops.aten


def numbers(*shape, dtype=torch.float32):
    return torch.complex(floats(*shape, dtype=dtype), floats(*shape, dtype=dtype))


TURNS = torch.polar(torch.ones(9, 4), floats(9, 4))
ELEMENTARY = "abs angle exp log log1p sqrt rsqrt sin cos tan sinh cosh tanh asin acos atan sgn reciprocal sigmoid"


def written_through_views(z):
    z = z.clone()
    z.real.mul_(2)
    z.imag.add_(1)
    torch.view_as_real(z)[0, :, 1] = 7
    z.conj()[1].add_(3j)
    return z


def rotary(x):
    return torch.view_as_real(torch.view_as_complex(x.unflatten(-1, (-1, 2))) * TURNS[: x.shape[0]]).flatten(1)


CASES = [
    Case("making", lambda a, b: (torch.complex(a, b), torch.polar(a, b), a * 1j + 2), floats(2, 3), floats(3)),
    Case("parts", lambda z: (z.real, z.imag, z.conj() * 1, aten._neg_view(z) * 1, z.mH * 1), numbers(2, 3)),
    Case(
        "copies",
        lambda z, x: (aten.view_as_real_copy(z), aten.view_as_complex_copy(x), aten._neg_view_copy(z)),
        numbers(3),
        floats(3, 2),
    ),
    Case("written-through-views", written_through_views, numbers(2, 3)),
    Case("rotary", rotary, floats(5, 8), dynamic=[{0: Dim("length", max=9)}], also=[(floats(9, 8),)]),
    *(
        Case(
            f"arithmetic-{dtype}",
            lambda a, b, x: (a + b, a - x, a * b, a / b, x / b, a**2, a**b, a.eq(b), a.add(b, alpha=2j)),
            numbers(2, 3, dtype=dtype),
            numbers(3),
            floats(2, 1),
        )
        for dtype in (torch.float32, torch.float64)
    ),
    Case("elementary", lambda z: [getattr(torch, name)(z) for name in ELEMENTARY.split()], numbers(4, 5)),
    Case("large-quotient", torch.div, numbers(4) * 1e30, numbers(4) * 1e30),
    Case(
        "reductions",
        lambda z: (z.sum(0), z.mean(), z.prod(1), z.cumsum(1), z.cumprod(0), z.var(1), z.norm(dim=0), z.trace()),
        numbers(3, 4),
    ),
    Case(
        "products",
        lambda a, b: (a @ b, torch.einsum("ij,jk->ki", a, b), torch.vdot(a[0], b[:, 0]), torch.outer(a[0], b[0])),
        numbers(2, 3),
        numbers(3, 4),
    ),
    Case("convolution", torch.nn.functional.conv1d, numbers(2, 3, 7), numbers(4, 3, 2), numbers(4)),
    Case(
        "moving",
        lambda z, mask: (torch.cat([z, z.real]), z.flip(0), z[:, [2, 0]], z.where(mask, 1j), z.tril(), z[mask]),
        numbers(2, 3),
        bools(2, 3),
    ),
    Case("no-order", lambda z: torch.linalg.eigvals(z), numbers(2, 2), refused="torchless.operator"),
    Case("casts", lambda z, x: (z.to(torch.complex128), x.to(torch.complex64), z.bool()), numbers(3), uniform(3)),
]
