"""Runs mobile bytecode: scalars, lists and strings here, and tensor work in stretches that are compiled whole."""
