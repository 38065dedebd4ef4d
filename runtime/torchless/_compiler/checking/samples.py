"""The inputs that a method is tried on: the user's samples, those in its file, or made-up ones."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import numpy as np

from torchless._core.dtypes import BOOL, COMPLEXES, DTYPES, FLOATS, Array
from torchless._core.errors import InvalidArgumentError
from torchless._core.signature import Signature, Spec, Value
from torchless._engine.inputs import example_shape
from torchless._engine.samples import Sample

Inputs: TypeAlias = list[Value]
"""Those of one call, in order."""

_VOCABULARIES = (1000, 100, 10, 2, 0)
_VARYING_SIZE = 32
_FEW = 8
_IMAGE = (2, 3, 224, 224)
_MAX_ELEMENTS = 2**25


def in_order(sample: Sample, signature: Signature) -> Inputs:
    """A sample that names its inputs, as a list. Raises InvalidArgumentError if it lacks any."""
    if isinstance(sample, list):
        return sample
    missing = [spec.name for spec in signature.inputs if spec.name not in sample and not spec.frozen]
    if missing:
        raise InvalidArgumentError(f"a sample for {signature.name} has {list(sample)}, and lacks the inputs {missing}")
    inputs: Inputs = []
    for spec in signature.inputs:
        value = sample.get(spec.name)
        if value is None:
            inputs.append(spec.value)
        elif spec.tag == "Tensor" or value.ndim:
            inputs.append(value)
        else:
            inputs.append(value.item())
    return inputs


def made_up(signature: Signature) -> Iterator[Iterator[Inputs]]:
    """Guesses at what the method takes, the most telling first. Each is an endless series of calls of one kind.

    Floats are noise. The first integer input holds random tokens, and the others hold ones.
    """
    tensors = [spec for spec in signature.inputs if spec.tag == "Tensor"]
    if any(spec.dtype is None or spec.shape is None for spec in tensors):
        return
    has_integers = any(DTYPES[str(spec.dtype)].kind in "iu" for spec in tensors)
    has_floats = any(DTYPES[str(spec.dtype)] in FLOATS for spec in tensors)
    for is_positive in (False, True) if has_floats else (False,):
        for shapes in _guessed_shapes(tensors):
            for vocabulary in _VOCABULARIES if has_integers else (0,):
                yield _series(signature, shapes, vocabulary, is_positive)


def _series(
    signature: Signature, shapes: Sequence[Sequence[int]], vocabulary: int, is_positive: bool
) -> Iterator[Inputs]:
    random = np.random.default_rng(0)
    tensors = [spec for spec in signature.inputs if spec.tag == "Tensor"]
    tokens = next((spec for spec in tensors if DTYPES[str(spec.dtype)].kind in "iu"), None)

    def tensor(spec: Spec, shape: Sequence[int]) -> Array:
        dtype = DTYPES[str(spec.dtype)]
        values: Array
        if dtype in FLOATS:
            values = random.random(shape) if is_positive else random.standard_normal(shape)
        elif dtype in COMPLEXES:
            values = random.standard_normal(shape) + 1j * random.standard_normal(shape)
        elif spec is tokens and vocabulary:
            values = random.integers(0, min(vocabulary, _FEW) if _may_hold_sizes(spec) else vocabulary, shape)
        else:
            values = np.ones(shape)
        return np.asarray(values).astype(dtype)

    while True:
        arrays = map(tensor, tensors, shapes)
        yield [next(arrays) if spec.tag == "Tensor" else spec.value for spec in signature.inputs]


def _may_hold_sizes(spec: Spec) -> bool:
    """A few integers may be a shape or a count, and large ones would then take gigabytes."""
    shape = spec.shape or ()
    return len(shape) <= 1 and all(0 <= size <= _FEW for size in shape)


def shuffled(signature: Signature, inputs: Inputs) -> Iterator[Inputs]:
    """An endless series of calls with the same values in another order, which keeps their range."""
    random = np.random.default_rng(0)
    while True:
        call = list(inputs)
        for index, (spec, value) in enumerate(zip(signature.inputs, inputs, strict=False)):
            if isinstance(value, np.ndarray) and not _is_mask(spec):
                call[index] = random.permutation(value.ravel()).reshape(value.shape)
        yield call


def _guessed_shapes(tensors: Sequence[Spec]) -> Iterator[list[list[int]]]:
    """A `.pte` gives only upper bounds, and an `.onnx` nothing, so it is not known which sizes really may vary."""
    has_past = any("past" in spec.name for spec in tensors)
    guesses: list[Callable[[Spec], list[int]]] = [
        _modest_shape,
        lambda spec: [*_modest_shape(spec)[:2], *example_shape(spec)[2:]],
        lambda spec: [*_modest_shape(spec)[:1], *example_shape(spec)[1:]],
        _image_shape,
        _shape_with_past if has_past else _modest_shape,
        lambda spec: [size if size >= 0 else 4 for size in spec.shape or ()],
        example_shape,
    ]
    seen = []
    for guess in guesses:
        shapes = [guess(spec) for spec in tensors]
        if shapes not in seen and sum(map(math.prod, shapes)) <= _MAX_ELEMENTS:
            seen.append(shapes)
            yield shapes


def _modest_shape(spec: Spec) -> list[int]:
    """The example's shape, and where there is no example, a batch of 2 and other sizes of 32."""
    shape = list(spec.shape or ())
    for axis, size in enumerate(shape):
        if size < 0:
            sample = spec.sample_shape[axis] if spec.sample_shape else None
            shape[axis] = sample or _within_bound(_VARYING_SIZE if axis else 2, spec, axis)
    return shape


