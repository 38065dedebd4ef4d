"""Writes tests/fixtures with the real exporters, and with eager PyTorch's answers in `calls.json`. `make fixtures`."""

import json
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

import executorch.extension.llm.custom_ops.custom_ops  # noqa: F401  (registers the llama:: operators)
import onnx
import torch
from executorch import exir
from executorch.backends.vulkan.partitioner.vulkan_partitioner import VulkanPartitioner
from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
from executorch.devtools import BundledProgram
from executorch.devtools.bundled_program.config import MethodTestCase, MethodTestSuite
from executorch.devtools.bundled_program.serialize import serialize_from_bundled_program_to_flatbuffer
from executorch.exir.passes import MemoryPlanningPass
from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass
from torch import Tensor, nn, randn
from torch._higher_order_ops.map import map as map_rows
from torch.export import Dim, ExportedProgram, export
from torch.export.pt2_archive._package import package_pt2

from conformance.exporting import eager, save_pt2, save_pte, to_values
from torchless_service._wire.responses import dump_json
from torchless_service._wire.values import encode

FIXTURES = Path(__file__).parents[1] / "tests/fixtures"
Calls = Sequence[tuple[Any, ...]]
Saver = Callable[[ExportedProgram, Path], object]


class Mlp(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(3, 40), nn.ReLU(), nn.Linear(40, 40), nn.Tanh(), nn.Linear(40, 2))

    def forward(self, x: Tensor) -> Tensor:
        return self.layers(x)


