"""What the Open Inference Protocol asks of a call's outputs, over either transport."""

from collections.abc import Collection, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from torchless import InvalidArgumentError, MethodMeta, Value
from torchless_service._wire.tensors import Array, excerpt

_MAX_CLASSES = 100_000
_UNSUPPORTED_PARAMETERS = {
    "sequence_id": "state belongs to a handle; POST /v1/modules/{handle}/clone for each sequence, and call the clone",
    "shared_memory_region": "send the bytes in the request",
}


class Answerer(NamedTuple):
    """The model that a call has reached, as its answer names it."""

    name: str
    version: str
    labels: Sequence[str]


class Wanted(NamedTuple):
    as_bytes: bool
    num_classes: int = 0
    """For Triton's `classification`: send the best so many, in place of the scores."""

    @classmethod
    def of(cls, parameters: Mapping[str, Any], as_bytes: bool) -> "Wanted":
        num_classes = parameters.get("classification") or 0
        if type(num_classes) is not int or num_classes < 0:
            raise InvalidArgumentError(f"classification must be a number of classes, but is {excerpt(num_classes)}")
        return cls(as_bytes, num_classes)


def require_supported(parameters: Mapping[str, Any]) -> None:
    for key, advice in _UNSUPPORTED_PARAMETERS.items():
        if parameters.get(key):
            raise InvalidArgumentError(f"the parameter {key} is not supported; {advice}", "NotSupported")


def require_known(wanted: Collection[str], meta: MethodMeta) -> None:
    """An interpreted method's outputs may be known only once it has run."""
    if wanted and meta["outputs"] is not None:
        _require_among(wanted, [spec["name"] for spec in meta["outputs"] if spec["tag"] != "None"])


def selected(
    outputs: Sequence[Value], meta: MethodMeta, wanted: Mapping[str, Wanted], by_default: Wanted
) -> list[tuple[str, Value, Wanted]]:
    """The name and value of each output to send. If none is `wanted`, they all are."""
    specs = meta["outputs"] or [{"name": f"output_{index}"} for index in range(len(outputs))]
    named = {spec["name"]: value for spec, value in zip(specs, outputs, strict=True) if value is not None}
    _require_among(wanted, named)
    return [(name, named[name], how) for name, how in (wanted or dict.fromkeys(named, by_default)).items()]


def texts_of(name: str, value: Value, how: Wanted, labels: Sequence[str]) -> tuple[list[int], list[str]] | None:
    """The shape and the elements of an output that is sent as BYTES, or None for one that is sent as numbers."""
    if how.num_classes:
        return _best_classes(name, np.asarray(value), how.num_classes, labels)
    return ([], [value]) if isinstance(value, str) else None


def length_prefixed(texts: Sequence[str]) -> bytes:
    """As bytes, each element of BYTES is its length in four bytes, and then its UTF-8."""
    encoded = [text.encode(errors="replace") for text in texts]
    return b"".join(len(text).to_bytes(4, "little") + text for text in encoded)


def _best_classes(name: str, scores: Array, count: int, labels: Sequence[str]) -> tuple[list[int], list[str]]:
    """Each row's best, as `SCORE:INDEX` or `SCORE:INDEX:LABEL`. A pooling's trailing sizes of 1 are dropped."""
    if scores.ndim == 0 or scores.dtype.kind in "bcU":
        raise InvalidArgumentError(f"classification needs a tensor of scores, and {name} is not one")
    while scores.ndim > 2 and scores.shape[-1] == 1:
        scores = scores[..., 0]
    shape = [*scores.shape[:-1], min(count, scores.shape[-1])]
    if np.prod(shape) > _MAX_CLASSES:
        raise InvalidArgumentError(f"classification would give {shape} classes, and the limit is {_MAX_CLASSES}")
    indices = np.argsort(-scores.astype(np.float64), axis=-1, kind="stable")[..., :count]
    best = np.take_along_axis(scores, indices, axis=-1).ravel()
    numbers = map(str, best.tolist()) if scores.dtype.kind in "iu" else (f"{float(score):f}" for score in best)
    texts = []
    for number, index in zip(numbers, indices.ravel().tolist(), strict=True):
        label = f":{labels[index]}" if len(labels) == scores.shape[-1] else ""
        texts.append(f"{number}:{index}{label}")
    return shape, texts


def _require_among(wanted: Collection[str], names: Collection[str]) -> None:
    if unknown := [name for name in wanted if name not in names]:
        raise InvalidArgumentError(f"there is no output {excerpt(unknown[0])}; the outputs are {list(names)}")
