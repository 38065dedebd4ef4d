"""What a server may rely on about a compiled method. It is read off the final graph, so it holds for every format."""

from contextlib import suppress
from pathlib import Path

import onnx
import onnx.inliner

from torchless._compiler.traits.cost import has_fixed_cost, largest_tensor_bytes
from torchless._compiler.traits.facts import NONSENSE
from torchless._compiler.traits.rows import why_not_batchable
from torchless._engine.manifest import CompiledMethod, Traits


def traits_of(folder: Path, method: CompiledMethod) -> Traits:
    """Reads no weights. What cannot be proven is taken not to hold."""
    if method.graph.file is None:
        return Traits()
    model = onnx.load(folder / method.graph.file, load_external_data=False)
    if model.functions:
        with suppress(*NONSENSE):
            model = onnx.inliner.inline_local_functions(model)
    return Traits(
        batchable=why_not_batchable(model, method) is None,
        fixed_cost=has_fixed_cost(model, method),
        largest_tensor_bytes=largest_tensor_bytes(model),
    )
