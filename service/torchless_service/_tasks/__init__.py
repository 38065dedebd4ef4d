"""Text and images in, answers out: the layer above the one that serves tensors."""
