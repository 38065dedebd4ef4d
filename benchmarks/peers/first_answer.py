"""Imports one engine and calls a model. Prints the time of the first answer, and the peak kilobytes."""

import re
import sys
import time
from pathlib import Path

import numpy as np

engine, folder, calls, threads = sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]), int(sys.argv[4])
answers = np.load(folder / "answers.npz")
inputs = [answers[name] for name in answers if name != "output"]

if engine == "torch":
    import torch

    torch.set_num_threads(threads)
    module = torch.no_grad()(torch.export.load(folder / "model.pt2").module())

    def call():
        return module(*map(torch.from_numpy, inputs))

elif engine == "onnxruntime":
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    session = onnxruntime.InferenceSession(folder / "model.onnx", options, ["CPUExecutionProvider"])

    def call():
        feed = {spec.name: array for spec, array in zip(session.get_inputs(), inputs, strict=True)}
        return session.run(None, feed)[0]

else:
    import torchless

    module = torchless.load(folder / "model.pt2", threads=threads)

    def call():
        return module.forward(*inputs)[0]


output = call()
answered = time.monotonic()
for _ in range(calls - 1):
    call()
print(answered, re.search(r"VmHWM:\s*(\d+)", Path("/proc/self/status").read_text())[1])
np.testing.assert_allclose(np.asarray(output), answers["output"], rtol=1e-3, atol=1e-3)
