"""Speed against the peers. `make benchmark` runs them in the environment that has PyTorch and ExecuTorch."""

import os

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime may be imported here before torchless is
