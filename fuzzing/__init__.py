"""A differential fuzzer: random small programs are exported to each format, and torchless is compared with PyTorch."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime may be imported here before torchless is
