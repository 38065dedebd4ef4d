"""The example inputs that `torch.export.save` stores with a program."""

import functools
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from torchless._formats.pytree import Path
from torchless._signature import SCALAR_TAGS, Bundle


def read_samples(tree: Any, paths: Sequence[Path]) -> list[Bundle]:
    """`paths` lead to each input in the saved `(args, kwargs)`. Samples that are not plain values are left out."""
    try:
        inputs = [functools.reduce(operator.getitem, path, tree) for path in paths]
    except (LookupError, TypeError):
        return []
    is_plain = all(isinstance(value, np.ndarray) or type(value) in SCALAR_TAGS for value in inputs)
    return [Bundle(inputs)] if inputs and is_plain else []
