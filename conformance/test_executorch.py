"""The `.pte` format without delegates: kernels, views, control flow, dynamic shapes, layouts and state."""

import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401  (registers its kernels)
import pytest
import torch
import torch.nn.functional as F
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from executorch.extension.pybindings.portable_lib import _get_operator_names
from torch import nn
from torch._higher_order_ops import map as map_rows
from torch._higher_order_ops.scan import scan
from torch.export import Dim

import torchless
from conformance.case import floats, ints
from conformance.exporting import assert_same, eager, export, save_pte, to_values
from conformance.runtime import Model, assert_runs_like, on_executorch, stepped
from torchless._formats.pte import operators
from torchless._formats.pte.plan import KernelCall
from torchless._graph.aliasing import functional_form
from torchless._ops import LOWERINGS
from torchless._ops.support.registry import PLACEMENT

UNSUPPORTED = {
    "preprocess::tile_crop.out": "image preprocessing of one model family",
    "llama::sdpa_with_kv_cache.out": "the functionalize pass splits it into three",
    "aten::convolution_backward.out": "training",
    "aten::max_pool2d_with_indices_backward.grad_input": "training",
}
BATCH, LENGTH = Dim("batch", max=4), Dim("length", max=8)


@pytest.fixture
def save(tmp_path):
    def save(model, inputs, dynamic=None, **config):
        return save_pte(export(model, inputs, dynamic), tmp_path / "model.pte", **config)

    return save


def test_every_kernel_has_a_lowering_with_its_parameters():
    missing = set()
    for kernel in _get_operator_names():
        name, _, overload = kernel.partition(".")
        op = operators.functional_name(KernelCall(name, overload, []))
        lowering = LOWERINGS.get((functional_form(op) or [op])[0])
        if lowering is None:
            missing.add(kernel)
        elif not name.startswith("executorch_prim::"):  # which have no schema worth the name
            namespace, packet = name.split("::")
            schema = getattr(getattr(getattr(torch.ops, namespace), packet), overload or "default")._schema
            given = [argument.name for argument in schema.arguments if not argument.is_out]
            taken = [key for key in lowering.parameters if not (key == "dtype" and operators.takes_dtype(op))]
            assert given[: len(taken)] == taken[: len(given)], kernel
            assert set(given[len(taken) :]) <= (PLACEMENT | {"dim_order"} if lowering.takes_placement else set())
    assert missing == UNSUPPORTED.keys()


def test_static_views_read_the_latest_write_at_their_address(save):
    def views(self, x):
        first = (x.view(6, 2) * self.weight.view(6, 2)).view(2, 6).sin().view(12)
        second = (first + 1).view(4, 3).cos().view(3, 4)
        self.total.add_(second)
        return first.view(2, 2, 3), second.view(-1) * 2, self.total.view(2, 6) + 1, x.view(-1)[:1].view(()) + 1

    path = save(Model(views, weight=floats(3, 4), total=torch.zeros(3, 4)), (floats(3, 4),))
    assert_runs_like(on_executorch(path), path, [(floats(3, 4),) for _ in range(3)])


def nested_conds(x):
    def inner(x):
        return torch.cond(x.max() > 2, lambda x: (x * 2, x.sum(0)), lambda x: (x.cos(), x.mean(0)), (x,))

    y, z = torch.cond(x.sum() > 0, inner, lambda x: (x - 1, x.amax(0)), (x,))
    return y.view(-1) + 1, z * 2


def cond_on_size(x):
    return torch.cond(x.shape[0] > 2, lambda x: x.sin(), lambda x: x.cos(), (x,))


def cond_in_map(x):
    def row(row, other):
        return torch.cond(row.sum() > 0, lambda a, b: a + b, lambda a, b: a * b, (row, other))

    return map_rows(row, x, x.sum(0)) + 1


def map_in_cond(x):
    return torch.cond(x.sum() > 0, lambda x: map_rows(lambda row: row.cumsum(0), x), lambda x: -x, (x,))


def nested_maps(x):
    return map_rows(lambda rows: map_rows(lambda row: row.sin() + row.sum(), rows), torch.stack([x, -x], 1))


def scanned(x):
    def step(carry, row):
        return (carry[0] + row, carry[1] * 0.5 + carry[0]), (carry[0] * row).view(3, 1)

    return scan(step, (torch.zeros(3), x[0].clone()), x)


