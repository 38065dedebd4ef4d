"""State, and what an exported program demands of its inputs."""

import copy
import dataclasses
import itertools
from collections import namedtuple

import numpy as np
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.utils import _pytree as pytree

import torchless
from conformance.case import floats
from conformance.exporting import Function, assert_same, eager, export, save_pt2, to_values


@pytest.fixture
def load(tmp_path):
    return lambda program: torchless.load(save_pt2(program, tmp_path / "model.pt2"), threads=1)


class Cache(nn.Module):
    def __init__(self, dtype):
        super().__init__()
        self.register_buffer("rows", floats(4, 3, dtype=dtype))
        self.register_buffer("calls", torch.tensor(0), persistent=False)
        self.register_buffer("fixed", floats(3))

    def forward(self, x, position):
        before = self.rows[0].clone()
        self.calls += 1
        self.rows[position] = x.to(self.rows.dtype)
        return before, self.rows, self.rows.t()[1], self.calls, self.fixed


def step(position):
    return floats(1, 3), torch.tensor([position])


@pytest.fixture(params=["plain", "decomposed"])
def form(request):
    return (lambda program: program) if request.param == "plain" else (lambda program: program.run_decompositions())


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_state_follows_eager_and_is_the_modules_own(load, form, dtype):
    start = Cache(dtype)
    module = load(form(torch.export.export(copy.deepcopy(start), step(0))))

    def follow(module, model):
        kept = []
        for inputs in map(step, (0, 2, -1, 0)):
            with pytest.raises(torchless.InvalidArgumentError):
                module.forward(*to_values(step(4)))
            kept.append((module.forward(*to_values(inputs)), eager(model, inputs)))
        for got, want in kept:  # later calls have not changed earlier results
            assert_same(got, want)
            for output in got:  # and what the caller does with results changes nothing
                output[...] = 0

    model = copy.deepcopy(start)
    follow(module, model)
    follow(module.clone(), copy.deepcopy(start))
    follow(module, model)
    assert_same([module.get_attribute("rows")], to_values(model.rows))
    module.reset()
    follow(module, start)


def test_norms_in_training_mode_update_their_statistics(load, form):
    model = nn.Sequential(nn.InstanceNorm1d(3, track_running_stats=True), nn.BatchNorm1d(3, momentum=0.3))
    module = load(form(torch.export.export(copy.deepcopy(model), (floats(4, 3, 5),))))
    for x in (floats(4, 3, 5), floats(4, 3, 5)):
        assert_same(module.forward(x.numpy()), eager(model, (x,)))
    for name, buffer in model.named_buffers():
        assert_same([module.get_attribute(name)], to_values(buffer))


