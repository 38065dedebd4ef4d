"""What an export demands of its inputs' sizes: ranges, equalities between dimensions, and guards.

They are written as sympy's text and as Python's. Both are parsed with `ast` and looked up in tables.
"""

import ast
import math
import re
from collections.abc import Callable, Mapping, Sequence

from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._core.expressions import CHOICE, FUNCTIONS, Call, Expression, Size, evaluate, extent, sizes_in
from torchless._formats.limits import MAX_DEPTH
from torchless._formats.pt2.schema import Json, text_of
from torchless._formats.pytree import Path
from torchless._formats.source import malformed_as

_OPERATORS: dict[type, str] = {
    ast.Add: "+", ast.Sub: "-", ast.Mult: "*", ast.Div: "/", ast.FloorDiv: "//", ast.Mod: "%", ast.Pow: "**",
    ast.Eq: "==", ast.NotEq: "!=", ast.Lt: "<", ast.LtE: "<=", ast.Gt: ">", ast.GtE: ">=", ast.And: "and", ast.Or: "or",
    ast.BitAnd: "&", ast.BitOr: "|", ast.BitXor: "^", ast.LShift: "<<", ast.RShift: ">>",
}  # fmt: skip
_CALLS = {name: name for name in FUNCTIONS} | {
    "Add": "+", "Mul": "*", "Pow": "**", "PowByNatural": "**", "FloorDiv": "//", "CleanDiv": "//", "Mod": "%",
    "PythonMod": "%", "Rational": "/", "IntTrueDiv": "/", "FloatTrueDiv": "/", "Min": "min", "Max": "max",
    "ceiling": "ceil", "CeilToInt": "ceil", "FloorToInt": "floor", "TruncToInt": "trunc", "RoundToInt": "round",
    "ToFloat": "float", "sym_float": "float", "sym_int": "int", "sym_min": "min", "sym_max": "max", "Abs": "abs",
    "FloatPow": "**", "RoundDecimal": "round", "TruncToFloat": "trunc", "LShift": "<<", "RShift": ">>",
    "BitwiseFn_bitwise_and": "&", "BitwiseFn_bitwise_or": "|", "BitwiseFn_bitwise_xor": "^",
    "Eq": "==", "Equality": "==", "Ne": "!=", "Unequality": "!=", "StrictLessThan": "<", "LessThan": "<=",
    "StrictGreaterThan": ">", "GreaterThan": ">=", "And": "and", "Or": "or", "Not": "not", "sym_not": "not",
    "cast_symbool_to_symint_guardless": "int",
} | {prefix + name: name for name in FUNCTIONS for prefix in ("OpaqueUnaryFn_", "_sym_")}  # fmt: skip
_CONSTANTS = {"true": 1, "false": 0, "inf": math.inf, "oo": math.inf, "int_oo": math.inf}
# How Python's arithmetic says that an expression has no value.
_NO_VALUE = (ArithmeticError, TypeError, ValueError)


class _UnboundError(Exception):
    """The expression has a symbol that no input gives."""


