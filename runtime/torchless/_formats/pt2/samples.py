"""The example inputs that `torch.export.save` stores with a program."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchless._core.signature import SCALAR_TAGS, Bundle
from torchless._formats.pytree import Path


def read_samples(tree: Any, paths: Sequence[Path]) -> list[Bundle]:
    """Returns the saved example as a bundle, unless one of its inputs is neither a tensor nor a scalar.

    `paths` lead to each input in `tree`, the saved `(args, kwargs)`.
    """
    try:
        inputs = [functools.reduce(operator.getitem, path, tree) for path in paths]
    except (LookupError, TypeError):
        return []
    return [Bundle(inputs)] if inputs and all(map(_is_plain, inputs)) else []


def _is_plain(value: Any) -> bool:
    if type(value) is int:
        return -(2**63) <= value < 2**63
    return isinstance(value, np.ndarray) or type(value) in SCALAR_TAGS
