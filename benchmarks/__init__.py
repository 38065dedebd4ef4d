"""Speed against the peers. `make benchmark` runs them in the environment that has PyTorch and ExecuTorch."""
