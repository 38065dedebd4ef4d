"""Holds a call's inputs to the method's signature, and makes up inputs that satisfy it."""

import itertools
import math
import sys
from collections.abc import Collection, Sequence

import numpy as np

from torchless._core.dtypes import DTYPES, Array, DType
from torchless._core.errors import InvalidArgumentError
from torchless._core.expressions import Size, evaluate, sizes_in, spell
from torchless._core.signature import SCALAR_TAGS, Signature, Spec, Value

MOST_SIZE = 2**31
"""The proof that a method is batchable takes every size of an input to lie between 1 and this."""

_REMEMBERED = 64


class InputCheck:
    """`check_inputs` for one method. Tensors are judged by dtype and shape alone, so those that passed pass again."""

    def __init__(self, signature: Signature) -> None:
        self._signature = signature
        self._passed: set[tuple[object, ...]] = set()

    def check(self, values: Sequence[Value]) -> None:
        types = tuple([(value.dtype, value.shape) if type(value) is np.ndarray else None for value in values])
        if types not in self._passed:
            check_inputs(self._signature, values)
            if None not in types and len(self._passed) < _REMEMBERED:
                self._passed.add(types)


def check_inputs(signature: Signature, values: Sequence[Value]) -> None:
    check_count(signature, len(values))
    for index, value in enumerate(values):
        check_input(signature, index, value)
    check_guards(signature, values)


def check_count(signature: Signature, count: int) -> None:
    if signature.uncallable:
        raise InvalidArgumentError(f"{signature.name} cannot be called: {signature.uncallable}", "NotSupported")
    if count > len(signature.inputs) or not all(spec.has_default for spec in signature.inputs[count:]):
        wanted = ", ".join(f"{spec.name}: {spec}" for spec in signature.inputs)
        plural = "" if len(signature.inputs) == 1 else "s"
        raise InvalidArgumentError(
            f"{signature.name} takes {len(signature.inputs)} input{plural} ({wanted}), got {count}"
        )


def check_input(signature: Signature, index: int, value: Value) -> None:
    spec = signature.inputs[index]
    if value is None and spec.nullable:
        return
    if spec.tag != "Tensor":
        if not _scalar_fits(spec, value, *signature.double_tolerance):
            raise InvalidArgumentError(_mismatch(index, spec, value) + _why_scalar_misfits(spec, value))
    elif not isinstance(value, np.ndarray) or value.dtype not in _allowed(spec):
        raise InvalidArgumentError(_mismatch(index, spec, value))
    elif value.shape != spec.shape:
        reason = _why_shape_misfits(spec, value)
        if reason is not None:
            raise InvalidArgumentError(_mismatch(index, spec, value) + reason, signature.shape_error_code)


def check_guards(signature: Signature, values: Sequence[Value]) -> None:
    def size_of(size: Size) -> int:
        value = values[size.input]
        return value.shape[size.axis or 0] if isinstance(value, np.ndarray) else int(value or 0)

    def name_of(size: Size) -> str:
        return signature.inputs[size.input].name + ("" if size.axis is None else f".shape[{size.axis}]")

    for guard in signature.guards:
        try:
            holds = evaluate(guard, size_of)
        except (ArithmeticError, TypeError, ValueError):
            holds = False
        if not holds:
            found = [
                f"input {size.input} ({signature.inputs[size.input].name}): "
                f"{'its value' if size.axis is None else f'dimension {size.axis}'} is {size_of(size)}"
                for size in dict.fromkeys(sizes_in(guard))
            ]
            raise InvalidArgumentError(f"{', and '.join(found)}, but the export requires {spell(guard, name_of)}")


