"""What a graph takes for granted about the sizes of its inputs: which are fixed, and which are equal."""

from collections.abc import Sequence
from typing import NamedTuple

from torchless._core.dtypes import DType
from torchless._core.expressions import Call, Expression, Size
from torchless._core.signature import Spec
from torchless._graph.ir import Dim


class Example(NamedTuple):
    """The type of one input."""

    dtype: DType
    shape: tuple[int, ...]
    is_guess: bool = False
    """Its sizes are only plausible, and give way to those that the weights call for."""


class RevisedError(Exception):
    """The assumptions have changed, and recording must start again."""


class Assumptions:
    """At first every size varies. Inputs share their batch, and integer inputs of one shape share all their sizes."""

    def __init__(self, examples: Sequence[Example]) -> None:
        self.examples = examples
        self._is_guess = any(example.is_guess for example in examples)
        self.dims: dict[Size, Dim] = {}
        """Each size of the inputs, as a number or as a name that equal sizes share."""
        for index, example in enumerate(examples):
            for axis, size in enumerate(example.shape):
                first = next(other for other, each in enumerate(examples) if _shares(each, example, axis, size))
                self.dims[Size(index, axis)] = f"input_{first}_{axis}"

    def shape(self, index: int) -> tuple[Dim, ...]:
        return tuple(dim for place, dim in self.dims.items() if place.input == index)

    def equate(self, name: str, other: Dim, unless_guessed: bool = False) -> None:
        """Fixes `name` at a number or ties it to another name, and raises RevisedError, if the examples agree."""
        if (self._is_guess and not unless_guessed) or self._example_size(name) == self._example_size(other):
            self.dims = {place: other if dim == name else dim for place, dim in self.dims.items()}
            raise RevisedError

    def fix_all_but_the_batch(self) -> bool:
        """Returns whether that changes anything. Some lowerings need their sizes fixed."""
        batches = {dim for place, dim in self.dims.items() if place.axis == 0}
        fixed = {place: dim if dim in batches else self._example_size(dim) for place, dim in self.dims.items()}
        is_new = fixed != self.dims and not self._is_guess
        self.dims = fixed
        return is_new

    def specs(self, names: Sequence[str]) -> tuple[Spec, ...]:
        specs = []
        for index, (name, example) in enumerate(zip(names, self.examples, strict=True)):
            dims = self.shape(index)
            shape = tuple(dim if isinstance(dim, int) else -1 for dim in dims)
            most = tuple(dim if isinstance(dim, int) else None for dim in dims)
            specs.append(Spec(name, "Tensor", example.dtype.name, shape, most, tuple(map(self._example_size, dims))))
        return tuple(specs)

    def guards(self) -> tuple[Expression, ...]:
        firsts: dict[Dim, Size] = {}
        pairs = [(firsts.setdefault(dim, place), place) for place, dim in self.dims.items() if isinstance(dim, str)]
        return tuple(Call("==", (place, first)) for first, place in pairs if first != place)

    def _example_size(self, dim: Dim) -> int:
        if isinstance(dim, int):
            return dim
        place = next(place for place, each in self.dims.items() if each == dim)
        return self.examples[place.input].shape[place.axis or 0]


def _shares(earlier: Example, example: Example, axis: int, size: int) -> bool:
    if earlier is example or (axis == 0 and earlier.shape[:1] == (size,)):
        return True
    return earlier.shape == example.shape and earlier.dtype.kind in "biu" and example.dtype.kind in "biu"
