"""The `.onnx` programs that onnxruntime would get wrong, and PyTorch's answers for them."""

from collections import defaultdict

import numpy as np

from tests.programs import FIXTURES

ONNX_FAULTS = FIXTURES / "onnx"


def stored_calls(path):
    """The inputs and outputs of each call."""
    calls = defaultdict(lambda: {"in": [], "out": []})
    with np.load(path) as arrays:
        for name, array in arrays.items():
            number, kind, _ = name.split(".")
            calls[number][kind].append(array)
    return [(call["in"], call["out"]) for call in calls.values()]
