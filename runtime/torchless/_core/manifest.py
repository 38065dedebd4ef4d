"""What the compiler leaves in a cache entry for the engine."""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

import msgspec
import numpy as np

from torchless._core.dtypes import BFLOAT16, DTYPES, FLOAT32, Array, DType, real_dtype
from torchless._core.errors import InvalidStateError, TooLargeError, unavailable
from torchless._core.plugins import Reference
from torchless._core.signature import Bundle, Literal, Signature, Value

MANIFEST = "manifest"
TIMED_OUT = "timed-out"
"""An entry that has this file was compiled without a verdict from its check, and serves only the load that made it."""
FAILURE = "failure"
"""The graph output that has the index of the first check to fail."""


def boundary_dtype(dtype: DType) -> DType:
    """onnxruntime takes no bfloat16 arrays, so they enter and leave a graph as float32, which loses nothing.

    Complex numbers do so as pairs of reals, in one more dimension.
    """
    return FLOAT32 if dtype == BFLOAT16 else real_dtype(dtype)


@contextmanager
def still_cached() -> Iterator[None]:
    """For a loaded module's use of its entry. A pin does not keep a person from deleting that."""
    try:
        yield
    except FileNotFoundError as error:
        raise InvalidStateError("the program's files have been deleted from the cache; load it again") from error
    except OSError as error:
        raise unavailable(error) from error


class Stored(msgspec.Struct, frozen=True):
    """A contiguous tensor in one of the entry's files, or with no file, zeros."""

    dtype: str
    shape: tuple[int, ...]
    file: str | None = None
    offset: int = 0

    def read(self, folder: Path) -> Array:
        if self.file is None:
            return np.zeros(self.shape, DTYPES[self.dtype])
        with still_cached():
            flat = np.fromfile(folder / self.file, DTYPES[self.dtype], math.prod(self.shape), offset=self.offset)
        return flat.reshape(self.shape)


class Span(msgspec.Struct, frozen=True):
    """Consecutive rows of a KV cache."""

    position: str
    """The graph input whose first element is the first row."""
    tokens: int | tuple[str, int]
    """How many there are, or the graph input and the dimension that has that size."""


class Update(msgspec.Struct, frozen=True):
    """Graph outputs that become state: the whole tensor, or its slices at `indices` along `dim`."""

    state: int
    values: str
    indices: str | None = None
    dim: int = 0
    in_place: Span | None = None
    """The rows that a kernel writes itself. `values` is then the whole tensor, in the memory of the graph's input."""


class InputLimits(msgspec.Struct, frozen=True):
    low: float
    high: float
    least_peak: float
    """The largest magnitude must reach this, or the input would fall on only a few levels."""
    by_channel: dict[int, tuple[float, ...]] = {}
    """For an axis whose channels have scales of their own, the largest magnitude of each."""

    def admit(self, array: Array) -> bool:
        if not array.size:
            return False
        low = float(array.min())
        high = float(array.max())
        if not (self.low <= low and high <= self.high and max(high, -low) >= self.least_peak):
            return False
        return all(
            array.ndim > axis and array.shape[axis] == len(limits) and (peaks_along(array, axis) <= limits).all()
            for axis, limits in self.by_channel.items()
        )


def peaks_along(array: Array, axis: int) -> Array:
    """The largest magnitude at each index of the axis."""
    others = tuple(other for other in range(array.ndim) if other != axis)
    return np.asarray(np.maximum(array.max(others).astype(np.float64), -array.min(others).astype(np.float64)))


class Calibrated(msgspec.Struct, frozen=True):
    """The inputs that an int8 graph's fixed scales hold for. It would clip any others, and hide a NaN."""

    limits: dict[int, InputLimits]
    """By the index of each input that is a quantity, and no token or index."""
    float_file: str
    """The graph for a call that is past them."""


