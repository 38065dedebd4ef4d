"""PyTorch's lite interpreter: a stack machine, with registers for values that are used more than once.

An instruction is an opcode and two operands, which are called `x` and `n` here as they are in PyTorch.
"""

import re
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, NoReturn, TypeAlias

from torchless._core.errors import InvalidArgumentError
from torchless._formats.annotations import Annotation, parse
from torchless._formats.bytecode import Bytecode, Function, Instruction, Operator
from torchless._script.call import CallContext, OperatorError
from torchless._script.operators import Linked, link
from torchless._script.scalars import require_room, widened
from torchless._script.values import ScriptObject, Several, Tensor

Relink: TypeAlias = Callable[[Operator, Linked], Linked]

_MAX_DEPTH = 64

# From bytecode 8 on, common operators have opcodes of their own.
_OPERATORS = {
    "TUPLE_INDEX": Operator("prim::TupleIndex", "", 2),
    "DICT_INDEX": Operator("aten::__getitem__", "Dict", 2),
    "RAISE_EXCEPTION": Operator("prim::RaiseException", "", 2),
    "UNCHECKED_CAST": Operator("prim::unchecked_cast", "", 1),
    "UN_INITIALIZED": Operator("prim::Uninitialized", "", 0),
    "__IS__": Operator("aten::__is__", "", 2),
    "__ISNOT__": Operator("aten::__isnot__", "", 2),
    "__NOT__": Operator("aten::__not__", "", 1),
    "DEVICE": Operator("prim::device", "", 1),
    "DTYPE": Operator("prim::dtype", "", 1),
    "DIM": Operator("aten::dim", "", 1),
    "TO_LIST": Operator("prim::tolist", "", 3),
    "NUM_TO_TENSOR": Operator("prim::NumToTensor", "", 1),
    "IS_CUDA": Operator("prim::is_cuda", "", 1),
    "WARN": Operator("aten::warn", "", 2),
}
_CONTROL = frozenset("LOAD MOVE STORE STOREN DROP DROPR LOADC GET_ATTR JF JMP LOOP RET INTERFACE_CALL".split())
_STRUCTURAL = frozenset(
    """SET_ATTR LIST_CONSTRUCT LIST_UNPACK TUPLE_CONSTRUCT NAMED_TUPLE_CONSTRUCT TUPLE_SLICE DICT_CONSTRUCT
    CREATE_OBJECT ISINSTANCE""".split()
)
_CLASSES: dict[str, Any] = {
    "Tensor": Tensor,
    "float": float,
    "bool": bool,
    "str": str,
    "NoneType": type(None),
    "None": type(None),
    "List": list,
    "Tuple": tuple,
    "Dict": dict,
    "Any": object,
    "Device": str,
    "complex": complex,
    "number": int | float,
    "Scalar": int | float,
}


class Interpreter:
    """Runs a file's functions, whose operators it links to their implementations. It holds no module's state."""

    def __init__(self, bytecode: Bytecode, lowered: Collection[str], relink: Relink | None = None) -> None:
        """`relink` may put another implementation in the place of each."""
        self._relink = relink
        self.functions = bytecode.functions
        self._bytecode = bytecode
        self._lowered = lowered
        self._linked: dict[Operator, Linked | None] = {}
        self._code = {
            name: [self._link(function, instruction) for instruction in function.instructions]
            for name, function in self.functions.items()
        }

    def unsupported(self, function: Function) -> dict[int, str]:
        """The operators that nothing carries out, by the instruction that uses them."""
        return {index: x for index, (opcode, x, _) in enumerate(self._code[function.name]) if opcode == "UNSUPPORTED"}

    def run(
        self, call: CallContext, constants: Mapping[str, list[Any]], name: str, stack: list[Any], depth: int = 0
    ) -> Any:
        """Runs the function `name` on the arguments in `stack`, and returns its result."""
        if depth > _MAX_DEPTH:
            raise InvalidArgumentError(f"methods call one another more than {_MAX_DEPTH} deep", "OutOfResources")
        code = self._code[name]
        own_constants = constants[name]
        position = 0
        registers: dict[int, Any] = {}
        x: Any = None
        call.spend(len(code))
        try:
            while True:
                opcode, x, n = code[position]
                position += 1
                if opcode == "LOADC":
                    stack.append(own_constants[x])
                elif opcode == "OP":
                    _operate(call, x, n, stack)
                elif opcode == "MOVE":
                    stack.append(registers.pop(x))
                elif opcode == "LOAD":
                    stack.append(registers[x])
                elif opcode == "STORE":
                    registers[x] = stack.pop()
                elif opcode == "GET_ATTR":
                    stack[-1] = stack[-1].slots[x]
                elif opcode == "DROPR":
                    registers.pop(x, None)
                elif opcode == "STOREN":
                    registers.update(enumerate(_pop(stack, n), x))
                elif opcode == "DROP":
                    stack.pop()
                elif opcode in ("JF", "JMP", "LOOP"):
                    if _jumps(opcode, n, stack):
                        position += x - 1
                        if x <= 0:
                            call.spend(1 - x)
                elif opcode == "RET":
                    (result,) = stack
                    return result
                elif opcode == "INTERFACE_CALL":
                    method = f"{stack[-n].type}.{own_constants[x]}"
                    stack.append(self.run(call, constants, method, _pop(stack, n), depth + 1))
                elif opcode == "UNSUPPORTED":
                    raise InvalidArgumentError(f"it reached {x}, which is not supported", "OperatorMissing")
                else:
                    _structure(call, opcode, x, n, self.functions[name].types, stack)
        except OperatorError as error:
            raise InvalidArgumentError(f"{x.name}: {error}", error.code) from error
        except (TypeError, ValueError, LookupError, AttributeError, ArithmeticError, RecursionError) as error:
            # TorchScript's operators on lists, dicts and numbers are Python's here, so these are the model's errors.
            _fail(x.name if isinstance(x, Linked) else f"instruction {position - 1}", error)

    def _link(self, function: Function, instruction: Instruction) -> tuple[str, Any, int]:
        opcode, x, n = instruction
        if opcode in _CONTROL | _STRUCTURAL:
            return opcode, x, n
        if opcode == "FORMAT":
            operator = Operator("aten::format", "", x)
        elif opcode in ("OP", "OPN"):
            operator = function.operators[x]
        elif opcode in _OPERATORS:
            operator = _OPERATORS[opcode]
        else:
            return "UNSUPPORTED", f"the instruction {opcode}", 0
        if operator not in self._linked:
            found = link(operator, self._bytecode, self._lowered)
            self._linked[operator] = self._relink(operator, found) if found and self._relink else found
        linked = self._linked[operator]
        if linked is None:
            return "UNSUPPORTED", str(operator), 0
        if linked.name == "prim::RaiseException" and operator.given is None:
            return "OP", linked, -1
        return "OP", linked, n if opcode == "OPN" else linked.arity