def scan_in_map(x):
    def whole(row, x):
        return scan(lambda carry, other: (carry * 0.5 + other, carry.sin()), row.clone(), x)[1]

    return map_rows(whole, x, x + 1)


@pytest.mark.parametrize(
    "function", [nested_conds, cond_on_size, cond_in_map, map_in_cond, nested_maps, scanned, scan_in_map]
)
def test_control_flow(function, save):
    is_fixed = function in (nested_maps, scan_in_map, cond_in_map)  # the exporter freezes the size of these
    dynamic = None if is_fixed else [{0: BATCH}]
    calls = [(floats(4, 3),), (torch.ones(4, 3),), (floats(4, 3) + 3,), (floats(4, 3) - 3,)]
    calls += [(floats(2, 3).abs(),), (floats(1, 3).abs(),)] if dynamic else []
    calls += [(-floats(1, 3).abs(),)] if dynamic and function is not map_in_cond else []  # its other branch is frozen
    assert_runs_like(function, save(function, calls[0], dynamic), calls)


def test_a_size_that_the_export_fixed_is_enforced(save):
    path = save(lambda x: x.sum(0).mean(), (floats(4, 3),), [{0: BATCH}])
    with pytest.raises(RuntimeError):
        on_executorch(path)(floats(4, 2))
    with pytest.raises(torchless.InvalidArgumentError, match=r"must have the shape \[3\]"):
        torchless.load(path).forward(*to_values(floats(4, 2)))


def test_arithmetic_on_sizes_and_items(save):
    def sizes(x, position):
        n, start = x.shape[0], position.item()
        torch._check(start >= 0)
        torch._check(start < 3)
        numbers = n + 1, n * n - 3, n // 2, n % 3, -n, torch.sym_max(n, 3), torch.sym_min(n, 3), x.numel()
        scaled = x * (n / 2) + torch.sym_int(n / 3) + round(n / 2)
        return *(x + number for number in numbers), scaled, x.narrow(1, start, 2), torch.arange(n), n * 2

    calls = [(floats(n, 4), torch.tensor([n % 3])) for n in (8, 5, 2, 1)]
    path = save(sizes, calls[0], [{0: LENGTH}, None])
    assert_runs_like(on_executorch(path), path, calls)


def test_dynamic_images(save):
    def net(self, x):
        y = self.layers(x)
        pooled = F.max_pool2d(y, 3, 2, 1), F.avg_pool2d(y, 2), y.mean((2, 3), keepdim=True).squeeze((2, 3))
        resized = F.interpolate(y, scale_factor=2.0), F.interpolate(y, (5, 7), mode="bilinear")
        gated = y * y.amax((2, 3), keepdim=True).sigmoid()
        return *pooled, *resized, gated, F.pixel_shuffle(y, 2), F.pad(y, (1, 2, 1, 0), "reflect"), *y.chunk(2, 1)

    layers = nn.Sequential(
        *(nn.Conv2d(3, 4, 3, padding=1), nn.BatchNorm2d(4), nn.PReLU(4), nn.Conv2d(4, 8, 3, padding=1, groups=4)),
        *(nn.GroupNorm(2, 8), nn.ConvTranspose2d(8, 4, 2, 2), nn.InstanceNorm2d(4)),
    )
    calls = [(floats(4, 3, 8, 8),), (floats(1, 3, 4, 6),), (floats(2, 3, 8, 4),)]
    model = Model(net, layers=layers)
    path = save(model, calls[0], [{0: Dim.AUTO(max=4), 2: Dim.AUTO(max=8), 3: Dim.AUTO(max=8)}])
    assert_runs_like(model, path, calls)


def test_dynamic_transformer(save):
    def net(self, tokens):
        length = tokens.shape[1]
        x = self.embedding(tokens) + self.positions[:length]
        q, k, v = (part.unflatten(-1, (2, 4)).transpose(1, 2) for part in self.qkv(self.norm(x)).split(8, -1))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2).flatten(2)
        return F.glu(y), y[:, -1], y[:, :1].squeeze(1), y.topk(2).indices, y.roll(1, 1), *y.unbind(-1)[:2]

    layers = {"embedding": nn.Embedding(9, 8), "norm": nn.LayerNorm(8), "qkv": nn.Linear(8, 24)}
    calls = [(ints(*shape, low=0, high=9),) for shape in [(4, 8), (1, 1), (2, 5), (1, 3)]]
    model = Model(net, positions=floats(16, 8), **layers)
    assert_runs_like(model, save(model, calls[0], [{0: BATCH, 1: LENGTH}]), calls)


