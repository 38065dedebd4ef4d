"""The flatbuffer form: https://github.com/pytorch/pytorch/blob/main/torch/csrc/jit/serialization/mobile_bytecode.fbs"""

from typing import Any

from torchless._core.dtypes import QUANTIZED_SCALAR_TYPES, Array, from_scalar_type
from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._formats.bytecode import (
    Bytecode,
    Function,
    Instruction,
    Object,
    Operator,
    Parameter,
    QuantizedWeight,
    Weight,
    require_version,
)
from torchless._formats.flatbuffer import Table
from torchless._formats.limits import MAX_DEPTH, Extent, max_unfolded
from torchless._formats.source import entry, malformed_as, require, strided

IDENTIFIER = b"PTMF"

_OPCODES = """OP OPN LOAD MOVE STOREN STORE DROP DROPR LOADC JF JMP LOOP RET WAIT CALL GUARD TYPECHECK FAIL_GUARD
    PROFILE_OP TAIL_CALL INTERFACE_CALL GET_ATTR SET_ATTR LIST_UNPACK TUPLE_CONSTRUCT NAMED_TUPLE_CONSTRUCT
    LIST_CONSTRUCT DICT_CONSTRUCT CREATE_OBJECT ISINSTANCE TUPLE_SLICE TUPLE_INDEX RAISE_EXCEPTION DICT_INDEX
    UNCHECKED_CAST __IS__ UN_INITIALIZED __ISNOT__ FORMAT DEVICE DTYPE DIM __NOT__ TO_LIST NUM_TO_TENSOR IS_CUDA FORK
    WARN ENTER EXIT AWAITABLE""".split()
_KINDS = """None Int Bool Double Complex Tensor String List Tuple Dict Object IntList DoubleList BoolList Device Enum
    Function""".split()
_NUMBERS = {"Int": "q", "Bool": "?", "Double": "d"}
_CLASS_WITH_FIELDS = 1


def read(data: memoryview) -> Bytecode:
    root = Table.root(data)
    require_version(root.number(0))
    reader = _Reader(root, max_unfolded(len(data)))
    values = [reader.value(index) for index in range(root.number(11) or len(reader.ivalues))]
    module = entry(values, root.number(3), "value")
    if not isinstance(module, Object):
        raise InvalidProgramError("the flatbuffer holds no module")
    functions = {value.name: value for value in values if isinstance(value, Function)}
    return Bytecode(functions, module, reader.weights, root.number(10))


class _Reader:
    """Decodes the file's table of values, to which everything else refers by index."""

    def __init__(self, root: Table, max_size: int) -> None:
        self.ivalues = root.tables(4)
        self._storages = root.tables(6)
        self._classes = root.tables(7)
        self.weights: list[Array] = []
        self._values: dict[int, tuple[Any, Extent]] = {}
        self._max_size = max_size
        self._open: list[Extent] = []

    def value(self, index: int) -> Any:
        if index not in self._values:
            require(len(self._open) <= MAX_DEPTH, "its values are nested too deeply, or one contains itself")
            self._open.append(Extent())
            decoded = self._decode(entry(self.ivalues, index, "value"))
            self._values[index] = decoded, self._open.pop()
        value, extent = self._values[index]
        if self._open:
            self._open[-1].hold([extent], self._max_size)
        return value

    def _values_at(self, table: Table, slot: int) -> list[Any]:
        return [self.value(index) for index in table.numbers(slot)]

    def _decode(self, ivalue: Table) -> Any:
        kind = entry(_KINDS, ivalue.number(0, "B"), "the kind of value")
        if kind == "None":
            return None
        if kind in _NUMBERS:
            return ivalue.boxed(1, _NUMBERS[kind])
        _, table = ivalue.union(0)
        match kind:
            case "String" | "Device":
                return table.string(0)
            case "IntList" | "DoubleList" | "BoolList":
                return table.numbers(0, _NUMBERS[kind.removesuffix("List")])
            case "List":
                return self._values_at(table, 0)
            case "Tuple":
                return tuple(self._values_at(table, 0))
            case "Dict":
                return _dict(self._values_at(table, 0), self._values_at(table, 1))
            case "Enum":
                return self.value(table.number(1))
            case "Tensor":
                return self._tensor(table)
            case "Object":
                return self._object(table)
            case "Function":
                return self._function(table)
        raise UnsupportedError("a flatbuffer file's complex numbers are not read; save the model as a zip")

    def _tensor(self, table: Table | None) -> Weight | QuantizedWeight:
        if table is None:
            raise InvalidProgramError("a quantised tensor has no scales")
        code = table.number(1, "b")
        storage = entry(self._storages, table.number(0), "storage").raw(0)
        dtype = QUANTIZED_SCALAR_TYPES.get(code) or from_scalar_type(code)
        layout = table.numbers(3, "i"), table.numbers(4, "i"), table.number(2, "i")
        self.weights.append(strided(storage, dtype, *layout, "a saved tensor"))
        weight = Weight(len(self.weights) - 1, self.weights[-1])
        scheme = table.table(6)
        if code not in QUANTIZED_SCALAR_TYPES or scheme is None:
            return weight
        if not scheme.has(3):
            return QuantizedWeight(weight, scheme.number(1, "d"), scheme.number(2, "i"))
        return QuantizedWeight(
            weight, self._tensor(scheme.table(3)), self._tensor(scheme.table(4)), scheme.number(5, "i")
        )

    def _object(self, table: Table) -> Object:
        kind = entry(self._classes, table.number(0), "class")
        if kind.number(1, "B") == _CLASS_WITH_FIELDS:
            return Object(kind.string(0), _dict(kind.strings(2), self._values_at(table, 2)))
        return Object(kind.string(0), self.value(table.number(1)))

    def _function(self, table: Table) -> Function:
        schema = table.table(6)
        if schema is None:
            raise InvalidProgramError(f"{table.string(0)} has no schema")
        returned = schema.tables(1)
        require(len(returned) == 1, f"{table.string(0)} does not have one result")
        return Function(
            table.string(0),
            [Instruction(entry(_OPCODES, code, "opcode"), x, n) for code, n, x in table.structs(1, "BxHi")],
            [Operator(op.string(0), op.string(1), op.number(2, "i") if op.has(2) else None) for op in table.tables(2)],
            self._values_at(table, 3),
            table.strings(4),
            [Parameter(p.string(0), p.string(1), self.value(p.number(2))) for p in schema.tables(0)],
            returned[0].string(1),
        )


def _dict(keys: list[Any], values: list[Any]) -> dict[Any, Any]:
    with malformed_as("a dict", TypeError, ValueError):  # a key that cannot be hashed, or one without a value
        return dict(zip(keys, values, strict=True))
