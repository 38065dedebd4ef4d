"""Operators that treat each element alone, and arithmetic on scalars."""
