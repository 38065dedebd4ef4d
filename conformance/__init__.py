"""Checks against PyTorch and ExecuTorch themselves. `make conformance` runs them in an environment that has both."""
