"""Rewrites operators on complex tensors as operators on pairs of real ones, so that no lowering needs to know."""