def test_lstm_with_a_dynamic_batch(save):
    model = Model(lambda self, x: self.lstm(x), lstm=nn.LSTM(3, 4, batch_first=True))
    calls = [(floats(batch, 2, 3),) for batch in (4, 1, 2)]
    assert_runs_like(model, save(model, calls[0], [{0: BATCH}]), calls)


def test_channels_last_inputs_outputs_and_weights(save):
    def net(self, x):
        y = self.conv(x) + self.offset
        return y, y.contiguous().flatten(1), x.contiguous(), y.contiguous().to(memory_format=torch.channels_last)

    model = Model(net, conv=nn.Conv2d(3, 4, 2), offset=floats(2, 4, 4, 5)).to(memory_format=torch.channels_last)
    inputs = (floats(2, 3, 5, 6).to(memory_format=torch.channels_last),)
    module = assert_runs_like(model, save(model, inputs), [inputs])
    assert list(module.method_meta("forward")["inputs"][0]["dim_order"]) == [0, 2, 3, 1]


@pytest.mark.parametrize("planned", [True, False])
def test_mutated_inputs_come_first_among_the_outputs(planned, save):
    def mutate(x, y):
        x.view(-1).add_(y.view(-1))
        return x.view(3, 2) * 2, y

    planning = MemoryPlanningPass(alloc_graph_input=planned, alloc_graph_output=planned)
    calls = [(floats(2, 3), floats(2, 3)) for _ in range(2)]
    path = save(mutate, calls[0], memory_planning_pass=planning)
    assert_runs_like(lambda x, y: (x, *mutate(x, y)), path, calls)


def cache(start):
    def update(self, position, row):
        self.cache.index_put_((position,), row)
        self.count.add_(1)
        return (self.cache * self.count).relu().index_put((position,), -row) + self.bias

    return Model(update, cache=start, count=torch.zeros(()), bias=floats(3))


@pytest.mark.parametrize(
    "config",
    [
        {},
        {"emit_mutable_buffer_names": True},
        {"run_reinplace_pass": True},
        {"passes": [InitializedMutableBufferPass(["cache"])]},
        {"passes": [InitializedMutableBufferPass(["cache"])], "external_mutable_weights": True},
        {"external_constants": True},
    ],
    ids=lambda config: "+".join(config) or "unnamed",
)
def test_state(config, save):
    start = floats(4, 3) if "passes" in config else torch.zeros(4, 3)
    calls = [(torch.tensor([position]), floats(1, 3)) for position in (0, 2, 0)]
    model = cache(start)
    path = save(model, calls[0], **config)
    module = assert_runs_like(model, path, calls, list(path.parent.glob("*.ptd")))
    if "emit_mutable_buffer_names" in config:
        assert_same([module.method("forward").get_attribute("function.cache")], to_values(model.cache))


@pytest.mark.parametrize("methods", [None, ["write", "read"], ["read", "add"]], ids=str)
def test_methods_share_buffers(methods, tmp_path):
    def write(self, x):
        self.total.copy_(x)
        return x + 1

    functions = {"write": write, "add": lambda self, x: self.total.add_(x) * 2, "read": lambda self, x: self.total * x}
    total = torch.zeros(2, 3)
    models = {name: Model(function, total=total) for name, function in functions.items()}
    path = save_pte(
        {name: export(model, (floats(2, 3),)) for name, model in models.items()},
        tmp_path / "model.pte",
        memory_planning_pass=MemoryPlanningPass(share_mutable_buffers=True),
    )
    module = torchless.load(path, methods=methods)
    stepping = module.clone()
    for name in ["read", "write", "read", "add", "add", "read", "write", "add"]:
        if name in module.method_names:
            inputs = (floats(2, 3),)
            want = eager(models[name], inputs)
            assert_same(module.run(name, *to_values(inputs)), want)
            assert_same(stepped(stepping, name, to_values(inputs)), want)


def test_weights_in_several_data_files(save):
    model, inputs = nn.Sequential(nn.Linear(3, 4), nn.Linear(4, 2)), (floats(2, 3),)
    path = save(model, inputs, external_constants=lambda node: "biases" if "bias" in node.name else "weights")
    biases, weights = sorted(path.parent.glob("*.ptd"))
    assert_runs_like(model, path, [inputs], [biases, weights])
    with pytest.raises(torchless.LoadError, match="bias"):
        torchless.load(path, [weights])
