"""Checks against PyTorch and ExecuTorch themselves. `make conformance` runs them in an environment that has both."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime may be imported here before torchless is
