"""Fresh processes that answer for one of the pretrained models."""

import io
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import orjson

from benchmarks import PRODUCT
from benchmarks.launching import PEERS
from benchmarks.timing import THREADS
from benchmarks.traffic import CLIENT


def first_answer(engine: str, folder: Path, calls: int = 1) -> tuple[float, float]:
    """Seconds from the start of a script to its first answer, and its peak megabytes after all its calls."""
    python = sys.executable if engine == "torch" else PRODUCT / "python"
    start = time.monotonic()
    output = subprocess.check_output([python, PEERS / "first_answer.py", engine, folder, str(calls), str(THREADS)])
    answered, peak_kb = map(float, output.split())
    return answered - start, peak_kb / 1024


def served_answer(address: str, folder: Path, handle: str = "model") -> float:
    """Calls the server, checks its answer, and gives the time at which that arrived."""
    answers = np.load(folder / "answers.npz")
    tensors = {name: answers[name] for name in answers if name != "output"}
    specs = [{"tag": "Tensor", "dtype": a.dtype.name, "shape": a.shape, "nbytes": a.nbytes} for a in tensors.values()]
    text = orjson.dumps({"inputs": specs})
    response = CLIENT.post(
        f"{address}/v1/modules/{handle}/forward",
        content=b"".join([text, *(array.tobytes() for array in tensors.values())]),
        headers={"Accept": "application/x-npy", "Inference-Header-Content-Length": str(len(text))},
    ).raise_for_status()
    answered = time.monotonic()
    np.testing.assert_allclose(np.load(io.BytesIO(response.content)), answers["output"], rtol=1e-3, atol=1e-3)
    return answered