def test_a_branch_may_write_to_a_buffer(load):
    class Gated(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("total", floats(3))

        @torch.no_grad()
        def forward(self, x):
            return torch.cond(x.sum() > 0, lambda y: y + self.total.add_(y), lambda y: y - self.total, (x,))

    model, x = Gated(), floats(3).abs()
    module = load(torch.export.export(copy.deepcopy(model), (x,)))
    for given in (x, -x, x, -x):
        assert_same(module.forward(given.numpy()), eager(model, (given,)))


def test_inputs_are_neither_written_nor_kept(load, form):
    class Delay(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("last", torch.zeros(3))

        def forward(self, x, y):
            before = self.last.clone()
            self.last.copy_(x)
            return before, x, y.mul_(2)

    module, x, y = load(form(torch.export.export(Delay(), (floats(3), floats(3))))), *np.ones((2, 3), "f")
    outputs = module.forward(x, y)
    assert not np.shares_memory(outputs[1], x)
    x[:] = 5
    assert [output.tolist() for output in module.forward(x, y)] == [[1] * 3, [5] * 3, [2] * 3]


N = Dim("n", min=3, max=6)
DEMANDS = {
    "range": (lambda x, y: x + y, (4, 4), N, N),
    "open-range": (lambda x, y: x + y, (4, 4), Dim("m"), Dim("m")),
    "derived": (lambda x, y: x + y[1:], (4, 5), N, N + 1),
    "only-derived": (lambda x, y: x.view(2, -1), (6, 7), 2 * Dim("k", max=4), Dim.AUTO),
    "automatic": (lambda x, y: x[:, None] * y, (4, 5), Dim.AUTO, Dim.AUTO),
    "divisible": (lambda x, y: x.view(-1, 3), (6, 5), Dim.AUTO, Dim.STATIC),
    "branch": (lambda x, y: x + 1 if x.shape[0] > y.shape[0] else y, (5, 3), Dim.AUTO, Dim.AUTO),
    "bits": (lambda x, y: x + 1 if x.shape[0] & 3 else y, (5, 3), Dim.AUTO, Dim.AUTO),
    "related": (lambda x, y: x[::2] + y, (6, 3), Dim.AUTO, Dim.AUTO),
    "sliced": (lambda x, y: torch.cat([x[:3], y[-2:]]), (5, 4), Dim.DYNAMIC, Dim.DYNAMIC),
}


@pytest.mark.parametrize("strict", [False, True])
@pytest.mark.parametrize("name", DEMANDS)
def test_sizes_are_accepted_where_torch_accepts_them(load, name, strict):
    function, sizes, *dims = DEMANDS[name]
    shapes = (tuple({0: dim} for dim in dims),)
    program = torch.export.export(Function(function), tuple(map(floats, sizes)), dynamic_shapes=shapes, strict=strict)
    module, reference = load(program), program.module()
    for first, second in itertools.product(range(11), repeat=2):
        inputs = floats(first), floats(second)
        try:
            want = eager(reference, inputs)
        except (AssertionError, RuntimeError):
            with pytest.raises(torchless.InvalidArgumentError, match="dimension 0"):
                module.forward(*to_values(inputs))
        else:
            assert_same(module.forward(*to_values(inputs)), want)


Pair = namedtuple("Pair", "left right")
pytree._register_namedtuple(Pair, serialized_type_name="conformance.Pair")


@dataclasses.dataclass
class Batch:
    rows: torch.Tensor
    mask: torch.Tensor | None = None


torch.export.register_dataclass(Batch, serialized_type_name="conformance.Batch")


@pytest.mark.parametrize("strict", [False, True])
def test_nested_inputs_are_named_and_checked(load, strict):
    class Nested(nn.Module):
        def forward(self, pair, batch, *, extra):
            total = pair.left + pair.right + batch.rows + extra["bias"][0]
            return {"halves": total.view(2, -1), "pair": Pair(total, None)}

    def call(size):
        return (Pair(floats(size), floats(size)), Batch(floats(size))), {"extra": {"bias": [floats(size)]}}

    shapes = torch.export.ShapesCollection()
    for tensor in pytree.tree_leaves(example := call(6)):
        shapes[tensor] = {0: Dim.AUTO}
    program = torch.export.export(Nested(), *example, dynamic_shapes=shapes, strict=strict)
    program.example_inputs = None
    module, (args, kwargs) = load(program), call(8)
    meta = module.method_meta()
    assert [spec["name"] for spec in meta["inputs"]] == ["pair.left", "pair.right", "batch.rows", "extra.bias.0"]
    assert [spec["name"] for spec in meta["outputs"]] == ["halves", "pair.left", "pair.right"]
    assert_same(module.forward(*to_values((args, kwargs))), to_values(Nested()(*args, **kwargs)))
    with pytest.raises(torchless.InvalidArgumentError, match="dimension 0 is 7"):
        module.forward(*to_values(call(7)))


def test_inspect_names_everything_that_is_missing(tmp_path):
    def function(x):
        y = x + 1
        y.view(torch.int32).zero_()
        return torch.linalg.eigvals(y), torch.special.airy_ai(x), y.resize_(2)

    report = torchless.inspect(save_pt2(export(function, (floats(3, 3),)), tmp_path / "model.pt2"))
    assert not report["runnable"]
    for word in ("another dtype", "linalg_eigvals", "airy_ai", "resize"):
        assert word in str(report["missing"])


def test_a_squeeze_that_would_change_rank_fails_the_call(tmp_path):
    program = export(torch.squeeze, (torch.ones(3, 1),), [{0: Dim.DYNAMIC}])
    module = torchless.load(save_pt2(program, tmp_path / "model.pt2"))
    assert_same(module.forward(*to_values(torch.ones(2, 1))), eager(torch.squeeze, (torch.ones(2, 1),)))
    with pytest.raises(torchless.InvalidArgumentError, match="dimension 0 is 1 in this call"):
        module.forward(*to_values(torch.ones(1, 1)))