def example_inputs(signature: Signature) -> list[Value]:
    """Tensors of ones, and scalars at their traced values."""
    check_count(signature, len(signature.inputs))
    name = input_without_example(signature)
    if name:
        raise InvalidArgumentError(f"the file does not say what dtype and shape {name} has", "NotSupported")
    dtypes = [(spec, spec.dtype or spec.sample_dtype) for spec in signature.inputs]
    return [np.ones(example_shape(spec), DTYPES[dtype]) if dtype else spec.value for spec, dtype in dtypes]


def input_without_example(signature: Signature) -> str | None:
    tensors = (spec for spec in signature.inputs if spec.tag == "Tensor" and not spec.nullable)
    return next((spec.name for spec in tensors if not (spec.dtype or spec.sample_dtype)), None)


def example_shape(spec: Spec) -> list[int]:
    if spec.shape is None:
        return [size or 0 for size in spec.sample_shape or ()]
    unknown = [None] * len(spec.shape)
    choices = zip(spec.shape, spec.sample_shape or unknown, spec.max_shape or unknown, strict=True)
    return [next((size for size in sizes if size is not None and size >= 0), 1) for sizes in choices]


def shape_at_bounds(spec: Spec) -> tuple[int, ...]:
    """An input's shape with each size but the first at its upper bound, if it has one."""
    sizes = itertools.zip_longest(spec.shape or (), spec.max_shape or ())
    return tuple(most if axis and most and size == -1 else size for axis, (size, most) in enumerate(sizes))


def _allowed(spec: Spec) -> Collection[DType]:
    return (DTYPES[spec.dtype],) if spec.dtype else DTYPES.values()


def _scalar_fits(spec: Spec, value: Value, absolute: float, relative: float) -> bool:
    if SCALAR_TAGS.get(type(value)) not in ((spec.tag,) if spec.tag else ("Int", "Double")):
        return False
    if spec.frozen and isinstance(value, float) and isinstance(spec.value, float) and math.isfinite(spec.value):
        return abs(value - spec.value) <= absolute + relative * abs(spec.value)
    if not spec.frozen:
        return not isinstance(value, int) or -sys.maxsize - 1 <= value <= sys.maxsize
    return repr(value) == repr(spec.value)  # NaN too equals itself this way


def _why_scalar_misfits(spec: Spec, value: Value) -> str:
    """The end of the error's message. It is empty if the value's tag says it all."""
    if spec.frozen and SCALAR_TAGS.get(type(value)) == spec.tag:
        return " (it was fixed at export)"
    if spec.tag == "Int" and type(value) is int:
        return " (it does not fit in 64 bits)"
    return ""


def _why_shape_misfits(spec: Spec, value: Array) -> str | None:
    """The end of the error's message, which is empty for a wrong rank. None if the shape fits."""
    if spec.shape is None:
        return None
    if value.ndim != len(spec.shape):
        return ""
    for axis, (size, fixed) in enumerate(zip(value.shape, spec.shape, strict=True)):
        if fixed not in (-1, size):
            return f": dimension {axis} must be {fixed}"
        most = spec.max_shape[axis] if spec.max_shape else None
        if most is not None and size > most:
            return f": dimension {axis} must be at most {most}"
    return None


def described(value: object) -> str:
    """A tensor's dtype and shape, or a scalar's tag and value."""
    if isinstance(value, np.ndarray):
        return f"{value.dtype}{list(value.shape)}"
    if type(value) in SCALAR_TAGS:
        return SCALAR_TAGS[type(value)] + ("" if value is None else f" {value!r:.80}")
    return f"a {type(value).__module__}.{type(value).__name__}".replace("builtins.", "")


def _mismatch(index: int, spec: Spec, value: object) -> str:
    return f"input {index} ({spec.name}): expected {spec}, got {described(value)}"


def is_varied(inputs: Sequence[Value]) -> bool:
    """False for the zeros or ones that programs are often exported with, on which a wrong graph may well be right."""
    largest = max((value for value in inputs if isinstance(value, np.ndarray)), key=np.size, default=None)
    return largest is None or largest.size < 2 or bool((largest != largest.flat[0]).any())