class Graph(msgspec.Struct, frozen=True):
    """An ONNX model and how to call it."""

    file: str | None
    """None when there is nothing to compute."""
    inputs: tuple[str | None, ...]
    """The graph's name for each input, or None if the input is frozen. Likewise `outputs`."""
    outputs: tuple[str | None, ...]
    state: dict[str, int] = {}
    """Graph inputs that are fed from state."""
    updates: tuple[Update, ...] = ()
    checks: tuple[str, ...] = ()
    shapes: dict[str, str] = {}
    """For an output that is yet to be reshaped, the output that has its shape. onnxruntime would copy it to do that."""
    declined: str | None = None
    """Why it runs on the CPU provider, when another was asked for."""
    turned_off: tuple[str, ...] = ()
    """Those of onnxruntime's optimisers that it must do without, beyond the ones that are never used."""
    unrepaired_file: str | None = None
    """The graph from before it was steered around the CPU provider's faults, if it had to be."""
    warning: str | None = None
    """For a code segment of a `.ptl`, what its check has to report."""
    is_checked: bool = True
    """False if its check reached no verdict, so that it runs without fusions."""
    timed_out: bool = False
    """For a code segment, that its check reached no verdict, so it should be compiled again when it is next needed."""
    calibrated: Calibrated | None = None

    def admits(self, inputs: Sequence[Value]) -> bool:
        """False for a call that a calibrated graph leaves to float32."""
        if self.calibrated is None:
            return True
        return all(limits.admit(np.asarray(inputs[index])) for index, limits in self.calibrated.limits.items())


class StoredBundle(msgspec.Struct, frozen=True):
    inputs: tuple[Stored | Literal, ...]
    expected: tuple[Stored | Literal, ...] | None

    def read(self, folder: Path) -> Bundle:
        def values(items: tuple[Stored | Literal, ...]) -> list[Value]:
            return [item.read(folder) if isinstance(item, Stored) else item for item in items]

        return Bundle(values(self.inputs), None if self.expected is None else values(self.expected))


class Traits(msgspec.Struct, frozen=True):
    """What has been proven of a graph."""

    batchable: bool = False
    """Each row of every output depends on the same row of the inputs, and on nothing else about the batch."""
    fixed_cost: bool = False
    """The inputs' shapes and scalars settle how long it takes."""
    largest_tensor_bytes: int = 0
    """Among those that it computes with a static shape."""
    only_at_bounds: bool = False
    """It is batchable only for inputs whose other sizes are at their upper bounds."""
    why_not_batchable: str = "it is not compiled to one graph"


class Deviation(msgspec.Struct, frozen=True):
    """How far a reduced precision lay from float32, at the worst of a method's outputs."""

    name: str
    cosine_similarity: float | None
    """Of the float outputs, if it has any, in the worst sample."""
    largest_error: float | None
    share_equal: float | None
    """Of the values of the worst of the other outputs, if it has any."""
    inputs: str
    """`supplied`, `bundled`, `made up`, `generated` by a language model itself, or `none` if nothing was changed."""
    num_samples: int
    num_layers: int | None = None
    """For int8, the products with a constant matrix and the convolutions."""
    float_layers: tuple[dict[str, int | tuple[int, ...]], ...] | None = None
    """Those of them that were kept in float32."""
    centered_similarity: float | None = None
    """The cosine similarity over all samples together, once the offset that float32's values share is taken off."""
    same_top_choice: float | None = None
    """The share of rows in which the largest value kept its place, in the worst of the float outputs."""
    num_calibrated: int = 0
    """The layers whose activations have scales that the samples fixed."""
    why_uncalibrated: str | None = None

    def weakest_measure(self) -> tuple[str, float]:
        """The name and value of the measure that the threshold applies to.

        Integers, such as an argmax, decide only where no float has moved, since near a tie any rounding changes them.
        """
        if self.share_equal is not None and not self.largest_error:
            return "share of equal outputs", self.share_equal
        if self.cosine_similarity is None or self.centered_similarity is None:
            return "cosine similarity", 1.0
        if self.centered_similarity < self.cosine_similarity:
            return "centered cosine similarity", self.centered_similarity
        return "cosine similarity", self.cosine_similarity


