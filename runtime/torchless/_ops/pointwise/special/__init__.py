"""Special functions. onnxruntime has no kernels for them, so they are built from series, in float64."""
