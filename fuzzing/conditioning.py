"""Decides whether a result is PyTorch's, allowing only for what PyTorch itself shows to be ill-conditioned.

A result that is within the conformance suite's tolerance passes. Otherwise the program is run again many times, with a
few units of rounding error added to each inexact operator. The range that each element then covers is what
cancellation and rounding ties can do to it, and the result must lie in that range.
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, TypeAlias

import numpy as np
import torch
from torch.utils import _pytree as pytree
from torch.utils._python_dispatch import TorchDispatchMode

from conformance.exporting import copied, to_values
from tests.operators.comparing import TOLERANCES

Results: TypeAlias = list[list[np.ndarray]]
"""The outputs of each call."""

_NOISY_RUNS = (4, 12, 48, 64, 512, 2048)
"""How many more runs to add at each step, while a result is still out of range.

An element behind many rounding ties, as after a quantised average, reaches the ends of its range only in rare runs.
"""

_EXACT = frozenset(
    """_to_copy _unsafe_view abs amax amin cat ceil clamp clamp_max clamp_min clone constant_pad_nd copy embedding fill
    flip floor full full_like gather hardtanh index index_copy index_fill index_select masked_fill max
    max_pool2d_with_indices max_pool3d_with_indices maximum min minimum neg new_full new_ones new_zeros ones ones_like
    pixel_shuffle pixel_unshuffle reflection_pad1d reflection_pad2d relu repeat replication_pad1d replication_pad2d roll
    round scalar_tensor sign sort stack topk tril triu trunc upsample_nearest2d where zero zeros zeros_like arange
    squeeze unsqueeze transpose t eq ne lt le gt ge argmax argmin _local_scalar_dense""".split()
)
_ABSOLUTE_ERROR = frozenset("erf gelu mish sigmoid silu softplus tanh elu hardsigmoid hardswish _log_softmax".split())
"""Kernels approximate these to a few units of rounding error at 1, however small the result is."""
_QUANTIZING = frozenset({"quantize_per_tensor", "quantize_per_channel"})
_TIE_WIDTH = 0.02
"""In steps. An integer kernel that rescales in fixed point may round a value this near to a tie the other way."""


class Oracle:
    """PyTorch's answers to calls that are made in turn, on one model."""

    def __init__(self, make_model: Callable[[], torch.nn.Module], calls: Sequence[Sequence[torch.Tensor]]) -> None:
        self._make_model = make_model
        self._calls = calls
        self.results = self._run(nullcontext())
        self._lowest = [[_widened(output) for output in outputs] for outputs in self.results]
        self._highest = [[_widened(output) for output in outputs] for outputs in self.results]
        self._steps = list(_NOISY_RUNS)
        self._generator = torch.Generator().manual_seed(0)

    def differences(
        self, call: int, found: Sequence[np.ndarray], instead: Sequence[np.ndarray] | None = None
    ) -> dict[int, str]:
        """By output, how `found` differs from PyTorch's outputs, or from `instead` if that is given."""
        wanted = self.results[call] if instead is None else instead
        if len(found) != len(wanted):
            return {0: f"{len(found)} outputs instead of {len(wanted)}"}
        differences = {}
        for index, (ours, theirs) in enumerate(zip(found, wanted, strict=True)):
            difference = self._difference(call, index, np.asarray(ours), theirs)
            if difference:
                differences[index] = f"output {index} {difference}"
        return differences

    def _difference(self, call: int, index: int, ours: np.ndarray, theirs: np.ndarray) -> str:
        if (ours.dtype, ours.shape) != (theirs.dtype, theirs.shape):
            return f"is {ours.dtype}{list(ours.shape)} instead of {theirs.dtype}{list(theirs.shape)}"
        wrong = self._wrong(call, index, ours, theirs)
        while wrong.any() and self._steps:
            self._add_noisy_runs(self._steps.pop(0))
            wrong = self._wrong(call, index, ours, theirs)
        if not wrong.any():
            return ""
        return f"has {wrong.sum()} of {wrong.size} values wrong, such as {ours[wrong][0]} instead of {theirs[wrong][0]}"

    def _run(self, mode: AbstractContextManager[Any]) -> Results:
        model = self._make_model()
        results = []
        for inputs in self._calls:
            with torch.no_grad(), mode:
                outputs = model(*copied(inputs))
            results.append(to_values(outputs))
        return results

    def _wrong(self, call: int, index: int, ours: np.ndarray, theirs: np.ndarray) -> np.ndarray:
        found = _widened(ours)
        wanted = _widened(theirs)
        relative, absolute = TOLERANCES.get(theirs.dtype.name, (0, 0))
        magnitudes = np.abs(np.nan_to_num(wanted, posinf=0, neginf=0))
        allowed = relative * magnitudes + absolute * min(1, magnitudes.max(initial=0))
        with np.errstate(invalid="ignore"):
            if index < len(self._lowest[call]) and self._lowest[call][index].shape == wanted.shape:
                spread = self._highest[call][index] - self._lowest[call][index]
                allowed = allowed + 1.5 * np.nan_to_num(spread, nan=np.inf, posinf=np.inf)
            close = (np.abs(found - wanted) <= allowed) | (found == wanted) | (np.isnan(found) & np.isnan(wanted))
        return np.asarray(~(close | np.isinf(allowed) & np.isfinite(wanted)))

    def _add_noisy_runs(self, count: int) -> None:
        for _ in range(count):
            results = self._run(_RoundingNoise(self._generator))
            for outputs, lowest, highest in zip(results, self._lowest, self._highest, strict=True):
                for index, output in enumerate(outputs):
                    lowest[index] = np.minimum(lowest[index], _widened(output))
                    highest[index] = np.maximum(highest[index], _widened(output))


