"""ExecuTorch's programs. The schema is `executorch/schema/program.fbs`."""

from torchless._formats.pte.program import read

__all__ = ["read"]
