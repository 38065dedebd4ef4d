"""Runs the operators' lowerings over the IR, to make ONNX graphs."""
