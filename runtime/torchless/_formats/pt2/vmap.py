"""`torch.vmap` as a loop. Export leaves its calls into functorch in the graph, around the nodes for one row."""

from dataclasses import replace

from torchless._core.errors import UnsupportedError
from torchless._formats.source import require
from torchless._graph.ir import LOOP, MARK, Node, Region, Value


def as_loops(nodes: list[Node]) -> list[Node]:
    levels: list[list[Node]] = [[]]
    for node in nodes:
        if node.op == "python.vmap_increment_nesting.default":
            levels.append([node])
        elif node.op == "python.vmap_decrement_nesting.default" and len(levels) > 1:
            inner = levels.pop()
            levels[-1] += _loop(inner[0], inner[1:], node)
        else:
            levels[-1].append(replace(node, op=MARK) if node.op == "python.lazy_load_decompositions.default" else node)
    return [node for level in levels for node in level]


def _loop(opening: Node, nodes: list[Node], closing: Node) -> list[Node]:
    require(len(opening.args) == 2, "a vmap lacks its size")
    count, randomness = opening.args
    if randomness == "same":
        raise UnsupportedError("vmap with randomness='same' is not supported")
    if any(node.op.startswith("aten.as_strided") for node in Region([], nodes, []).walk()):
        raise UnsupportedError("as_strided inside vmap is not supported")
    index = Value("index", int)
    body = Region([index], [], [True])
    stacked = []
    moves = []
    for node in nodes:
        if node.op == "python.add_batch_dim.default":
            body.nodes.append(replace(node, op="aten.select.int", args=[*node.args[:2], index]))
        elif node.op == "python.remove_batch_dim.default":
            require(len(node.args) == 4 and isinstance(node.args[0], Value), "a result of vmap is not a tensor")
            row, _level, _count, dim = node.args
            body.outputs.append(row)
            stacked.append(Value(row.name))
            moves.append(Node("aten.movedim.int", [stacked[-1], 0, dim], {}, node.outputs, closing.instruction))
        else:
            body.nodes.append(node)
    return [Node(LOOP, [count, None, [], body], {}, stacked, closing.instruction), *moves]