class Transformer(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.layer = nn.Embedding(20, 8), nn.TransformerEncoderLayer(8, 2, 16, batch_first=True)

    def forward(self, tokens: Tensor) -> Tensor:
        return self.layer(self.embedding(tokens))


class Cnn(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(2, 4, 3), nn.BatchNorm2d(4), nn.ReLU6(), nn.MaxPool2d(2, 2))

    def forward(self, image: Tensor) -> Tensor:
        return self.layers(image).mean((2, 3))


class Flip(nn.Module):
    def forward(self, *tensors: Tensor) -> list[Tensor]:
        return [tensor.flip(0) for tensor in tensors]


class Scalars(nn.Module):
    def forward(
        self, x: Tensor, count: int, gain: float, negate: bool, mask: None, mode: str | None
    ) -> tuple[Any, ...]:
        return (-x if negate and mode == "flip" and mask is None else x) * gain, count + 1, gain / 2, not negate, None


class Sizes(nn.Module):
    def forward(self, x: Tensor, n: int) -> tuple[Any, ...]:
        return x.sum() + torch.arange(n), x.shape[0] * n


class Pair(nn.Module):
    def forward(self, left: Tensor, right: Tensor) -> dict[str, Tensor]:
        return {"sum": left + right, "quotient": left // right}


class Divide(nn.Module):
    def forward(self, left: Tensor, right: Tensor) -> Tensor:
        return left // (right - 1)


class Counter(nn.Module):
    """It counts before it looks the row up, so a bad index fails after a write."""

    def __init__(self) -> None:
        super().__init__()
        self.total, self.table = nn.Buffer(torch.full((2,), 10.0)), nn.Buffer(torch.zeros(4, 2))

    def forward(self, x: Tensor, row: Tensor) -> Tensor:
        self.total.add_(x)
        self.table.index_copy_(0, row, self.total.unsqueeze(0))
        return self.table.sum(0)


class Decoder(nn.Module):
    """A language model's layer with everything that is fused. A bad `pick` fails after the caches are written."""

    def __init__(self) -> None:
        super().__init__()
        self.embedding, self.project, self.out = nn.Embedding(20, 8), nn.Linear(8, 48), nn.Linear(16, 4)
        self.keys, self.values = (nn.Buffer(torch.zeros(1, 12, 2, 8)) for _ in range(2))
        angles = randn(12, 1, 4).repeat(1, 1, 2)
        self.cos, self.sin, self.gain = nn.Buffer(angles.cos()), nn.Buffer(angles.sin()), nn.Parameter(randn(8))

    def forward(self, tokens: Tensor, position: Tensor, pick: Tensor) -> Tensor:
        x, start = self.embedding(tokens), position[0].item()
        x = x * torch.rsqrt((x * x).mean(-1, keepdim=True) + 1e-5) * self.gain
        query, key, value = self.project(x).unflatten(-1, (6, 8)).chunk(3, 2)
        cos, sin = (table[torch.arange(tokens.shape[1]) + position] for table in (self.cos, self.sin))
        query, key = (t * cos + torch.cat([-t[..., 4:], t[..., :4]], -1) * sin for t in (query, key))
        torch.ops.llama.update_cache(key, self.keys, start)
        torch.ops.llama.update_cache(value.contiguous(), self.values, start)
        x = self.out(torch.ops.llama.custom_sdpa(query, self.keys, self.values, start, None, 0.0, True).flatten(2))
        return (0.5 * x * (1 + torch.erf(x / 2**0.5))).index_select(-1, pick)


class Control(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        rows = map_rows(lambda row: row.cumsum(0), x)
        return torch.cond(x.sum() > 0, lambda y: y.sin(), lambda y: y.cos() * 2, (rows,)) + 1


class Logarithm(nn.Module):
    def forward(self, x: Tensor) -> Tensor:
        return (x - 2).log().exp()


class Custom(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.weight = nn.Parameter(randn(3))

    def forward(self, x: Tensor) -> Tensor:
        return torch.ops.example.second(torch.ops.example.first(x, self.weight).relu(), self.weight)


def pt2(program: ExportedProgram, folder: Path) -> None:
    save_pt2(program, folder / "model.pt2")


def pte(**options: Any) -> Saver:
    return lambda program, folder: save_pte(program, folder / "model.pte", **options)


def onnx_with_data(program: ExportedProgram, folder: Path) -> None:
    torch.onnx.export(program, f=folder / "model.onnx", external_data=True, verbose=False)
    model = onnx.load(folder / "model.onnx", load_external_data=False)
    for node in model.graph.node:
        node.ClearField("metadata_props")  # stack traces
    (folder / "model.onnx").write_bytes(model.SerializeToString())


def empty_folder(name: str) -> Path:
    shutil.rmtree(FIXTURES / name, ignore_errors=True)
    (FIXTURES / name).mkdir(parents=True)
    return FIXTURES / name


def write_answers(folder: Path, calls: Mapping[str, tuple[Callable[..., Any], Calls]]) -> None:
    """`calls` has each method's function, and the inputs of each call to it."""
    answers = [
        {"method": method, "inputs": [*map(encode, to_values(args))], "outputs": [*map(encode, eager(function, args))]}
        for method, (function, inputs) in calls.items()
        for args in inputs
    ]
    lines = ",\n".join(json.dumps(json.loads(dump_json(answer))) for answer in answers)
    (folder / "calls.json").write_text(f"[{lines}]\n")


def fixture(name: str, make: Callable[[], nn.Module], calls: Calls, dynamic: Any = None, **savers: Saver) -> None:
    for kind, save in savers.items():
        torch.manual_seed(0)
        model = make().eval().requires_grad_(False)
        program = export(model, calls[0], dynamic_shapes=dynamic)
        folder = empty_folder(f"{name}-{kind}")
        save(program, folder)  # before the calls, which may change the model's buffers
        write_answers(folder, {"forward": (model, calls)})


def several_programs() -> None:
    mlp, flip, x = Mlp().eval(), Flip(), (randn(2, 3),)
    constants = {"get_ids": [2, 7], "get_rate": 0.5, "get_table": randn(2)}
    getters = {name: (lambda value=value: value, [()]) for name, value in constants.items()}
    folder = empty_folder("methods-pte")
    write_answers(folder, {"predict": (mlp, [x]), "flip": (flip, [x])} | getters)
    save_pte({"predict": export(mlp, x), "flip": export(flip, x)}, folder / "model.pte", constant_methods=constants)
    programs = {"first": export(mlp, x), "second": export(flip, x)}
    for program in programs.values():
        for node in program.graph.nodes:
            node.meta.pop("stack_trace", None)
    folder = empty_folder("archive-pt2")
    write_answers(folder, {"forward": (flip, [x])})
    package_pt2(str(folder / "model.pt2"), exported_programs=programs)


def bundled() -> None:
    """Its sets carry state from one to the next, and ones are no valid input for `divide`."""
    counts, pair = [(randn(2), torch.tensor([row])) for row in (0, 2)], (torch.tensor([7, -7]), torch.tensor([2, 2]))
    counter = Counter()
    programs = {"forward": export(counter, counts[0]), "divide": export(Divide(), pair)}
    config = exir.ExecutorchBackendConfig(passes=[InitializedMutableBufferPass(["total"])])
    manager = exir.to_edge(programs, constant_methods={"get_version": 3}).to_executorch(config)
    suite = MethodTestSuite("forward", [MethodTestCase(inputs, [counter(*inputs)]) for inputs in counts])
    folder = empty_folder("bundled-bpte")
    (folder / "model.bpte").write_bytes(serialize_from_bundled_program_to_flatbuffer(BundledProgram(manager, [suite])))
    write_answers(folder, {"forward": (Counter(), counts), "divide": (Divide(), [pair])})


def unrunnable() -> None:
    library = torch.library.Library("example", "DEF")
    for name in ("first", "second"):
        library.define(f"{name}(Tensor x, Tensor y) -> Tensor")
        library.define(f"{name}.out(Tensor x, Tensor y, *, Tensor(a!) out) -> Tensor(a!)")
        library.impl(name, torch.add, "CompositeExplicitAutograd")
    program = export(Custom(), (randn(2, 3),))
    pt2(program, empty_folder("custom-pt2"))
    pte(partitioner=VulkanPartitioner(), external_constants=True)(program, folder := empty_folder("custom-pte"))
    for path in folder.glob("*.ptd"):
        path.unlink()


def decoder() -> None:
    """A prompt, two tokens, a step back, and the last rows of the cache."""
    spans, random = [(0, 3), (3, 1), (4, 1), (2, 2), (4, 5), (9, 3)], torch.Generator().manual_seed(0)
    calls = [(torch.randint(20, (1, n), generator=random), torch.tensor([at]), torch.tensor([3, 0])) for at, n in spans]
    dynamic = ({1: Dim("tokens", max=5)}, None, None)
    fixture("decoder", Decoder, calls, dynamic, pte=pte(emit_mutable_buffer_names=True))


def main() -> None:
    torch.manual_seed(1)
    xnnpack, unplanned = (
        pte(partitioner=XnnpackPartitioner()),
        MemoryPlanningPass(alloc_graph_input=False, alloc_graph_output=False),
    )
    rows, batch = [(randn(size, 3),) for size in (2, 1, 8)], ({0: Dim("batch", max=8)},)
    external = pte(external_constants=lambda node: "model")
    fixture("mlp", Mlp, rows, batch, pt2=pt2, pte=pte(), xnnpack=xnnpack, ptd=external, onnx=onnx_with_data)
    fixture("mlp", Mlp, rows, batch, unplanned=pte(memory_planning_pass=unplanned))
    tokens = [(torch.randint(20, (2, length)),) for length in (5, 2, 9)]
    fixture("transformer", Transformer, tokens, ({1: Dim("length", max=9)},), pt2=pt2, xnnpack=xnnpack)
    fixture("cnn", Cnn, [(randn(1, 2, 6, 6),)], pt2=pt2, pte=pte(), xnnpack=xnnpack)
    integers = [
        torch.tensor([torch.iinfo(t).min, 1, torch.iinfo(t).max], dtype=t)
        for t in (torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64)
    ]
    floats = [
        torch.tensor([0.1, -torch.inf, torch.nan], dtype=t)
        for t in (torch.float16, torch.bfloat16, torch.float32, torch.float64)
    ]
    fixture(
        "dtypes",
        Flip,
        [(torch.tensor([True, True, False]), *integers, *floats, torch.tensor(2.5), torch.zeros(0, 3))],
        pt2=pt2,
    )
    fixture("scalars", Scalars, [(randn(2), 3, 0.75, True, None, "flip")], pt2=pt2)
    fixture("scalars", Scalars, [(randn(2), 3, 0.75, True, None, None)], pte=pte())  # it would store a string as None
    fixture("sizes", Sizes, [(torch.ones(3), 4), (-torch.ones(5), 2)], ({0: Dim.DYNAMIC}, Dim.DYNAMIC), pt2=pt2)
    pairs = [(torch.arange(2 * n) - 3, torch.arange(2 * n) + 1) for n in (3, 5)]
    fixture("pair", Pair, pairs, [{0: 2 * Dim("half", min=3, max=5)}] * 2, pt2=pt2)
    counts = [(randn(2), torch.tensor([row])) for row in (0, 2, 0)]
    initialised = pte(emit_mutable_buffer_names=True, passes=[InitializedMutableBufferPass(["total"])])
    fixture("counter", Counter, counts, pt2=pt2, pte=initialised)
    fixture("control", Control, [(randn(3, 2) + shift,) for shift in (5, -5)], pt2=pt2, pte=pte())
    fixture("logarithm", Logarithm, [(torch.tensor([1.0, 3.0]),)], pt2=pt2)
    several_programs()
    unrunnable()
    bundled()
    decoder()


if __name__ == "__main__":
    main()
