"""The zip form of a mobile file, whose bytecode is one more pickle."""

from typing import Annotated, Any

import msgspec

from torchless._core.dtypes import Array
from torchless._core.errors import UnsupportedError
from torchless._formats import script_pickles
from torchless._formats.archive import Archive
from torchless._formats.bytecode import Bytecode, Function, Instruction, Operator, Parameter, require_version
from torchless._formats.source import Int64, typed

_NotEmpty = Annotated[list[Any], msgspec.Meta(min_length=1)]
_Table = list[tuple[str, Any]]
"""The bytecode has pairs of a name and a value where it might have had a dict."""


class _Function(msgspec.Struct, array_like=True):
    name: str
    code: _Table
    schema: _Table = []


class _Operator(msgspec.Struct, array_like=True):
    name: str
    overload: str
    given: Int64 = -1


class _Code(msgspec.Struct):
    instructions: list[tuple[str, Int64, Int64]]
    operators: list[_Operator]
    constants: list[Any]
    types: list[str]


class _Schema(msgspec.Struct):
    arguments: list[_Table]
    returns: tuple[_Table]


class _Parameter(msgspec.Struct):
    name: str
    type: str
    default_value: Any = None


def read(archive: Archive) -> Bytecode:
    weights: list[Array] = []
    version, *functions = typed(script_pickles.load(archive, "bytecode", weights), _NotEmpty, "the bytecode")
    require_version(version if isinstance(version, int) else 3)  # bytecode 3 does not start with its version
    module = script_pickles.module_in(archive, weights)
    by_name = {function.name: function for function in map(_function, functions)}
    return Bytecode(
        by_name, module, weights, script_pickles.operator_version(archive), script_pickles.traced_inputs(archive)
    )


def _function(parts: Any) -> Function:
    pickled = typed(parts, _Function, "a function")
    if not pickled.schema:
        raise UnsupportedError(f"{pickled.name} has no schema; save the model again with PyTorch 1.8 or later")
    code = typed(dict(pickled.code), _Code, pickled.name, strict=False)
    schema = typed(dict(pickled.schema), _Schema, pickled.name)
    *arguments, returned = (
        typed(dict(item), _Parameter, pickled.name) for item in (*schema.arguments, *schema.returns)
    )
    return Function(
        pickled.name,
        [Instruction(*instruction) for instruction in code.instructions],
        [Operator(op.name, op.overload, None if op.given < 0 else op.given) for op in code.operators],
        code.constants,
        code.types,
        [Parameter(argument.name, argument.type, argument.default_value) for argument in arguments],
        returned.type,
    )