def _image_shape(spec: Spec) -> list[int]:
    if spec.shape is None or len(spec.shape) != len(_IMAGE):
        return _modest_shape(spec)
    return [size if size >= 0 else usual for size, usual in zip(spec.shape, _IMAGE, strict=True)]


def _shape_with_past(spec: Spec) -> list[int]:
    """A decoder's attention mask covers its past tokens as well as its new ones."""
    shape = _modest_shape(spec)
    if _is_mask(spec) and shape:
        shape[-1] *= 2
    return shape


def _within_bound(size: int, spec: Spec, axis: int) -> int:
    bound = spec.max_shape[axis] if spec.max_shape else None
    return min(size, bound or size)


def _is_mask(spec: Spec) -> bool:
    dtype = DTYPES[str(spec.dtype)]
    return dtype == BOOL or ("mask" in spec.name and dtype not in FLOATS)


def at_other_sizes(signature: Signature, inputs: Inputs) -> Iterator[Inputs]:
    """Guesses at the same call with other sizes where they vary. The cheap ones come first."""

    def small(size: int) -> int:
        return 2 if size == 1 else min(size - 1, 5)

    return _resized(signature, inputs, [small, lambda size: size // 2, lambda size: size * 2])


def at_size_one(signature: Signature, inputs: Inputs) -> Iterator[Inputs]:
    """Guesses at the same call with sizes of 1, for which kernels and our rewrites have paths of their own."""
    return _resized(signature, inputs, [lambda size: 1])


def _resized(signature: Signature, inputs: Inputs, changes: Sequence[Callable[[int], int]]) -> Iterator[Inputs]:
    """Changes all varying sizes at once, then those of one axis, then those that are equal."""
    pairs = zip(signature.inputs, inputs, strict=False)
    tensors = {index: (spec, value) for index, (spec, value) in enumerate(pairs) if isinstance(value, np.ndarray)}
    varying = {
        (index, axis): value.shape[axis]
        for index, (spec, value) in tensors.items()
        for axis, size in enumerate(spec.shape or ())
        if size < 0 and value.size
    }
    groups = [list(varying)]
    groups += [[place for place in varying if place[1] == axis] for axis in sorted({axis for _, axis in varying})]
    groups += [[place for place in varying if varying[place] == size] for size in sorted(set(varying.values()))]
    seen = [varying]
    for group in groups:
        for change in changes:
            sizes = dict(varying)
            for index, axis in group:
                sizes[index, axis] = _within_bound(change(varying[index, axis]) or 1, tensors[index][0], axis)
            if sizes not in seen:
                seen.append(sizes)
                yield _with_sizes(signature, inputs, sizes)


def _with_sizes(signature: Signature, inputs: Inputs, sizes: dict[tuple[int, int], int]) -> Inputs:
    """Values are cut off or repeated, so tokens stay valid. A mask also gets some padding, which samples often lack."""
    resized = list(inputs)
    for (index, axis), size in sizes.items():
        resized[index] = np.asarray(resized[index]).take(range(size), axis, mode="wrap")
    for index in {index for index, _ in sizes}:
        value = np.asarray(resized[index])
        if _is_mask(signature.inputs[index]) and value.shape[-1] > 1 and value.all():
            value[..., -1] = 0
    return resized
