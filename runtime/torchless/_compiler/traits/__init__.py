"""What a server may rely on about a compiled method. It is read off the final graph, so it holds for every format."""

from contextlib import suppress
from pathlib import Path

import onnx
import onnx.inliner
import onnx_ir as ir
from msgspec.structs import replace
from onnx_ir.passes.common import RemoveUnusedNodesPass

from torchless._compiler import editing
from torchless._compiler.repairs import attention
from torchless._compiler.traits.cost import has_fixed_cost, largest_tensor_bytes
from torchless._compiler.traits.facts import MALFORMED_GRAPH_ERRORS
from torchless._compiler.traits.rows import why_not_batchable
from torchless._core.manifest import CompiledMethod, Traits
from torchless._engine.inputs import shape_at_bounds


def traits_of(folder: Path, method: CompiledMethod) -> Traits:
    """Reads no weights. What cannot be proven is taken not to hold."""
    if method.graph.file is None:
        return Traits(why_not_batchable="it computes nothing")
    model = onnx.load(folder / method.graph.file, load_external_data=False)
    if model.functions:
        with suppress(*MALFORMED_GRAPH_ERRORS):
            model = onnx.inliner.inline_local_functions(model)
    reason = why_not_batchable(model, method)
    always = reason is None
    # A .pte lets every size of a dynamic input vary, though its graph may only make sense for those it was traced with.
    bounded = _at_bounds(method)
    only_at_bounds = not always and bounded != method and why_not_batchable(model, bounded) is None
    return Traits(
        batchable=always or only_at_bounds,
        only_at_bounds=only_at_bounds,
        why_not_batchable=reason or "",
        fixed_cost=has_fixed_cost(model, method),
        largest_tensor_bytes=_largest_when_served(model, folder / method.graph.file),
    )


def _largest_when_served(model: onnx.ModelProto, path: Path) -> int:
    """The scores and masks of long attention do not count, since they will be made in blocks."""
    largest = largest_tensor_bytes(model)
    if largest <= attention.MAX_WHOLE_SCORES:
        return largest
    served = editing.editable(editing.read_typed(path), path.parent)
    if not attention.attend_in_blocks(served):
        return largest
    RemoveUnusedNodesPass()(served)
    return largest_tensor_bytes(ir.to_proto(served))


def _at_bounds(method: CompiledMethod) -> CompiledMethod:
    """The method with each dynamic size but the number of rows fixed at its upper bound."""
    inputs = tuple(replace(spec, shape=spec.shape and shape_at_bounds(spec)) for spec in method.signature.inputs)
    return replace(method, signature=replace(method.signature, inputs=inputs))
