"""The pieces that programs are made of. Most spell out what a fusion looks for, or something just beside it.

A pattern is a function that adds statements to a `Builder`. It may draw operands that do not fit, since the builder
takes back a pattern that PyTorch rejects.
"""

from collections.abc import Callable

from fuzzing.builder import Builder
from fuzzing.patterns import (
    attention,
    convolutions,
    elementwise,
    indexing,
    layouts,
    mutation,
    norms,
    products,
    quantization,
)

PATTERNS: dict[Callable[[Builder], object], float] = {
    **attention.PATTERNS,
    **convolutions.PATTERNS,
    **elementwise.PATTERNS,
    **indexing.PATTERNS,
    **layouts.PATTERNS,
    **mutation.PATTERNS,
    **norms.PATTERNS,
    **products.PATTERNS,
    **quantization.PATTERNS,
}
"""Each pattern, and how often it is drawn relative to the others."""