class Constraints:
    """Builds the guards on a method's inputs. `dims` has each varying input size as the file spells it."""

    def __init__(self, dims: Mapping[Size, str], ranges: Mapping[str, Json]) -> None:
        self._ranges = ranges
        self._symbols: dict[str, Expression] = {}
        self.guards: list[Expression] = []
        # A size that is a bare symbol gives that symbol's value directly, so those go first.
        for size, text in sorted(dims.items(), key=lambda item: not _is_symbol(item[1])):
            self._bind(size, text)
        for text, limits in ranges.items():
            try:
                value = _parse(text, self._symbol)
            except _UnboundError:
                continue  # it depends on data, and the graph asserts it
            if (limits["min_val"] or 0) > 2:  # torch traces as if sizes were at least 2, and then admits 0 and 1
                self.guards.append(Call(">=", (value, limits["min_val"])))
            if _is_bound(limits["max_val"]):
                self.guards.append(Call("<=", (value, limits["max_val"])))

    def upper_bound(self, text: str) -> int | None:
        """The largest value that a size's expression can take, or None if it has no known bound."""
        extents: list[tuple[int, int]] = []

        def leaf(node: ast.expr) -> Expression | None:
            name = _symbol_name(node)
            if name is None:
                return None
            if name not in self._ranges or not _is_bound(self._ranges[name]["max_val"]):
                raise _UnboundError
            limits = self._ranges[name]
            extents.append((limits["min_val"] or 0, limits["max_val"]))
            return Size(len(extents) - 1)

        try:
            return int(extent(_parse(text, leaf), lambda size: extents[size.input])[1])
        except (_UnboundError, UnsupportedError, *_NO_VALUE):
            return None

    def add_guards(self, code: Sequence[str], inputs: Mapping[Path, int], frozen: set[int]) -> None:
        """Adds `guards_code`, such as `L['x'].size()[0] % 2 == 0`. `inputs` has the paths that can follow `L`."""
        for text in code:
            if re.search(r"\.(stride|storage_offset|_base)\b", text):
                continue  # about layout, which never changes a value
            guard = _parse(text, lambda node: _source(node, inputs))
            if frozen.isdisjoint(size.input for size in sizes_in(guard)):
                self.guards.append(guard)

    def _bind(self, size: Size, text: str) -> None:
        """Solves a size's expression for its new symbol, if it has one, and guards that the size equals it."""
        unbound = {name for node in ast.walk(_tree(text)) if (name := _symbol_name(node))} - self._symbols.keys()
        if len(unbound) == 1:  # a derived dimension is linear in its root
            (root,) = unbound
            offset = self._at(text, root, 0)
            slope = self._at(text, root, 1) - offset
            shifted = Call("-", (size, offset)) if offset else size
            self._symbols[root] = Call("//", (shifted, slope)) if slope != 1 else shifted
        if len(unbound) > 1:
            raise UnsupportedError(f"an input's size is {text}, and no other input gives its symbols")
        expected = _parse(text, self._symbol)
        if expected != size:
            self.guards.append(Call("==", (size, expected)))

    def _at(self, text: str, root: str, value: int) -> int:
        """Evaluates the expression `text` with `value` for its symbol `root`."""

        def leaf(node: ast.expr) -> Expression | None:
            name = _symbol_name(node)
            if name not in (None, root):
                raise UnsupportedError(f"an input's size is {text}, and no other input gives {root}")
            return None if name is None else value

        expression = _parse(text, leaf)
        with malformed_as(f"the size {text[:80]}", *_NO_VALUE):
            return int(evaluate(expression, lambda _: 0))

    def _symbol(self, node: ast.expr) -> Expression | None:
        name = _symbol_name(node)
        if name is None:
            return None
        if name not in self._symbols:
            raise _UnboundError
        return self._symbols[name]


def is_contiguous(meta: Json) -> bool:
    """Whether a tensor whose sizes depend on data is contiguous, judged with a large number for each symbol."""
    numbers: dict[str, int] = {}

    def leaf(node: ast.expr) -> int | None:
        name = _symbol_name(node)
        if name is None:
            return None
        return numbers.setdefault(name, 720 * (len(numbers) + 7))  # 720 has many divisors

    try:
        sizes, strides = (
            [evaluate(_parse(str(text_of(item)), leaf), lambda _: 0) for item in meta[key]]
            for key in ("sizes", "strides")
        )
    except (UnsupportedError, *_NO_VALUE):
        return False
    return all(size == 1 or strides[axis] == math.prod(sizes[axis + 1 :]) for axis, size in enumerate(sizes))


def _is_bound(limit: float | None) -> bool:
    return limit is not None and limit < 2**63 - 2  # older releases spell "unbounded" as a huge number


def _is_symbol(text: str) -> bool:
    return _symbol_name(_tree(text)) is not None


def _symbol_name(node: ast.AST) -> str | None:
    match node:
        case ast.Call(func=ast.Name(id="Symbol"), args=[ast.Constant(value=str(name))]):
            return name
        case ast.Name(id=name) if re.fullmatch(r"z?[suf]+\d+", name):
            return name
    return None


