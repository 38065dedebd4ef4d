"""The example inputs that `torch.export.save` stores with a program."""

import functools
import operator
from collections.abc import Sequence

import numpy as np

from torchless._errors import LoadError
from torchless._formats import torch_save
from torchless._formats.pytree import Path
from torchless._formats.source import malformed_as
from torchless._signature import SCALAR_TAGS, Bundle


def read_samples(saved: memoryview | None, paths: Sequence[Path]) -> list[Bundle]:
    """`paths` lead to each input in the saved `(args, kwargs)`.

    The program runs without its samples, so if they are pickled as the user's own classes, they are left out.
    """
    try:
        with malformed_as("the sample inputs"):
            tree = torch_save.load(saved) if saved else None
            inputs = [functools.reduce(operator.getitem, path, tree) for path in paths] if tree else None
    except LoadError:
        return []
    is_plain = inputs is not None and all(isinstance(v, np.ndarray) or type(v) in SCALAR_TAGS for v in inputs)
    return [Bundle(inputs)] if inputs and is_plain else []