def _fail(place: str, error: Exception) -> NoReturn:
    if place == "prim::RaiseException":
        raise InvalidArgumentError(f"the model raised {widened(str(error))[:2000]}") from error
    kind = "" if isinstance(error, TypeError | ValueError) else f"{type(error).__name__}: "
    raise InvalidArgumentError(f"{place}: {kind}{str(error)[:500]}") from error


def _pop(stack: list[Any], count: int) -> list[Any]:
    if not 0 <= count <= len(stack):
        raise ValueError(f"it needs {count} values, and the stack has {len(stack)}")
    items = stack[len(stack) - count :]
    del stack[len(stack) - count :]
    return items


def _operate(call: CallContext, operator: Linked, count: int, stack: list[Any]) -> None:
    if count < 0:  # RaiseException gained an argument, the exception's class, and an old file may have either form
        count = 2 if stack[-1] is None or re.fullmatch(r"\w+(\.\w+)+", stack[-1]) else 1
    result = operator.function(call, *_pop(stack, count))
    if type(result) is Several:
        stack.extend(result)
    else:
        stack.append(result)


def _jumps(opcode: str, count: int, stack: list[Any]) -> bool:
    """Whether a JMP, JF or LOOP instruction takes its jump. LOOP jumps out of the loop."""
    if opcode == "JF":
        return not stack.pop()
    if opcode == "LOOP":
        return not _next_iteration(stack, count)
    return True


def _next_iteration(stack: list[Any], count: int) -> bool:
    """Starts a loop's next iteration, or returns False if there is none.

    The top of the stack has the index, its limit, the condition, and then the values that the loop carries.
    """
    base = len(stack) - count - 1
    index, limit, condition = stack[base : base + 3]
    if index < limit and condition:
        stack[base] = index + 1
        stack[base + 2] = index
        return True
    del stack[base : base + 3]
    return False


def _structure(call: CallContext, opcode: str, x: int, n: int, types: Sequence[str], stack: list[Any]) -> None:
    """Runs an instruction that builds, takes apart or tests a container or an object."""
    match opcode:
        case "LIST_CONSTRUCT":
            stack.append(_pop(stack, n))
        case "TUPLE_CONSTRUCT" | "NAMED_TUPLE_CONSTRUCT":
            stack.append(_tuple(_pop(stack, x if opcode == "TUPLE_CONSTRUCT" else n)))
        case "DICT_CONSTRUCT":
            items = _pop(stack, n)
            stack.append(dict(zip(items[::2], items[1::2], strict=True)))
        case "LIST_UNPACK":
            if len(stack[-1]) != x:
                raise ValueError(f"expected {x} values to unpack, got {len(stack[-1])}")
            stack.extend(stack.pop())
        case "TUPLE_SLICE":
            stack[-1] = stack[-1][x : x + n]
        case "CREATE_OBJECT":
            stack.append(ScriptObject(types[x]))
        case "ISINSTANCE":
            stack[-1] = any(_is_instance(stack[-1], parse(text)) for text in types[x : x + n])
        case "SET_ATTR":
            instance, value = _pop(stack, 2)
            call.require_own(instance)
            call.spend(max(x - len(instance.slots), 0))
            instance.slots += [None] * (x + 1 - len(instance.slots))
            instance.slots[x] = value


def _tuple(items: list[Any]) -> tuple[Any, ...]:
    """Builds a tuple, unless it is nested so deeply that hashing it would crash Python."""
    level = items
    for _ in range(_MAX_DEPTH):
        level = [inner for item in level if type(item) is tuple for inner in item]
        if not level:
            return tuple(items)
        require_room(len(level))
    raise ValueError(f"tuples are nested more than {_MAX_DEPTH} deep")


def _is_instance(value: Any, kind: Annotation) -> bool:
    if kind.name in ("Optional", "Union"):
        return (value is None and kind.name == "Optional") or any(_is_instance(value, item) for item in kind.items)
    if kind.name == "int":
        return type(value) is int
    if not isinstance(value, _CLASSES.get(kind.name, ScriptObject)):
        return False
    if isinstance(value, tuple) and kind.items:
        return len(value) == len(kind.items) and all(map(_is_instance, value, kind.items))
    if isinstance(value, list | dict) and kind.items and value:
        first = next(iter(value.items())) if isinstance(value, dict) else value[:1]
        return all(map(_is_instance, first, kind.items))
    return not isinstance(value, ScriptObject) or kind.name in ("Any", value.type)