def _source(node: ast.expr, inputs: Mapping[Path, int]) -> Expression | None:
    """The input or input size that part of a guard names, such as `L['x'].size()[0]`, or None if it names none."""
    axis = None
    match node:
        case ast.Subscript(ast.Call(ast.Attribute(owner, "size")), ast.Constant(value=int(position))):
            node = owner
            axis = position
        case ast.Subscript() | ast.Attribute():
            pass
        case _:
            return None
    path: list[str | int] = []
    while isinstance(node, ast.Subscript | ast.Attribute):
        match node:
            case ast.Attribute(attr=key) | ast.Subscript(slice=ast.Constant(value=str(key) | int(key))):
                path.insert(0, key)
            case ast.Subscript(slice=ast.UnaryOp(ast.USub(), ast.Constant(value=int(number)))):
                path.insert(0, -number)
            case _:
                return None
        node = node.value
    index = inputs.get(tuple(path), inputs.get(tuple(path[1:])))  # the first key may be the name of `**kwargs`
    return None if index is None else Size(index, axis)


def _tree(text: str) -> ast.expr:
    try:
        tree = ast.parse(text, mode="eval").body
    except (SyntaxError, ValueError, RecursionError, MemoryError) as error:  # MemoryError: the parser's stack is full
        raise InvalidProgramError(f"{text[:80]!r} is not an expression, or is nested too deeply") from error
    level: list[ast.AST] = [tree]
    for _ in range(MAX_DEPTH):
        level = [child for node in level for child in ast.iter_child_nodes(node)]
        if not level:
            return tree
    raise InvalidProgramError(f"the expression {text[:80]!r} is nested more than {MAX_DEPTH} deep")


def _parse(text: str, leaf: Callable[[ast.expr], Expression | None]) -> Expression:
    """Parses an expression. `leaf` is asked about each node first, and gives its value if it is a variable."""

    def read(node: ast.expr) -> Expression:
        found = leaf(node)
        if found is not None:
            return found
        match node:
            case ast.Constant(value=int() | float() as number):
                return +number
            case ast.Name(id=name) | ast.Attribute(attr=name) if name in _CONSTANTS:
                return _CONSTANTS[name]
            case ast.Call(func=ast.Name(id="Integer" | "Identity"), args=[operand]):
                return read(operand)
            case ast.Call(func=ast.Name(id="Float"), args=[ast.Constant(value=str(digits))]):
                with malformed_as(f"the expression {text[:80]}", ValueError):
                    return float(digits)
            case ast.IfExp(condition, chosen, otherwise):
                return Call(CHOICE, (read(condition), read(chosen), read(otherwise)))
            case ast.Call(ast.Name(id="Where" | "ITE") | ast.Attribute(attr="sym_ite"), [_, _, _] as operands):
                return Call(CHOICE, tuple(map(read, operands)))
            case ast.Call(ast.Name(id="Piecewise"), pieces) if 0 < len(pieces) < MAX_DEPTH:
                return piecewise(pieces)
            case ast.UnaryOp(ast.USub(), operand):
                value = read(operand)
                return -value if isinstance(value, int | float) else Call("*", (-1, value))
            case ast.UnaryOp(ast.Not() | ast.Invert(), operand):  # sympy writes "not" as ~
                return Call("not", (read(operand),))
            case ast.BinOp(left, op, right) if type(op) in _OPERATORS:
                return Call(_OPERATORS[type(op)], (read(left), read(right)))
            case ast.BoolOp(op, operands):
                return Call(_OPERATORS[type(op)], tuple(map(read, operands)))
            case ast.Compare(left, ops, rights) if all(type(op) in _OPERATORS for op in ops):
                links = zip(ops, [left, *rights], rights, strict=False)
                calls = tuple(Call(_OPERATORS[type(op)], (read(a), read(b))) for op, a, b in links)
                return calls[0] if len(calls) == 1 else Call("and", calls)
            case ast.Call(ast.Name(id=name) | ast.Attribute(attr=name), operands) if name in _CALLS and operands:
                return Call(_CALLS[name], tuple(map(read, operands)))
        raise UnsupportedError(f"cannot check the export's condition `{text[:200]}`")

    def piecewise(pieces: Sequence[ast.expr]) -> Expression:
        match pieces:
            case [ast.Tuple([value, condition]) | ast.Call(ast.Name(id="ExprCondPair"), [value, condition]), *rest]:
                return Call(CHOICE, (read(condition), read(value), piecewise(rest))) if rest else read(value)
        raise InvalidProgramError(f"{text[:80]!r} has a piece that is not a value and a condition")

    return read(_tree(text))
