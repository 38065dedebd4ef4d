"""`torch.linalg`: factorisations, and what is solved with them.

onnxruntime has no such kernels, so each routine is a loop in the graph, over all matrices of a batch at once. They work
in float64, on real and complex matrices alike.
"""