class SharedPass(msgspec.Struct, frozen=True):
    """A language model's graph for the tokens of many conversations."""

    graph: Graph
    caches: tuple[tuple[int, int], ...]
    """The number of heads and their width, for each cache of keys or of values."""


class Decoding(msgspec.Struct, frozen=True):
    """How a language model with a cache decodes: in a `shared` pass, or else in turns, for the reason given."""

    context_length: int | None
    shared: SharedPass | None = None
    takes_turns: str | None = None
    can_rewind: bool = False
    """Feeding the method a position again replaces what its state has for that position."""
    perplexity: dict[str, float] | None = None
    """In a reduced precision and in float32, on the text that it was measured on."""


class CompiledMethod(msgspec.Struct, frozen=True):
    signature: Signature
    graph: Graph
    attributes: dict[str, int | Stored] = {}
    """An index into the program's state, or a constant."""
    bundled: tuple[StoredBundle, ...] = ()
    traits: Traits = Traits()
    deviation: Deviation | None = None
    decoding: Decoding | None = None
    whole: Signature | None = None
    """For bytecode, the inputs that `graph` takes. A call with others is compiled again, or is interpreted."""
    why_interpreted: str | None = None
    """For bytecode, why no graph can be made of the whole method."""

    def as_whole(self) -> "CompiledMethod":
        """The method as its graph takes it."""
        return msgspec.structs.replace(self, signature=self.whole, whole=None) if self.whole else self


class Request(msgspec.Struct, frozen=True):
    """What was compiled, so that it can be read again from the entry's copies."""

    data_names: tuple[str, ...]
    model_name: str | None
    methods: tuple[str, ...] | None
    providers: tuple[str, ...]
    precision: str = "float32"
    min_similarity: float | None = None
    plugins: tuple[Reference, ...] = ()

    @property
    def files(self) -> list[str]:
        """The names of the copies: the program's, then each data file's."""
        return ["program", *(f"data-{index}" for index in range(len(self.data_names)))]


class Manifest(msgspec.Struct, frozen=True):
    request: Request
    format: str
    methods: dict[str, CompiledMethod]
    state: tuple[Stored, ...] = ()
    """The start value of each tensor of state."""
    lowered: frozenset[str] = frozenset()
    """For bytecode, those of its operators that have a lowering."""
    stateful: tuple[str, ...] = ()
    """For bytecode, the methods that set an attribute."""

    @property
    def is_interpreted(self) -> bool:
        """Whether the methods are bytecode, and have no graphs until they are called."""
        return self.format in ("ptl", "torchscript")

    def bundled_inputs(self, folder: Path) -> dict[str, list[Bundle]]:
        """The sets of inputs that the program's file carries, for each method that has any."""
        bundled = {name: method.bundled for name, method in self.methods.items() if method.bundled}
        return {name: [bundle.read(folder) for bundle in bundles] for name, bundles in bundled.items()}

    def require_within(self, max_bytes: int | None) -> None:
        state = sum(math.prod(stored.shape) * DTYPES[stored.dtype].itemsize for stored in self.state)
        needed = state + max((method.traits.largest_tensor_bytes for method in self.methods.values()), default=0)
        if max_bytes is not None and needed > max_bytes:
            raise TooLargeError(f"its state and tensors need {needed:,} bytes, and the limit is {max_bytes:,}")

    def write(self, folder: Path) -> None:
        (folder / MANIFEST).write_bytes(msgspec.msgpack.encode(self))

    @classmethod
    def read(cls, folder: Path) -> "Manifest":
        return msgspec.msgpack.decode((folder / MANIFEST).read_bytes(), type=cls)
