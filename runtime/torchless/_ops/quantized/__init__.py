"""Quantised tensors: `quantized_decomposed::`, and the integer matrix products of the XNNPACK delegate."""
