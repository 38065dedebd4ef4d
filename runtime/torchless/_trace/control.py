"""ONNX's If and Loop. Checks that fail inside them are passed out as one more result."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

from torchless._core.dtypes import BOOL, INT64
from torchless._core.errors import UnsupportedError
from torchless._trace.builder import NO_FAILURE
from torchless._trace.context import current
from torchless._trace.size import Atom, Size, SymInt
from torchless._trace.tensor import Tensor, as_tensor

Round: TypeAlias = tuple[Tensor | bool, Sequence[Tensor], Sequence[Tensor]]
"""What a loop's body gives: whether to go on, the new carried values, and values to stack."""


def branch(
    condition: Tensor,
    then: Callable[[], Sequence[Tensor]],
    otherwise: Callable[[], Sequence[Tensor]],
    shortcut: bool = False,
) -> list[Tensor]:
    """Runs one of two functions, whose results agree in dtype and rank.

    With `shortcut`, `otherwise` is only a quicker way to what `then` would give, and the node is marked so.
    """
    builder = current()
    graphs = []
    results = []
    messages = len(builder.messages)
    for body in (then, otherwise):
        with builder.nested() as scope:
            results.append([*body(), builder.first_failure()])
            for result in results[-1]:
                builder.output(result)
            graphs.append(scope.graph)
    # Sizes that are equal in both branches were computed outside them.
    types = [(first.dtype, _common_shape(first, second)) for first, second in zip(*results, strict=True)]
    attributes = {"then_branch": graphs[0], "else_branch": graphs[1]}
    *outputs, failure = builder.emit_typed("If", [condition.to(BOOL).reshape([])], attributes, types)
    if shortcut:
        builder.scope.graph[-1].metadata_props["torchless.shortcut"] = "else_branch"
    if len(builder.messages) > messages:
        builder.scope.failures.append(failure)
    return outputs


def loop(
    count: Size | None,
    carried: Sequence[Tensor],
    body: Callable[[Tensor, list[Tensor]], Round],
    condition: Tensor | bool = True,
) -> tuple[list[Tensor], list[Tensor]]:
    """Calls `body(index, carried)` up to `count` times while the condition holds. Returns (carried, stacked).

    A carried value may change its sizes from round to round, but not its rank or dtype.
    """
    builder = current()
    messages = len(builder.messages)
    shapes = [list[Size | None](tensor.shape) for tensor in carried]
    earlier = set(builder.atoms.values())
    while True:
        del builder.messages[messages:]
        with builder.nested() as scope:
            index = builder.input(INT64, [])
            builder.input(BOOL, [])  # the condition
            entering = [builder.input(tensor.dtype, shape) for tensor, shape in zip(carried, shapes, strict=True)]
            builder.input(INT64, [])  # the first failure, which is carried too
            again, leaving, stacked = body(index, entering)
            failure = builder.first_failure()
            again = as_tensor(again, BOOL).reshape([])
            continues = again & failure.eq(NO_FAILURE) if scope.failures else again
            for result in (continues, *leaving, failure, *stacked):
                builder.output(result)
        stable = [
            [size if size == kept else None for size, kept in zip(shape, _common_shape(old, new), strict=True)]
            for shape, old, new in zip(shapes, entering, leaving, strict=True)
        ]
        if stable == shapes:
            break
        shapes = stable

    rounds = count if condition is True and again.data is not None and not scope.failures else None
    types = [(tensor.dtype, shape) for tensor, shape in zip(carried, shapes, strict=True)]
    types.append((INT64, []))
    for row in stacked:
        fixed_sizes = [size if isinstance(size, int) else None for size in row.shape]
        types.append((row.dtype, [rounds, *fixed_sizes]))
    limit = None if count is None else as_tensor(count, INT64)
    inputs = [limit, as_tensor(condition, BOOL).reshape([]), *carried, as_tensor(NO_FAILURE, INT64)]
    results = builder.emit_typed("Loop", inputs, {"body": scope.graph}, types)
    if scope.failures:
        builder.scope.failures.append(results[len(carried)])
    stacks = zip(results[len(carried) + 1 :], stacked, strict=True)
    return results[: len(carried)], [_with_row_sizes(stack, row, earlier) for stack, row in stacks]


def _with_row_sizes(stack: Tensor, row: Tensor, earlier: set[Atom]) -> Tensor:
    """After no rounds, onnxruntime gives 0 for every size that varies. Those known before the loop are put back."""
    sizes = [
        size if isinstance(size, SymInt) and all(map(earlier.issuperset, size.terms)) else found
        for size, found in zip(row.shape, stack.shape[1:], strict=True)
    ]
    return stack.reshape([stack.shape[0], *sizes])


def _common_shape(first: Tensor, second: Tensor) -> list[Size | None]:
    if (first.dtype, first.ndim) != (second.dtype, second.ndim):
        found = " and ".join(f"{tensor.ndim}-d {tensor.dtype}" for tensor in (first, second))
        raise UnsupportedError(f"a value of a branch or a loop must keep its dtype and rank, but is {found}")
    return [a if a == b else None for a, b in zip(first.shape, second.shape, strict=True)]
