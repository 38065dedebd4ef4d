"""Runs mobile bytecode: scalars, lists and strings here, and tensor work in segments that are compiled whole."""
