"""Operators that combine, accumulate or order the elements along dimensions."""
