"""Runs compiled programs. It needs numpy and onnxruntime, and none of the compiler."""
