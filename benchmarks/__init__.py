"""Speed and memory beside the peers. `python -m benchmarks` runs them, in the environment that has PyTorch."""

import os
from pathlib import Path

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime may be imported here before torchless is

ROOT = Path(__file__).parents[1]
BUILD = (ROOT / "build/benchmarks").resolve()
PRODUCT = ROOT / ".venv/bin"
"""Processes of torchless start from here, where there is no PyTorch, as in a deployment."""
