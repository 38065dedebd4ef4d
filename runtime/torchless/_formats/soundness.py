"""Checks what the compiler takes for granted in a reader's graph, and only a damaged file would break.

An operator's other arguments are checked by its lowering.
"""

from torchless._formats.source import require
from torchless._graph import aliasing
from torchless._graph.ir import COND, LOOP, Node, Region, Value

_VIEWS = aliasing.RESHAPING_VIEWS | aliasing.OTHER_VIEWS | aliasing.RESHAPES | aliasing.CONVERSIONS | aliasing.DROPOUTS


def require_sound(body: Region) -> None:
    for node in body.walk():
        form = aliasing.functional_form(node.op)
        if node.op == COND:
            _require_sound_cond(node)
        elif node.op == LOOP:
            _require_sound_loop(node)
        elif form is not None:
            functional, written_position = form
            target = node.argument(written_position, "cache")
            require(isinstance(target, Value), f"{node.op} writes to something that is no tensor")
            require(node.outputs or aliasing.name_of(functional) not in aliasing.RESTRIDING, f"{node.op} has no result")
        elif aliasing.name_of(node.op) in _VIEWS:
            _require_sound_view(node)


def _require_sound_cond(node: Node) -> None:
    predicate, then, otherwise = node.args
    require(_are_values([predicate, *then.outputs, *otherwise.outputs]), "a conditional has a value that is no tensor")
    require(len(then.outputs) == len(otherwise.outputs), "the branches of a conditional differ in their results")


def _require_sound_loop(node: Node) -> None:
    _count, _condition, carried, body = node.args
    require(_are_values([*carried, *body.outputs]), "a loop has a value that is no tensor")
    require(len(body.inputs) == 1 + len(carried) <= len(body.outputs), "a loop does not give back what it carries")


def _require_sound_view(node: Node) -> None:
    source = node.argument(0, "self")
    if isinstance(source, list) and aliasing.name_of(node.op).startswith(("atleast_", "broadcast_tensors", "meshgrid")):
        require(len(source) >= len(node.outputs), f"{node.op} has more results than tensors")
    else:
        require(isinstance(source, Value), f"{node.op} is not given a tensor")


def _are_values(arguments: list[object]) -> bool:
    return all(isinstance(argument, Value | int | float) for argument in arguments)
