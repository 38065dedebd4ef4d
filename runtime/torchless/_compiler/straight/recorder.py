"""Takes the place of the interpreter's `CallContext`, and writes down each operator as a node of the IR."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from torchless._compiler.lowering.lowerer import Lowerer, as_list, to_number
from torchless._compiler.lowering.misuse import call_lowering
from torchless._compiler.straight.assumptions import Assumptions
from torchless._compiler.straight.conditions import Conditions
from torchless._compiler.straight.symbols import NotStraightError, SizeTensor, Symbol, SymbolicTensor
from torchless._core.dtypes import INT64, scalar_type
from torchless._formats.bytecode import Bytecode
from torchless._graph import aliasing
from torchless._graph.ir import Argument, Instruction, Node, TensorType, Value, values_in
from torchless._ops import lowering_of
from torchless._script.call import CallContext
from torchless._script.values import Tensor, Varying
from torchless._trace import Builder, Size, SymInt

_MAX_NODES = 50_000


class Recorder:
    """Each operator is also lowered as it comes, into a graph that is thrown away, to learn its results' types."""

    def __init__(
        self,
        builder: Builder,
        call: CallContext,
        bytecode: Bytecode,
        assumptions: Assumptions,
        owners: Mapping[Tensor, str],
    ) -> None:
        """An operator that takes a weight is taken to be in the layer that `owners` gives for it."""
        self._owners = owners
        self._layers: dict[Value, str] = {}
        self.concrete = call
        """It does the arithmetic on sizes that are fixed."""
        self.bytecode = bytecode
        self.nodes: list[Node] = []
        self._lowerer = Lowerer(builder)
        self._weights: dict[int, Value] = {}
        self._symbols: dict[SymInt, Symbol] = {}
        self._names: dict[Size, str] = {}
        self.inputs = []
        for index, example in enumerate(assumptions.examples):
            dims = assumptions.shape(index)
            value = Value(f"input_{index}", TensorType(example.dtype, dims))
            traced = self._lowerer.add_input(value, value.name)
            self._names |= {size: dim for size, dim in zip(traced.shape, dims, strict=True) if isinstance(dim, str)}
            self.inputs.append(SymbolicTensor(value, traced, self.integer))
        self._conditions = Conditions(assumptions, dict(self._names), self._assert)

    def spend(self, steps: int) -> None:
        self.concrete.spend(steps)

    def require_own(self, container: object) -> None:
        self.concrete.require_own(container)

    def __call__(self, op: str, *args: Any) -> SymbolicTensor:
        return self.compute(op, args)[0]

    def compute(self, op: str, args: Sequence[Any]) -> list[SymbolicTensor]:
        """Records any operator that has a lowering and gives tensors."""
        in_place = aliasing.functional_form(op)
        functional = in_place[0] if in_place else op
        if in_place and (
            not isinstance(args[0], SymbolicTensor) or aliasing.name_of(functional) in aliasing.RESTRIDING
        ):
            raise NotStraightError(f"{op} changes the module's state, or a tensor's shape")
        given = [self.symbolic(argument) for argument in args]
        lowering = lowering_of(functional)
        if lowering is None:
            raise NotStraightError(f"it uses {op}, which is not supported")
        self._conditions.before(functional, lowering, lowering.bind(given, {}), is_in_place=bool(in_place))
        found = call_lowering(functional, lowering, [self._traced(argument) for argument in given], {})
        results = as_list(found)
        if in_place:
            self._add(op, given, [])
            return [given[0]]
        tensors = [self._tensor(self._conditions.with_known_sizes(to_number(result))) for result in results]
        self._add(op, given, [tensor.value for tensor in tensors])
        self._conditions.after(functional, given, tensors)
        return tensors

    def integer(self, op: str, args: list[Any], formula: Size) -> int | Symbol:
        """Records an operator that gives an integer, unless that is fixed or has been recorded before."""
        if isinstance(formula, int):
            return formula
        if formula not in self._symbols:
            self._symbols[formula] = Symbol(Value("size", int), formula, self.integer)
            self._add(op, args, [self._symbols[formula].value])
        return self._symbols[formula]

    def argument(self, given: Any) -> Argument:
        """The interpreter's value as the IR has it."""
        given = self.symbolic(given)
        if isinstance(given, list):
            return [self.argument(item) for item in given]
        return given.value if isinstance(given, SymbolicTensor | Symbol) else given

    def _assert(self, comparison: str, first: int | Symbol, second: int | Symbol) -> None:
        holds = Value("holds", bool)
        self._add(f"python.{comparison}.default", [first, second], [holds])
        self._add("aten._assert_scalar.default", [holds, "the sizes are not as the graph takes them to be"], [])

    def _add(self, op: str, args: Sequence[Any], outputs: list[Value]) -> None:
        if len(self.nodes) > _MAX_NODES:
            raise NotStraightError(f"it has more than {_MAX_NODES:,} operators")
        arguments = self.argument(list(args))
        layer = next(filter(None, map(self._layers.get, values_in(arguments))), "")
        self.nodes.append(Node(op, arguments, {}, outputs, Instruction(len(self.nodes), op, layer)))

    def _tensor(self, traced: Any) -> SymbolicTensor:
        dims = (size if isinstance(size, int) else self._names.get(size, size.name) for size in traced.shape)
        return SymbolicTensor(Value("tensor", TensorType(traced.dtype, tuple(dims))), traced, self.integer)

    def symbolic(self, given: Any) -> Any:
        """An argument with each of its tensors as a SymbolicTensor."""
        if isinstance(given, list | tuple):
            return [self.symbolic(item) for item in given]
        if isinstance(given, SizeTensor):
            return self("aten.scalar_tensor.default", given.size, scalar_type(INT64))
        if isinstance(given, Tensor):
            return self._constant(given)
        if not isinstance(given, SymbolicTensor | Symbol | Value | int | float | complex | str | None):
            raise NotStraightError(f"an operator takes a {type(given).__name__}")
        return float(given) if isinstance(given, Varying) else given

    def _constant(self, tensor: Tensor) -> SymbolicTensor:
        if tensor.quantization:
            raise NotStraightError("it has quantised tensors")
        index = None if tensor.recipe else tensor.memory.weight
        if index is None:
            value = Value.constant("constant", np.array(self.concrete.read(tensor)[0]))
        else:  # this is a view of the entry's copy of the file, where the weight can then stay
            value = self._weights.setdefault(index, Value.constant(f"weight {index}", self.bytecode.weights[index]))
        self._layers[value] = self._owners.get(tensor, "")
        return SymbolicTensor(value, self._lowerer.read(value), self.integer)

    def _traced(self, given: Any) -> Any:
        if isinstance(given, list):
            return [self._traced(item) for item in given]
        if isinstance(given, Symbol):
            return given.size
        return given.traced if isinstance(given, SymbolicTensor) else given
