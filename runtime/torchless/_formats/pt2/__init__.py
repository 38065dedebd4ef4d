"""`torch.export.save`'s files, from torch 2.3 on. The schema is `torch/_export/serde/schema.py`."""

from torchless._formats.pt2.program import read

__all__ = ["read"]
