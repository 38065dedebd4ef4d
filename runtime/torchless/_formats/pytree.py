"""Names for flat inputs and outputs, from torch's JSON description of how they were nested."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeAlias

import msgspec

from torchless._formats.limits import MAX_DEPTH
from torchless._formats.source import malformed_as, require

Path: TypeAlias = tuple[str | int, ...]


class _Node(msgspec.Struct):
    type: str | None
    context: Any = None
    children_spec: list["_Node"] = []


def leaf_paths(treespec: str, named_tuples: Mapping[str, Any] | None = None) -> list[Path]:
    """The keys that lead to each leaf, in order."""
    _protocol, root = _decoded(treespec, tuple[int, _Node])
    return list(_walk(root, named_tuples or {}, 0))


def names(paths: Sequence[Path], count: int, prefix: str) -> list[str]:
    """Names each leaf: `logits` or `extra.pair.0` if its path has a key, and `{prefix}_2` if it has only positions."""
    named = [".".join(map(str, path)) if any(isinstance(key, str) for key in path) else "" for path in paths]
    if len(named) != count:
        named = [""] * count
    return unique([name or f"{prefix}_{index}" for index, name in enumerate(named)])


def unique(names: Sequence[str]) -> list[str]:
    """Returns the names as they are, or if any is repeated, each with its position appended."""
    return list(names) if len(set(names)) == len(names) else [f"{name}_{index}" for index, name in enumerate(names)]


def _decoded(text: str, kind: Any) -> Any:
    with malformed_as("the description of the inputs or outputs", msgspec.DecodeError, RecursionError):
        return msgspec.json.decode(text, type=kind)


def _walk(node: _Node, named_tuples: Mapping[str, Any], depth: int) -> Iterator[Path]:
    require(depth <= MAX_DEPTH, "its inputs or outputs are nested too deeply")
    if node.type is None:
        yield ()
        return
    children = node.children_spec
    for key, child in zip(_keys(node.context, len(children), named_tuples), children, strict=True):
        for path in _walk(child, named_tuples, depth + 1):
            yield key, *path


def _keys(context: Any, count: int, named_tuples: Mapping[str, Any]) -> Sequence[str | int]:
    if isinstance(context, str) and context in named_tuples:
        context = named_tuples[context]["field_names"]
    elif isinstance(context, str) and context.startswith("["):
        context = _decoded(context, Any)
    if isinstance(context, list) and context and isinstance(context[0], list):
        # A dataclass lists its fields, and then those that are set to None.
        context = context[0]
    is_keys = isinstance(context, list) and len(context) == count and all(isinstance(k, str | int) for k in context)
    return context if is_keys else range(count)
