"""The example inputs that `torch.export.save` stores with a program."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchless._core.signature import SCALAR_TAGS, Bundle
from torchless._formats.pytree import Path


def read_samples(tree: Any, paths: Sequence[Path]) -> list[Bundle]:
    """`paths` lead to each input in the saved `(args, kwargs)`. Samples that are not plain values are left out."""
    try:
        inputs = [functools.reduce(operator.getitem, path, tree) for path in paths]
    except (LookupError, TypeError):
        return []
    return [Bundle(inputs)] if inputs and all(map(_is_plain, inputs)) else []


def _is_plain(value: Any) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**63
    return isinstance(value, np.ndarray) or type(value) in SCALAR_TAGS
