"""Finds the work of one kernel where a program spells it out in several operators.

A recogniser looks back from a result that has just been lowered, and gives the same tensor from the kernel, or None.
The nodes that it replaces become dead code. `checking` holds the fused graph to the one that was traced without them.
"""

from collections.abc import Callable, Collection, Sequence

from torchless._compiler.fusions.attention import attention
from torchless._compiler.fusions.caches import cached_attention
from torchless._compiler.fusions.convolutions import fold_into_convolutions
from torchless._compiler.fusions.gelu import gelu
from torchless._compiler.fusions.integers import integer_product, packed_product
from torchless._compiler.fusions.norms import bare_norm, shifted_norm, weighted_norm
from torchless._compiler.fusions.prefixes import attention_over_prefix, slice_of_fixed_length
from torchless._compiler.fusions.projections import merge_projections
from torchless._compiler.fusions.rotary import rotary_by_halves, rotary_by_parts
from torchless._compiler.fusions.selections import hoist_selections
from torchless._core.dtypes import FLOAT32
from torchless._trace import Builder, Tensor

CACHES = "caches"
SINGLE_TOKENS = "single tokens"
PORTABLE = frozenset({"attention", "convolutions", "gelu", "norms", "rotary", "selections"})
"""The fusions that end in standard ONNX operators."""
ON_CPU = PORTABLE | {CACHES, SINGLE_TOKENS, "cache prefixes", "integers", "projections"}
FOR_DECODING = ON_CPU - {SINGLE_TOKENS, "cache prefixes", "selections"} | {"slices"}
"""For the graph of one token, from which `decoding` makes that of many conversations."""

_RECOGNISERS: Sequence[tuple[str, Callable[[Tensor], Tensor | None]]] = [
    ("attention", attention),
    ("gelu", gelu),
    ("integers", packed_product),
    ("integers", integer_product),
    ("norms", bare_norm),
    ("norms", weighted_norm),
    ("norms", shifted_norm),
    ("rotary", rotary_by_halves),
    ("rotary", rotary_by_parts),
    (CACHES, cached_attention),
    ("cache prefixes", attention_over_prefix),
    ("slices", slice_of_fixed_length),
]
_PASSES = {"convolutions": fold_into_convolutions, "selections": hoist_selections, "projections": merge_projections}
"""These need to know every reader of a value, so they run on the finished graph."""


class Fuser:
    """Applies the `allowed` fusions, and notes which of them it `used`."""

    def __init__(self, allowed: Collection[str] = ()) -> None:
        self.allowed = allowed
        self.used: set[str] = set()

    def __call__(self, result: Tensor) -> Tensor:
        if result.dtype != FLOAT32 or result.data is not None or 0 in result.shape:
            return result
        for name, recognise in _RECOGNISERS:
            fused = recognise(result) if name in self.allowed else None
            if fused is not None:
                self.used.add(name)
                return self(fused) if name == "attention" else fused  # it may turn out to read a cache
        return result

    def finish(self, builder: Builder) -> None:
        for name, rewrite in _PASSES.items():
            if name in self.allowed:
                builder.prune()
                if rewrite(builder):
                    self.used.add(name)
