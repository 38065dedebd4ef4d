"""Runs the lowerings over a region that has no mutation left."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from torchless._compiler.fusions import Fuser
from torchless._compiler.lowering.misuse import call_lowering
from torchless._core.dtypes import BOOL, COMPLEXES, FLOAT64, INT64, Array, DType, real_dtype
from torchless._core.errors import Error, InternalError, Missing, OutOfMemoryError, UnsupportedError, internal_error
from torchless._core.manifest import boundary_dtype
from torchless._graph.aliasing import name_of
from torchless._graph.ir import (
    COND,
    LOOP,
    MARK,
    REFUSED,
    Argument,
    Node,
    Region,
    TensorType,
    Value,
    map_values,
    values_in,
)
from torchless._ops import lowering_of
from torchless._ops.complex.rules import as_complex
from torchless._ops.support.numbers import Number, flattened, regrouped
from torchless._trace import Builder, Complex, Size, SymInt, Tensor, as_tensor, branch, check, loop, same_size
from torchless._trace.control import Round

SCALAR_DTYPES: dict[Any, DType] = {bool: BOOL, int: INT64, float: FLOAT64}


def unknown_operators(region: Region) -> list[Missing]:
    used = {node.op for node in region.walk()} - {COND, LOOP, MARK, REFUSED}
    return [Missing("operator", op) for op in sorted(used) if not lowering_of(op)]


class Lowerer:
    """Maps IR values to traced ones. A node that is refused is noted in `missing`, so that one pass finds them all."""

    def __init__(self, builder: Builder, fusions: Collection[str] = ()) -> None:
        self.builder = builder
        self.fuser = Fuser(fusions)
        self.missing: list[Missing] = []
        self.incomplete = False
        self.traced: dict[Value, Any] = {}
        """The traced result for every value, those of nested regions included."""
        self._values: ChainMap[Value, Any] = ChainMap()
        self._sizes: ChainMap[str, Size] = ChainMap()

    def add_input(self, value: Value, name: str, kind: Any = None) -> Any:
        """Makes `value` an input of the graph, of its recorded type unless `kind` is given."""
        typed = Value(value.name, kind or value.type)
        if isinstance(typed.type, TensorType):
            shape = [self._sizes.get(dim) if isinstance(dim, str) else dim for dim in typed.type.shape]
            tensor = self._input(typed.type.dtype, shape, name)
        else:
            tensor = self.builder.input(SCALAR_DTYPES[typed.type], [], name)
        self._bind(value, self._checked(typed, tensor))
        return self._values[value]

    def _input(self, dtype: DType, shape: Sequence[Size | None], name: str) -> Number:
        if dtype in COMPLEXES:
            return Complex.from_pairs(self.builder.input(boundary_dtype(dtype), [*shape, 2], name))
        return self.builder.input(boundary_dtype(dtype), shape, name).to(dtype)

    def _constant(self, data: Array) -> Number:
        return Complex.constant(data) if data.dtype in COMPLEXES else self.builder.constant(data)

    def fix(self, value: Value, constant: Any) -> None:
        """Makes `value` an array or a literal."""
        self._bind(value, self._constant(constant) if isinstance(constant, np.ndarray) else constant)

    def run(self, region: Region) -> None:
        for node in region.nodes:
            self.builder.place = node.instruction.operator.removesuffix(".default")
            self.builder.layer = node.instruction.layer or _stand_in_for_layer(node)
            try:
                self._lower(node)
            except UnavailableError:
                self._stand_in(node)
            except OutOfMemoryError:
                raise
            except InternalError:
                if not self.incomplete:
                    raise
                self._stand_in(node)  # the program is refused anyway, and its stand-ins may have caused this
            except Error as error:
                self.missing.append(Missing("operator", node.op, str(error)))
                self._stand_in(node)
        self.builder.layer = ""
        self.incomplete |= any(v not in self._values and v.data is None for v in values_in(region.outputs))

    def read(self, argument: Argument) -> Any:
        return map_values(argument, self._value)

    def _value(self, value: Value) -> Any:
        if value in self._values:
            return self._values[value]
        if value.data is None:
            raise UnavailableError
        return self._constant(value.data)

    def _lower(self, node: Node) -> None:
        if node.op == MARK:
            return
        if node.op == REFUSED:
            self.missing.append(Missing("feature", "aliasing", node.args[0]))
        lowering = lowering_of(node.op)
        if lowering is None and node.op not in (COND, LOOP):
            raise UnavailableError
        call = node.mapped(self._value)
        if node.op == COND:
            results = self._cond(*call.args)
        elif node.op == LOOP:
            results = self._loop(*call.args)
        elif node.outputs and all(_is_empty(output) for output in node.outputs):
            results = [self._zeros(output) for output in node.outputs]
        else:
            assert lowering is not None
            self.builder.recorded_shapes = [getattr(output.type, "shape", ()) for output in node.outputs]
            result = call_lowering(node.op, lowering, call.args, call.kwargs)
            result = self._fused(result) if isinstance(result, Tensor) else result
            results = as_list(result)
        if len(results) < len(node.outputs):
            raise UnsupportedError(f"gives {len(results)} results, but the file expects {len(node.outputs)}")
        for output, result in zip(node.outputs, results, strict=False):
            if node.casts and isinstance(output.type, TensorType):
                result = _cast(result, output.type.dtype)
                _require_fit(result, output.type)
            self._bind(output, self._checked(output, result))

    def _fused(self, result: Tensor) -> Tensor:
        """A bug in a fusion is logged and leaves the trace incomplete, so that the method is traced again without."""
        try:
            return self.fuser(result)
        except (Error, MemoryError):
            raise
        except Exception as error:
            raise UnsupportedError(str(internal_error("looking for a fusion", error))) from error

    def _bind(self, value: Value, result: Any) -> None:
        self._values[value] = self.traced[value] = result

    def _checked(self, value: Value, result: Any) -> Any:
        """Holds a result to what the file records for `value`: a disagreement would be a wrong answer."""
        if not isinstance(value.type, TensorType):
            if isinstance(result, Tensor) and value.type is not None:
                if result.numel != 1:
                    raise UnsupportedError(f"would give {result.dtype}{list(result.shape)} where the file has a scalar")
                result = result.item() if result.dtype == INT64 else replace(result, weak=True)
            return result
        recorded = value.type
        if (
            not isinstance(result, Tensor | Complex)
            or (result.dtype, result.ndim) != (recorded.dtype, len(recorded.shape))
            or any(
                isinstance(a, int) and isinstance(b, int) and a != b
                for a, b in zip(result.shape, recorded.shape, strict=True)
            )
        ):
            found = f"{result.dtype}{list(result.shape)}" if isinstance(result, Tensor | Complex) else "a scalar"
            raise UnsupportedError(f"would give {found} where the file records {recorded.dtype}{list(recorded.shape)}")
        shape = []
        for size, dim in zip(result.shape, recorded.shape, strict=True):
            known = self._sizes.setdefault(dim, size) if isinstance(dim, str) else dim
            # The file assumes that a varying size is at least 2, so our own arithmetic wins where we have any.
            shape.append(known if known is not None and isinstance(size, SymInt) and size.measured else size)
        return result if tuple(shape) == result.shape else result.with_shape(shape)

    def _zeros(self, value: Value) -> Number:
        if not isinstance(value.type, TensorType):
            raise UnavailableError
        return self._constant(np.zeros(value.type.shape, value.type.dtype))

    def _stand_in(self, node: Node) -> None:
        """Gives the outputs of a refused node their recorded types, so that the nodes after it can still be tried."""
        self.incomplete = True
        for output in node.outputs:
            if output.type is not None:
                self.add_input(output, f"unknown_{id(output)}")

    def _nested(self, region: Region, inputs: Sequence[Number] = ()) -> list[Number]:
        outer_values = self._values
        outer_sizes = self._sizes
        self._values = outer_values.new_child()
        self._sizes = outer_sizes.new_child()
        try:
            for value, tensor in zip(region.inputs, inputs, strict=True):
                self._bind(value, self._checked(value, tensor))
            self.run(region)
            return [to_number(result) for result in self.read(region.outputs)]
        finally:
            self._values = outer_values
            self._sizes = outer_sizes

    def _cond(self, predicate: Any, then: Region, otherwise: Region) -> list[Number]:
        results: list[list[Number]] = []

        def run(region: Region) -> list[Tensor]:
            results.append(self._nested(region))
            return flattened(results[-1])

        tensors = branch(to_tensor(predicate), lambda: run(then), lambda: run(otherwise))
        return regrouped(tensors, results[0])

    def _loop(self, count: Size | None, condition: Any, carried: list[Any], body: Region) -> list[Number]:
        entering = [to_number(value) for value in carried]
        results: list[Number] = []

        def round_(index: Tensor, values: list[Tensor]) -> Round:
            again, *results[:] = self._nested(body, [index, *regrouped(values, entering)])
            return to_tensor(again), flattened(results[: len(carried)]), flattened(results[len(carried) :])

        start = True if condition is None else to_tensor(condition)
        final, stacked = loop(count, flattened(entering), round_, start)
        return regrouped([*final, *stacked], results)


class UnavailableError(Exception):
    """A node cannot be tried, for a reason that is already on record."""


def to_tensor(value: Any) -> Tensor:
    """A tensor as it is, and a scalar as a 0-d tensor that loses nothing."""
    return value if isinstance(value, Tensor) else as_tensor(value, SCALAR_DTYPES.get(type(value), INT64))


def to_number(value: Any) -> Number:
    return value if isinstance(value, Complex) else to_tensor(value)


def _cast(result: Any, dtype: DType) -> Number:
    return as_complex(result, real_dtype(dtype)) if dtype in COMPLEXES else as_tensor(result, dtype)


def _require_fit(result: Number, out: TensorType) -> None:
    """ExecuTorch cannot resize an `out` of fixed shape, and what follows it was exported for that shape alone."""
    for size, fixed in zip(result.shape, out.shape, strict=False):
        if isinstance(size, SymInt) and isinstance(fixed, int):
            check(same_size(size, fixed), f"its result must have the shape {list(out.shape)}")


def as_list(result: Any) -> list[Any]:
    if result is None:
        return []
    return list(result) if isinstance(result, list | tuple) else [result]


def _stand_in_for_layer(node: Node) -> str:
    """A `.pte` has no names of layers, but an operator and the shape of its weight tell most of them apart."""
    shapes = [value.data.shape for value in values_in(node.args[:2]) if value.data is not None and value.data.ndim > 1]
    return f"({name_of(node.op)} {'x'.join(map(str, shapes[0]))})" if shapes else f"({name_of(node.op)})"


def _is_empty(value: Value) -> bool:
    shape = value.type.shape if isinstance(value.type, TensorType) else ()
    return 0 in shape and all(isinstance(size, int) for size in shape)
