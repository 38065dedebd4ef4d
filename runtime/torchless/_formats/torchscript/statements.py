"""Compiles a function's statements. Calls are inlined, as they are in a mobile file.

`torch.jit.save` prints a small part of the language: a function returns only at its end, a loop has no `break`, and
a variable is assigned again only where branches meet or a loop goes round.
"""

import ast
from collections.abc import Callable, Sequence
from typing import Any

from torchless._core.errors import InvalidProgramError
from torchless._formats.annotations import Annotation
from torchless._formats.bytecode import Function, Parameter
from torchless._formats.source import entry, require
from torchless._formats.torchscript import types
from torchless._formats.torchscript.code import Code
from torchless._formats.torchscript.expressions import Scope, spelled
from torchless._formats.torchscript.library import Library, dotted, literal, refuse

_MAX_DEPTH = 64


def compile_function(library: Library, name: str) -> Function:
    """`name` is a method's, with that of its class in front."""
    owner, _, method = name.rpartition(".")
    definition = library.class_named(owner).methods[method]
    given = definition.args
    require(given.args, f"{name[:200]} has no parameters")
    kinds = [Annotation(owner), *(library.type_of(parameter.annotation) for parameter in given.args[1:])]
    defaults = [*[None] * (len(kinds) - len(given.defaults)), *(_default(library, node) for node in given.defaults)]
    code = Code(library)
    try:
        returns = _Body(code, depth=0).run(definition, kinds)
    except RecursionError as error:
        raise InvalidProgramError(f"the source of {name[:200]} is nested too deeply") from error
    code.emit("RET")
    parameters = [
        Parameter(parameter.arg, spelled(kind), default)
        for parameter, kind, default in zip(given.args, kinds, defaults, strict=True)
    ]
    return Function(name, code.finished(), [*code.operators], code.constants, code.types, parameters, spelled(returns))


def _default(library: Library, node: ast.expr) -> Any:
    match node:
        case ast.List(elts=items):
            return [_default(library, item) for item in items]
        case ast.Tuple(elts=items):
            return tuple(_default(library, item) for item in items)
        case ast.Dict(keys=keys, values=values):
            return {literal(key): _default(library, value) for key, value in zip(keys, values, strict=True) if key}
        case (
            ast.Call(func=ast.Name(id="annotate"), args=[_, value])
            | ast.Call(func=ast.Attribute(attr="device"), args=[value])
        ):
            return _default(library, value)
        case ast.Call(args=items):  # a named tuple
            return tuple(_default(library, item) for item in items)
        case ast.Attribute(value=ast.Name(id="CONSTANTS"), attr=number) if number[1:].isdecimal():
            return entry(library.constants, int(number[1:20]), "constant")
        case ast.Attribute(value=enum, attr=member):
            return library.class_named(dotted(enum) or "").members.get(member)
    return refuse(node) if literal(node) is ... else literal(node)