def _widened(array: np.ndarray) -> np.ndarray:
    """In a type that holds every int64 exactly too."""
    return array.astype(np.longdouble if array.dtype == np.int64 else np.float64)


class _RoundingNoise(TorchDispatchMode):
    """Computes each inexact operator in float64, and disturbs its operands and its results."""

    def __init__(self, generator: torch.Generator) -> None:
        super().__init__()
        self._generator = generator

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__.rstrip("_")
        if name in _QUANTIZING:
            return func(self._near_ties(name, *args), *args[1:], **kwargs)
        if func.is_view or name in _EXACT or func.namespace != "aten" or not any(map(_is_float, args)):
            return func(*args, **kwargs)
        disturbed = list(pytree.tree_map_only(torch.Tensor, self._disturbed, args))
        if name == "pow":
            disturbed[1] = args[1]  # a negative number has only whole powers
        precise = func(*disturbed, **pytree.tree_map_only(torch.Tensor, self._disturbed, kwargs))
        results = func(*args, **kwargs)
        for result, better in zip(pytree.tree_leaves(results), pytree.tree_leaves(precise), strict=True):
            if _is_float(result) and result.shape == better.shape:
                floor = 1.0 if name in _ABSOLUTE_ERROR else torch.finfo(result.dtype).tiny
                error = better.abs().clamp(min=floor).nan_to_num(posinf=0) * self._noise(result)
                result.copy_(better + error)
        return results

    def _disturbed(self, tensor: torch.Tensor) -> torch.Tensor:
        return tensor.double() * (1 + self._noise(tensor)) if tensor.is_floating_point() else tensor.clone()

    def _noise(self, like: torch.Tensor) -> torch.Tensor:
        units = 4 if like.dtype.itemsize >= 4 else 1
        return self._uniform(like) * units * torch.finfo(like.dtype).eps

    def _uniform(self, like: torch.Tensor) -> torch.Tensor:
        return torch.rand(like.shape, generator=self._generator, dtype=torch.float64) * 2 - 1

    def _near_ties(self, name: str, x: torch.Tensor, scale: Any, *others: Any) -> torch.Tensor:
        if name == "quantize_per_channel":
            scale = scale.reshape([-1 if dim == others[1] else 1 for dim in range(x.ndim)])
        return (x + self._uniform(x) * _TIE_WIDTH * scale).to(x.dtype)


def _is_float(value: object) -> bool:
    return isinstance(value, torch.Tensor) and value.is_floating_point()
