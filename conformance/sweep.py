"""Exports a function with every size dynamic, and records what PyTorch makes of it when sizes are 0, 1 and 2."""

import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass

import torch
from torch.export import Dim
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.case import Case
from conformance.exporting import copied, eager, export, to_values
from conformance.recording import saved, traced
from tests.operators.isolation import Died, isolated
from tests.operators.store import Call, Recording, packed
from torchless._ops import LOWERINGS

SIZES = (0, 1, 2)
"""A size of 2 leaves nothing after a kernel of 3, or after a slice from 2."""
_RECURRENT = ("lstm.input", "gru.input", "rnn_tanh.input", "rnn_relu.input")
Place = tuple[int, int]
"""An input and one of its dimensions."""


@dataclass(frozen=True)
class Sample:
    """One call of one operator. A case that spells several would hide them all behind the first to reject a size."""

    operator: torch._ops.OpOverload
    arguments: tuple[tuple, dict]

    @functools.cached_property
    def tensors(self) -> list[torch.Tensor]:
        return [leaf for leaf in pytree.tree_leaves(self.arguments) if torch.is_tensor(leaf)]

    @property
    def form(self) -> tuple:
        """Samples of one form are taken to be lowered to the same kernels."""
        leaves = pytree.tree_leaves(self.arguments)
        switches = [leaf for leaf in leaves if leaf is None or isinstance(leaf, bool | str)]
        first = self.tensors[0]
        lowering = LOWERINGS[str(self.operator)].function
        if isinstance(lowering, functools.partial):  # such as one function for every filter of a resize
            lowering = lowering.func
        if torch.Tag.pointwise in self.operator.tags:
            return (lowering,)
        dtype = first.dtype if first.dtype == torch.float64 else first.is_floating_point()
        return lowering, dtype, first.ndim, *switches

    def as_case(self) -> Case:
        def function(*given):
            tensors = map(_inverted, given)
            args, kwargs = pytree.tree_map_only(torch.Tensor, lambda _: next(tensors), self.arguments)
            if self.operator._schema.is_mutable:
                args = pytree.tree_map_only(torch.Tensor, torch.clone, args)
            result = self.operator(*args, **kwargs)
            # What embedding_bag keeps for the backward pass depends on which kernel PyTorch picks.
            return result[0] if "embedding_bag" in str(self.operator) else result

        return Case(str(self.operator), function, *map(_inverted, self.tensors))


def _inverted(tensor: torch.Tensor) -> torch.Tensor:
    """Puts a node before the operator: in onnxruntime an empty result has a null pointer, unlike an input."""
    return -tensor if tensor.is_floating_point() or tensor.is_complex() else ~tensor


class _Sampler(TorchDispatchMode):
    def __init__(self) -> None:
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.calls.append((operator, copied((args, kwargs or {}))))
        return operator(*args, **(kwargs or {}))


def samples_in(case: Case) -> list[Sample]:
    """The calls that the case makes on tensors that have a size to vary."""
    with torch.inference_mode():  # in which composite operators arrive whole, as in an export
        inputs = copied(case.inputs)
        with _Sampler() as sampler, suppress(NotImplementedError):  # the sampler cannot follow control flow
            case.function(*inputs)
    samples = [Sample(operator, copied(arguments)) for operator, arguments in sampler.calls if _is_swept(operator)]
    return [sample for sample in samples if any(tensor.numel() > 1 for tensor in sample.tensors)]


def _is_swept(operator: torch._ops.OpOverload) -> bool:
    """Values that are random or uninitialised cannot be compared. A recurrent layer takes seconds to export."""
    name = str(operator)
    is_random = torch.Tag.nondeterministic_seeded in operator.tags and "attention" not in name
    return name in LOWERINGS and not is_random and "empty" not in name and not name.endswith(_RECURRENT)


def sweep(case: Case, kind: str) -> Recording | None:
    """None if the exporter cannot make the case's sizes dynamic."""
    dynamic = [dict.fromkeys(range(x.ndim), Dim.AUTO) if torch.is_tensor(x) else None for x in case.inputs]
    try:
        program = export(case.function, case.inputs, dynamic if kind == "pt2" else _bounded(case, dynamic))
        groups = _tied_places(program, case.inputs)
        file = saved(program, kind)
    except Exception:
        return None
    if kind != "pt2":  # whose file does not say which sizes are tied, nor which sizes of a dynamic tensor are fixed
        varying = {index for group in groups for index, _ in group}
        groups += [[(index, axis)] for index in sorted(varying) for axis in range(case.inputs[index].ndim)]
    return Recording(f"{case.name}.{kind}", file, _calls(case, groups, SIZES))


def sweep_mobile(case: Case) -> Recording | None:
    """A `.ptl` is compiled for each call's sizes, so this shows what lowerings do with a size that is fixed at 0."""
    try:
        file = traced(case.function, case.inputs)
    except Exception:
        return None
    groups = {}
    for index, value in enumerate(case.inputs):
        for axis, size in enumerate(value.shape):
            groups.setdefault(size, []).append((index, axis))
    return Recording(f"{case.name}.ptl", file, _calls(case, groups.values(), [0]))


def _calls(case: Case, groups: Iterable[Sequence[Place]], sizes: Sequence[int]) -> list[Call]:
    """A call that crashes PyTorch counts as one that it rejects."""
    attempts = list(_shrunk(case.inputs, groups, sizes))
    answers = isolated(functools.partial(_answer, case.function), attempts, "fork")
    return [
        Call(packed(to_values(inputs)), None if isinstance(answer, Died) else answer, lenient=True)
        for inputs, answer in zip(attempts, answers, strict=True)
    ]


def _bounded(case: Case, dynamic: list) -> list:
    """ExecuTorch plans memory for the largest size."""
    return [
        axes and {axis: Dim.AUTO(max=max(x.shape[axis], 3)) for axis in axes}
        for x, axes in zip(case.inputs, dynamic, strict=True)
    ]


def _tied_places(program: torch.export.ExportedProgram, inputs: Sequence) -> list[list[Place]]:
    """The sizes to shrink together: those that the export ties, those that are equal in the example, and all."""
    placeholders = program.graph.find_nodes(op="placeholder")[-len(inputs) :]
    groups = {}
    for index, node in enumerate(placeholders):
        for axis, size in enumerate(getattr(node.meta.get("val"), "shape", ())):
            if isinstance(size, torch.SymInt) and not size.node.expr.is_number:
                for key in (str(size), inputs[index].shape[axis], "all"):
                    groups.setdefault(key, []).append((index, axis))
    return list(groups.values())


def _shrunk(inputs: Sequence, groups: Iterable[Sequence[Place]], sizes: Sequence[int]) -> Iterator[list]:
    seen = set()
    for group in groups:
        for size in sizes:
            shrunk = list(inputs)
            for index, axis in group:
                shrunk[index] = shrunk[index].narrow(axis, 0, min(size, shrunk[index].shape[axis]))
            shapes = tuple(getattr(value, "shape", None) for value in shrunk)
            if shapes not in seen:
                seen.add(shapes)
                yield shrunk
                if any(map(_may_index, shrunk)):
                    yield [value.clamp(-1, 0) if _may_index(value) else value for value in shrunk]


def _may_index(value) -> bool:
    """Indices that are out of range for the smaller sizes would be refused before the kernel is reached."""
    return torch.is_tensor(value) and value.dtype == torch.int64 and value.numel() > 0


def _answer(function: Callable, inputs: Sequence) -> list | None:
    try:
        return packed(eager(function, inputs))
    except Exception:
        return None
