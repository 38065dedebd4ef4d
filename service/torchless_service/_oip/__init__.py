"""The Open Inference Protocol and Triton's extensions of it, apart from any transport. A model's name is a handle."""