class _Body:
    """One call of a function."""

    def __init__(self, code: Code, depth: int) -> None:
        require(depth <= _MAX_DEPTH, f"its functions call one another more than {_MAX_DEPTH} deep")
        self._code = code
        self._depth = depth
        self._scope = Scope(code, self._inline)
        self._closures: set[str] = set()

    def run(self, definition: ast.FunctionDef, given: Sequence[Annotation]) -> Annotation:
        """Takes the arguments from the stack, and leaves the result there."""
        library = self._code.library
        parameters = definition.args.args
        require(len(given) == len(parameters), f"{definition.name[:200]} is given the wrong number of arguments")
        for parameter, kind in reversed(list(zip(parameters, given, strict=True))):
            declared = library.type_of(parameter.annotation) if parameter.annotation else kind
            self._scope.variables[parameter.arg] = self._code.new_variable(declared)
        *statements, last = definition.body
        if not isinstance(last, ast.Return) or last.value is None:
            refuse(last)
        self._block(statements)
        result = self._scope.expression(last.value)
        return library.type_of(definition.returns) if definition.returns else result

    def _inline(self, definition: ast.FunctionDef, given: Sequence[Annotation]) -> Annotation:
        return _Body(self._code, self._depth + 1).run(definition, given)

    def _block(self, statements: Sequence[ast.stmt]) -> None:
        for statement in statements:
            self._statement(statement)

    def _statement(self, node: ast.stmt) -> None:
        code = self._code
        scope = self._scope
        match node:
            case ast.Pass():
                pass
            case ast.Expr(value=value):
                scope.expression(value)
                code.emit("DROP")
            case ast.Assign(targets=[target], value=value):
                self._assignment(target, value)
            case ast.AnnAssign(target=ast.Name() as target, annotation=annotation, value=ast.expr() as value):
                scope.expression(value)
                self._store(target, code.library.type_of(annotation))
            case ast.If():
                self._branches(node.test, lambda: self._block(node.body), lambda: self._block(node.orelse))
            case ast.While(orelse=[]):
                self._loop(lambda: scope.expression(node.test), lambda: self._block(node.body))
            case ast.For(iter=ast.Call(func=ast.Name(id="range"), args=[count]), orelse=[]):
                self._for(node, count)
            case ast.With(items=[item]):
                self._with(item, node.body)
            case ast.FunctionDef():
                scope.functions[node.name] = node
            case _:
                refuse(node)

    def _assignment(self, target: ast.expr, value: ast.expr) -> None:
        scope = self._scope
        name = dotted(value) or ""
        function = self._code.library.definition(name) if name.startswith("__torch__.") else None
        match target, value:
            case ast.Name(), _ if isinstance(function, ast.FunctionDef):
                scope.functions[target.id] = function
            case _, ast.Call(func=ast.Name(id="fork"), args=[ast.Name(id=forked)]) if forked in scope.functions:
                closure = _Body(self._code, self._depth + 1)
                closure._scope.variables.update(scope.variables)
                closure._scope.functions.update(scope.functions)
                self._store(target, closure.run(scope.functions[forked], []))
            case ast.Attribute(), _:
                owner = scope.expression(target.value)
                scope.expression(value)
                if owner != types.UNKNOWN:
                    self._code.emit("SET_ATTR", scope.slot(owner, target.attr)[0])
            case _:
                self._store(target, scope.expression(value))

    def _store(self, target: ast.expr, kind: Annotation) -> None:
        """Assigns the value on the stack."""
        code = self._code
        variables = self._scope.variables
        if isinstance(target, ast.Tuple):
            count = len(target.elts)
            kinds = kind.items if kind.name == "Tuple" else (kind.items or (kind,))[:1] * count
            require(len(kinds) == count, "a tuple is unpacked into the wrong number of variables")
            code.emit("LIST_UNPACK", count)
            for item, item_type in reversed(list(zip(target.elts, kinds, strict=True))):
                self._store(item, item_type)
        elif not isinstance(target, ast.Name):
            refuse(target)
        elif target.id in variables:
            variable = variables[target.id]
            variable.type = types.unified(variable.type, kind)
            code.emit("STORE", variable.register)
        else:
            variables[target.id] = code.new_variable(kind)

    def _branches(self, test: ast.expr, then: Callable[[], object], otherwise: Callable[[], object]) -> None:
        code = self._code
        self._scope.expression(test)
        to_otherwise = code.emit("JF")
        then()
        to_end = code.emit("JMP")
        code.land(to_otherwise)
        otherwise()
        code.land(to_end)

    def _loop(self, test: Callable[[], object], body: Callable[[], object]) -> None:
        code = self._code
        outer = code.loop
        code.loop = len(code.instructions)
        test()
        to_end = code.emit("JF")
        body()
        code.jump_back(code.loop)
        code.land(to_end)
        code.loop = outer

    def _for(self, node: ast.For, count: ast.expr) -> None:
        code = self._code
        limit = code.new_variable(self._scope.expression(count))
        code.constant(0)
        index = code.new_variable(types.INT)

        def test() -> None:
            code.load(index)
            code.load(limit)
            code.operate("aten::lt", "int", 2)

        def body() -> None:
            self._store(node.target, code.load(index))
            self._block(node.body)
            code.load(index)
            code.constant(1)
            code.operate("aten::add", "int", 2)
            code.emit("STORE", index.register)

        self._loop(test, body)

    def _with(self, item: ast.withitem, body: Sequence[ast.stmt]) -> None:
        code = self._code
        scope = self._scope
        manager = code.new_variable(scope.expression(item.context_expr))
        if manager.type.name.endswith(".autocast"):
            # Its methods do nothing. PyTorch's executor sees the class, and changes the dtypes of the block.
            code.emit("GET_ATTR", scope.slot(code.load(manager), "_enabled")[0])
            to_end = code.emit("JF")
            scope.unsupported("torch.autocast")
            code.land(to_end)
        entered = scope.method([code.load(manager)], "__enter__")
        if item.optional_vars:
            self._store(item.optional_vars, entered)
        else:
            code.emit("DROP")
        self._block(body)
        code.load(manager)
        for _ in range(3):  # there has been no exception
            code.constant(None)
        scope.method([manager.type, *[types.NONE] * 3], "__exit__")
        code.emit("DROP")
