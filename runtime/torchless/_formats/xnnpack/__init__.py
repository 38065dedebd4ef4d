"""The XNNPACK delegate, decoded into the same IR. The schema is `backends/xnnpack/serialization/runtime_schema.fbs`."""

from torchless._formats.xnnpack.graph import Graph
from torchless._formats.xnnpack.nodes import decode

__all__ = ["Graph", "decode"]
