"""Padding. ATen lists the amounts in pairs from the last dimension back, and a negative amount crops."""

from collections.abc import Sequence

from torchless._core.errors import InvalidProgramError
from torchless._ops.shape.copies import convert
from torchless._ops.shape.slicing import narrow
from torchless._ops.support.registry import lowers
from torchless._trace import Scalar, Size, SymInt, Tensor, check, concat, larger, op, smaller
from torchless._trace import pad as surround

_MODES = ("reflect", "replicate", "circular", "constant")
"""In the order of at::padding_mode."""


@lowers("aten.pad", "aten._pad_enum")
def pad(self: Tensor, pad: Sequence[Size], mode: str | int = "constant", value: Scalar | None = None) -> Tensor:
    match _MODES[mode] if isinstance(mode, int) else mode:
        case "constant":
            return constant_pad(self, pad, 0 if value is None else value)
        case "reflect":
            return reflection_pad(self, pad)
        case "replicate":
            return replication_pad(self, pad)
        case "circular":
            return circular_pad(self, pad)
    raise InvalidProgramError(f"mode must be one of {', '.join(_MODES)}, not {mode!r}")


@lowers("aten.constant_pad_nd")
def constant_pad(self: Tensor, pad: Sequence[Size], value: Scalar = 0) -> Tensor:
    before, after = _per_dimension(pad, self.ndim)
    if any(isinstance(amount, SymInt) for amount in pad):  # Pad crops too, which saves a copy when the sign is unknown
        for size, first, last in zip(self.shape, before, after, strict=True):
            check(size + smaller(first, 0) + smaller(last, 0) >= 0, "more is cropped than the dimension has")
        return op.Pad(self, [*before, *after], convert(value, self.dtype), shape=_padded_shape(self, before, after))
    return surround(_cropped(self, before, after), _positive(before), _positive(after), convert(value, self.dtype))


@lowers("aten.reflection_pad1d", "aten.reflection_pad2d", "aten.reflection_pad3d")
def reflection_pad(self: Tensor, padding: Sequence[Size]) -> Tensor:
    before, after = _per_dimension(padding, self.ndim)
    for size, first, last in zip(self.shape, before, after, strict=True):
        if (first, last) != (0, 0):
            check(larger(first, last) < size, "reflected padding must be shorter than the dimension")
    return _extended(self, before, after, "reflect")


@lowers("aten.replication_pad1d", "aten.replication_pad2d", "aten.replication_pad3d")
def replication_pad(self: Tensor, padding: Sequence[Size]) -> Tensor:
    return _extended(self, *_per_dimension(padding, self.ndim), "edge")


@lowers("aten._pad_circular")
def circular_pad(self: Tensor, pad: Sequence[Size]) -> Tensor:
    before, after = _per_dimension(pad, self.ndim)
    self = _cropped(self, before, after)
    for axis, (first, last) in enumerate(zip(_positive(before), _positive(after), strict=True)):
        check(larger(first, last) <= self.shape[axis], "circular padding wraps around more than once")
        self = concat([narrow(self, axis, -first, first), self, narrow(self, axis, 0, last)], axis)
    return self


def _extended(tensor: Tensor, before: Sequence[Size], after: Sequence[Size], mode: str) -> Tensor:
    """Pads in one of ONNX's modes. It crops last, since one end's padding may copy what is cropped from the other."""
    added_before = _positive(before)
    added_after = _positive(after)
    pads = [*added_before, *added_after]
    if any(amount != 0 for amount in pads):
        tensor = op.Pad(tensor, pads, mode=mode, shape=_padded_shape(tensor, added_before, added_after))
    return _cropped(tensor, before, after)


def _cropped(tensor: Tensor, before: Sequence[Size], after: Sequence[Size]) -> Tensor:
    for axis, (first, last) in enumerate(zip(before, after, strict=True)):
        start = -smaller(first, 0)
        trimmed = -smaller(last, 0)
        tensor = narrow(tensor, axis, start, tensor.shape[axis] - start - trimmed)
    return tensor


def _per_dimension(amounts: Sequence[Size], rank: int) -> tuple[list[Size], list[Size]]:
    """The amounts before and after each dimension, first dimension first, from ATen's list of pairs."""
    every = [*amounts, *[0] * (2 * rank - len(amounts))]
    return every[0::2][::-1], every[1::2][::-1]


def _positive(amounts: Sequence[Size]) -> list[Size]:
    return [larger(amount, 0) for amount in amounts]


def _padded_shape(tensor: Tensor, before: Sequence[Size], after: Sequence[Size]) -> list[Size]:
    return [size + first + last for size, first, last in zip(tensor.shape, before, after, strict=True)]
