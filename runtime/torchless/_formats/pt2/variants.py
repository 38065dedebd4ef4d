"""Spells `out=` calls and `_foreach` operators as the ordinary calls that they stand for."""

from dataclasses import replace

from torchless._core.errors import UnsupportedError
from torchless._formats.out_variants import without_out
from torchless._formats.source import require
from torchless._graph.aliasing import name_of
from torchless._graph.ir import Node, TensorType, Value

# The operator for one tensor of a list, where that is not the default overload of the same name.
_EACH = {
    "add": "add.Tensor", "sub": "sub.Tensor", "mul": "mul.Tensor", "div": "div.Tensor", "lerp": "lerp.Tensor",
    "pow": "pow.Tensor_Tensor", "norm": "linalg_vector_norm.default",
}  # fmt: skip
_OPTIONS = ("alpha", "dtype", "non_blocking")


def plain_calls(node: Node) -> list[Node]:
    if node.op.startswith("aten._foreach_"):
        return _for_each(node)
    if node.op.startswith("aten.") and without_out(node.op) != node.op:
        return _call_and_copy(node)
    return [node]


def _for_each(node: Node) -> list[Node]:
    name = name_of(node.op).removeprefix("_foreach_")
    if not node.args or not isinstance(node.args[0], list) or isinstance(node.kwargs.get("scalars"), Value):
        raise UnsupportedError("this overload is not supported; export with `.run_decompositions()`")
    each = _EACH.get(name.removesuffix("_"), f"{name.removesuffix('_')}.default")
    op = "aten." + (each.replace(".", "_.") if name.endswith("_") else each)
    options = {key: value for key, value in node.kwargs.items() if key in _OPTIONS}
    operands = [*node.args, *(value for key, value in node.kwargs.items() if key not in options)]
    lengths = {len(operand) for operand in operands if isinstance(operand, list)}
    require(len(lengths) == 1, f"the lists of {node.op} differ in length")
    calls = []
    for index in range(len(node.args[0])):
        args = [operand[index] if isinstance(operand, list) else operand for operand in operands]
        calls.append(Node(op, args, options, node.outputs[index : index + 1], node.instruction))
    return calls


def _call_and_copy(node: Node) -> list[Node]:
    """Turns an `out=` call into the functional call, and a copy of each result into its `out` argument.

    The `out` arguments come last, one for each result.
    """
    given = list(node.kwargs.items())
    split = len(given) - len(node.outputs)
    if split < 0 or not node.outputs or not all(isinstance(target, Value) for _, target in given[split:]):
        raise UnsupportedError("this use of out= is not supported; export with `.run_decompositions()`")
    results = list(node.outputs)
    copies = []
    for index, (output, (_, target)) in enumerate(zip(node.outputs, given[split:], strict=True)):
        if _shape(target) == _shape(output):
            results[index] = output.like()
            copies.append(Node("aten.copy_.default", [target, results[index]], {}, [output], node.instruction))
        elif 0 not in _shape(target) or target.data is not None:  # an empty temporary is only a place to put the result
            raise UnsupportedError("out= resizes a tensor, which is not supported")
    return [replace(node, op=without_out(node.op), kwargs=dict(given[:split]), outputs=results), *copies]


def _shape(value: Value) -> tuple[object, ...]:
    return value.type.shape if isinstance(value.type, TensorType) else ()
