"""Operators that create, copy, view and rearrange tensors without computing on their values."""
