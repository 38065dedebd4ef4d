"""`einsum` and other contractions. They become MatMul nodes, whose weights onnxruntime packs, unlike Einsum's."""

import math
import re
from collections import Counter
from collections.abc import Hashable, Sequence
from dataclasses import dataclass

from torchless._core.errors import InvalidProgramError
from torchless._ops.linalg.matmul import matmul
from torchless._ops.pointwise.arithmetic import mul
from torchless._ops.reduction.reductions import sum as total
from torchless._ops.support.promotion import common
from torchless._ops.support.registry import lowers
from torchless._trace import Size, Tensor, arange


@dataclass(frozen=True)
class Term:
    """A tensor with a label for each of its dimensions."""

    tensor: Tensor
    labels: Sequence[Hashable]

    def sizes(self, labels: Sequence[Hashable]) -> list[Size]:
        return [self.tensor.shape[self.labels.index(label)] if label in self.labels else 1 for label in labels]

    def arranged(self, labels: Sequence[Hashable]) -> Tensor:
        """The tensor with its dimensions in this order, and one of size 1 for each label that it lacks."""
        order = [self.labels.index(label) for label in labels if label in self.labels]
        return self.tensor.permute(order).reshape(self.sizes(labels))


@lowers("aten.einsum", promote=common("tensors"))
def einsum(equation: str, tensors: list[Tensor], path: Sequence[int] | None = None) -> Tensor:
    inputs, arrow, output = equation.replace(" ", "").partition("->")
    terms = [Term(tensor, _labels(text, tensor.ndim)) for text, tensor in zip(inputs.split(","), tensors, strict=True)]
    if not arrow:
        used_once = [label for label, count in Counter(inputs).items() if count == 1 and label.isalpha()]
        output = "..." + "".join(sorted(used_once))
    rank = len(output.replace("...", ""))
    if "..." in output:
        ellipsis_labels = {label for term in terms for label in term.labels if isinstance(label, int)}
        rank += len(ellipsis_labels)
    return contract(terms, _labels(output, rank), path)


def contract(terms: Sequence[Term], output: Sequence[Hashable], path: Sequence[int] | None = None) -> Tensor:
    """Multiplies the terms, and sums over every label that is not in `output`. Sizes of 1 broadcast.

    `path` holds the positions of the two terms to multiply at each step, whose product then goes last.
    """
    terms = [_diagonals(term) for term in terms]
    non_singleton = {label for term in terms for label in term.labels if term.sizes([label]) != [1]}
    pending = [_without_broadcasts(term, non_singleton) for term in terms]
    for step in range(len(pending) - 1):
        first, second = sorted(path[2 * step : 2 * step + 2]) if path else (0, 1)
        right = pending.pop(second)
        left = pending.pop(first)
        needed = [*output, *(label for term in pending for label in term.labels)]
        pending.insert(len(pending) if path else 0, _product(left, right, needed))
    return _summed_to(pending[0], output).arranged(output)


def _labels(text: str, rank: int) -> list[Hashable]:
    """Letters label themselves. An ellipsis gives -n to -1, which lines up its dimensions as broadcasting does."""
    before, ellipsis, after = text.partition("...")
    covered = rank - len(before + after)
    if not re.fullmatch("[a-zA-Z]*", before + after) or covered < 0 or (covered and not ellipsis):
        raise InvalidProgramError(f"the subscripts {text!r} do not fit {rank} dimensions")
    return [*before, *range(-covered, 0), *after]


def _diagonals(term: Term) -> Term:
    """Takes the diagonal of each pair of dimensions that share a label."""
    for second, label in enumerate(term.labels):
        first = term.labels.index(label)
        if first != second:
            others = [axis for axis in range(len(term.labels)) if axis not in (first, second)]
            square = term.tensor.permute([*others, first, second])
            side = square.shape[-1]
            diagonal = square.reshape([*square.shape[:-2], side * side]).take(-1, arange(side) * (side + 1))
            return _diagonals(Term(diagonal, [*(term.labels[axis] for axis in others), label]))
    return term


def _without_broadcasts(term: Term, non_singleton: set[Hashable]) -> Term:
    """Drops the dimensions of size 1 whose label has another size in some other term."""
    kept = [label for label in term.labels if label not in non_singleton or term.sizes([label]) != [1]]
    return Term(term.tensor.reshape(term.sizes(kept)), kept)


def _summed_to(term: Term, needed: Sequence[Hashable]) -> Term:
    """Sums over every label that is not `needed`."""
    axes = [axis for axis, label in enumerate(term.labels) if label not in needed]
    return Term(total(term.tensor, axes), [label for label in term.labels if label in needed]) if axes else term


def _product(left: Term, right: Term, needed: Sequence[Hashable]) -> Term:
    """Multiplies two terms, and sums over every label that is not `needed`."""
    left_labels = left.labels
    left = _summed_to(left, [*needed, *right.labels])
    right = _summed_to(right, [*needed, *left_labels])
    inner = [label for label in left.labels if label not in needed]
    if not inner:
        labels = sorted({*left.labels, *right.labels}, key=needed.index)
        return Term(mul(left.arranged(labels), right.arranged(labels)), labels)
    batch = sorted((label for label in left.labels if label in right.labels and label in needed), key=needed.index)
    rows = [label for label in left.labels if label not in right.labels]
    columns = [label for label in right.labels if label not in left.labels]
    if rows and columns and needed.index(columns[0]) < needed.index(rows[0]):  # this saves transposing the result
        left, right = right, left
        rows, columns = columns, rows
    product = matmul(_matrices(left, batch, rows, inner), _matrices(right, batch, inner, columns))
    shape = [*product.shape[:-2], *left.sizes(rows), *right.sizes(columns)]
    return Term(product.reshape(shape), [*batch, *rows, *columns])


def _matrices(term: Term, batch: list[Hashable], rows: list[Hashable], columns: list[Hashable]) -> Tensor:
    shape = [*term.sizes(batch), math.prod(term.sizes(rows)), math.prod(term.sizes(columns))]
    return term.arranged([*batch, *rows, *columns]).reshape(shape)
