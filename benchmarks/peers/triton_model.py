"""An ONNX model on Triton's Python backend."""

import os
import sys

sys.path.insert(0, os.environ["PACKAGES"])  # the backend replaces PYTHONPATH with its own

import numpy as np
import onnxruntime
import triton_python_backend_utils as triton


class TritonPythonModel:
    def initialize(self, _arguments):
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(os.environ["ONNX_MODEL"], options, ["CPUExecutionProvider"])

    def execute(self, requests):
        arrays = [triton.get_input_tensor_by_name(request, "input").as_numpy() for request in requests]
        if len(arrays) == 1:
            outputs = self.session.run(None, {"input": arrays[0]})
        else:
            (joined,) = self.session.run(None, {"input": np.concatenate(arrays)})
            outputs = np.split(joined, np.cumsum([len(array) for array in arrays[:-1]]))
        return [triton.InferenceResponse([triton.Tensor("output", output)]) for output in outputs]
