"""Traces each node of onnxruntime's optimised graph back to a layer of the model.

Its optimisers keep no metadata. They do keep the names of values, and name a new node after one that it replaces.
"""

import re
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

import onnx
import onnx_ir as ir

from torchless._compiler.editing import layer_of

_DECORATION = re.compile(r"(/[A-Za-z]*(Fusion|Transformer)\w*/?|_token_\d+|_nchwc|_nhwc|_quant|_bn|_mul)$")
_HEAVY = {"Conv": "Conv", "FusedConv": "Conv", "QLinearConv": "Conv"} | dict.fromkeys(
    ("Gemm", "MatMul", "FusedGemm", "FusedMatMul"), "product"
)
"""The operators that take others into themselves. The time of such a fused node is theirs."""
_REACH = 8


class Layers:
    def __init__(self, served: Path, optimized: Path) -> None:
        """A provider that compiles the graph leaves no `optimized` file."""
        nodes = _nodes_of(served)
        self._by_name = {name: node for node in nodes for name in _names_of(node)}
        self._optimized = {node.name: node for node in _nodes_of(optimized)} if optimized.exists() else {}
        self._found: dict[str, str] = {}

    def of(self, name: str) -> str:
        """The layer of a node that ran. One that only serves others, such as a change of layout, is theirs."""
        if name not in self._found:
            node = self._optimized.get(name)
            around = _around(node) if node else ()
            own = self._by_name.get(name) if node is None else None
            sources = [own] if own else filter(None, map(self._source_of, around))
            self._found[name] = next(filter(None, map(_nearest_layer, sources)), "(unnamed)")
        return self._found[name]

    def _source_of(self, node: ir.Node) -> ir.Node | None:
        names = [name for own in _names_of(node) for name in _undecorated(own)]
        source = next((self._by_name[name] for name in names if name in self._by_name), None)
        kind = _HEAVY.get(node.op_type)
        if source and kind:
            earlier = _walk(source, ir.Node.predecessors)
            return next((other for other in earlier if _HEAVY.get(other.op_type) == kind), source)
        return source


def _nodes_of(path: Path) -> list[ir.Node]:
    return list(ir.from_proto(onnx.load(path, load_external_data=False)).graph.all_nodes())


def _names_of(node: ir.Node) -> list[str]:
    return [name for name in (node.name, *(value.name for value in node.outputs)) if name]


def _undecorated(name: str) -> Iterator[str]:
    yield name
    while (shorter := _DECORATION.sub("", name)) != name:
        name = shorter
        yield name


def _nearest_layer(node: ir.Node) -> str | None:
    return next(filter(None, map(layer_of, _around(node))), None)


def _around(node: ir.Node) -> Iterator[ir.Node]:
    """The node, then the nearest of those that read it, and then of those that it reads."""
    yield from _walk(node, ir.Node.successors)
    yield from _walk(node, ir.Node.predecessors)


def _walk(start: ir.Node, neighbours: Callable[[ir.Node], Iterable[ir.Node]]) -> Iterator[ir.Node]:
    """Breadth first, as far as `_REACH` steps."""
    waiting = deque([(start, 0)])
    seen = {start}
    while waiting:
        node, depth = waiting.popleft()
        yield node
        for other in neighbours(node) if depth < _REACH else ():
            if other not in seen:
                seen.add(other)
                waiting.append((other, depth + 1))
