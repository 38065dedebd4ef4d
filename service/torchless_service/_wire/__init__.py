"""The wire format: tagged values as JSON and as binary tensors, `.npy` and safetensors. It knows nothing of routes."""
