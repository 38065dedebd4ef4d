"""Compiles expressions. Each leaves one value on the stack, and its static type is returned."""

import ast
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field

from torchless._core.errors import InvalidProgramError
from torchless._formats.annotations import Annotation
from torchless._formats.schemas import NAMESPACES
from torchless._formats.source import entry, require
from torchless._formats.torchscript import overloads, types
from torchless._formats.torchscript.code import Code, Variable
from torchless._formats.torchscript.library import NATIVE_CLASSES, Class, dotted, literal, refuse

_BUILT_IN = {
    "int": "aten::Int",
    "float": "aten::Float",
    "bool": "aten::Bool",
    "complex": "aten::Complex",
    "str": "aten::str",
    "sorted": "aten::sorted",
    "print": "prim::Print",
}


@dataclass
class Scope:
    """One call of a function. `inline` compiles another's body, whose arguments are on the stack."""

    code: Code
    inline: Callable[[ast.FunctionDef, Sequence[Annotation]], Annotation]
    variables: dict[str, Variable] = field(default_factory=dict)
    functions: dict[str, ast.FunctionDef] = field(default_factory=dict)
    """The names that stand for functions."""

    def expression(self, node: ast.expr) -> Annotation:
        code = self.code
        if isinstance(node, ast.Name) and node.id in self.variables:
            return code.load(self.variables[node.id])
        value = literal(node)
        if value is not ...:
            code.constant(value)
            return types.type_of(value)
        match node:
            case ast.Tuple():
                return self._tuple(node.elts)
            case ast.List():
                items = self._each(node.elts)
                code.emit("LIST_CONSTRUCT", 0, len(items))
                return types.list_of(types.common_type(items))
            case ast.Dict() if None not in node.keys:
                items = self._each([part for pair in zip(node.keys, node.values, strict=True) for part in pair if part])
                code.emit("DICT_CONSTRUCT", 0, len(items))
                return Annotation("Dict", (types.common_type(items[::2]), types.common_type(items[1::2])))
            case ast.Attribute():
                return self._global(node) if self._is_global(node) else self.attribute(node.value, node.attr)
            case ast.Subscript():
                return self._subscript(node)
            case ast.Call():
                return self._call(node)
        return refuse(node)

    def attribute(self, owner: ast.expr, name: str) -> Annotation:
        kind = self.expression(owner)
        if kind.name == types.ENUM:
            return self._of_member(kind, name)
        if kind == types.UNKNOWN:
            return kind
        slot, attribute_type = self.slot(kind, name)
        self.code.emit("GET_ATTR", slot)
        return attribute_type

    def slot(self, owner: Annotation, name: str) -> tuple[int, Annotation]:
        library = self.code.library
        attributes = library.class_named(owner.name).attributes
        require(name in attributes, f"{owner.name[:200]} has no attribute {name[:200]}")
        return list(attributes).index(name), library.type_of(attributes[name])

    def method(self, given: Sequence[Annotation], name: str) -> Annotation:
        """Calls a method of the first of the values that are on the stack."""
        owner = given[0]
        library = self.code.library
        if owner == types.UNKNOWN or owner.name.startswith(NATIVE_CLASSES):
            return self.unsupported(f"{owner.name.removeprefix('__torch__.')}.{name}")
        found = library.class_named(owner.name)
        require(name in found.methods, f"{owner.name[:200]} has no method {name[:200]}")
        if not found.base.endswith("Interface"):
            return self.inline(found.methods[name], given)
        library.interface_methods.add(name)
        self.code.constant(name, "INTERFACE_CALL", len(given))
        return library.type_of(found.methods[name].returns)

    def unsupported(self, name: str) -> Annotation:
        """Adds an operator that nothing carries out. It refuses the load, or the calls that reach it."""
        self.code.operate(name, "", 0, is_resolved=False)
        return types.UNKNOWN

    def _each(self, nodes: Sequence[ast.expr]) -> list[Annotation]:
        return [self.expression(node) for node in nodes]

    def _tuple(self, items: Sequence[ast.expr]) -> Annotation:
        kinds = self._each(items)
        self.code.emit("TUPLE_CONSTRUCT", len(kinds))
        return types.tuple_of(kinds)

    def _is_global(self, node: ast.expr) -> bool:
        name = dotted(node)
        return name is not None and name.partition(".")[0] not in self.variables

    def _global(self, node: ast.Attribute) -> Annotation:
        """One of the file's constants, or a member of an enum."""
        library = self.code.library
        owner = dotted(node.value) or ""
        if owner == "CONSTANTS" and node.attr[1:].isdecimal():
            value = entry(library.constants, int(node.attr[1:20]), "constant")
            self.code.constant(value)
            return types.type_of(value)
        members = library.class_named(owner).members
        require(node.attr in members, f"{owner[:200]} has no member {node.attr[:200]}")
        self.code.constant(members[node.attr])
        return library.type_of(node.value)

    def _of_member(self, enum: Annotation, part: str) -> Annotation:
        """The name or the value of an enum's member, which at run time is just its value."""
        require(len(enum.items) == 2, "an enum has no class")
        if part == "value":
            return enum.items[1]
        member = self.code.new_variable(enum)
        members = self.code.library.class_named(enum.items[0].name).members
        self.code.constant({value: name for name, value in reversed(members.items())})
        self.code.load(member)
        self.code.emit("DICT_INDEX")
        return types.STR

    def _subscript(self, node: ast.Subscript) -> Annotation:
        kind = self.expression(node.value)
        if isinstance(node.slice, ast.Slice):
            start, stop = (literal(end) if end else None for end in (node.slice.lower, node.slice.upper))
            if not (isinstance(start, int) and isinstance(stop, int)):
                refuse(node)
            self.code.emit("TUPLE_SLICE", start, stop - start)
            return types.tuple_of(kind.items[start:stop])
        key = self.expression(node.slice)
        if kind.name == "Tuple":
            self.code.emit("TUPLE_INDEX")
            index = literal(node.slice)
            is_fixed = isinstance(index, int) and -len(kind.items) <= index < len(kind.items)
            return kind.items[index] if is_fixed else types.common_type(kind.items)
        if kind.name.startswith("__torch__."):
            self.code.operate("prim::ModuleContainerIndex", "list" if key == types.INT else "dict", 2)
            return types.ANY
        return self._operator("aten::__getitem__", (kind, key), ())

    def _call(self, node: ast.Call) -> Annotation:
        library = self.code.library
        if isinstance(node.func, ast.Attribute) and not self._is_global(node.func):
            return self.method(self._each([node.func.value, *node.args]), node.func.attr)
        name = dotted(node.func) or refuse(node)
        if name in self.functions:
            return self.inline(self.functions[name], self._each(node.args))
        if name.startswith("__torch__."):
            return self._defined(name, node)
        match name, node.args:
            case "getattr", [owner, ast.Constant(value=str(attribute))]:
                return self.attribute(owner, attribute)
            case "annotate", [kind, value]:
                return self._annotated(library.type_of(kind), value)
            case "unchecked_cast", [kind, value]:
                self.expression(value)
                return library.type_of(kind)
            case "uninitialized", [kind]:
                self.code.constant(None)
                return library.type_of(kind)
            case "isinstance", [value, classes]:
                self.expression(value)
                kinds = classes.elts if isinstance(classes, ast.Tuple) else [classes]
                self.code.with_types("ISINSTANCE", [spelled(library.type_of(kind)) for kind in kinds])
                return types.BOOL
            case "torch.wait", [future]:
                return self.expression(future)  # a fork has run to its end, and stands for its result
        positional = tuple(self._each(node.args))
        keywords = tuple((str(keyword.arg), self.expression(keyword.value)) for keyword in node.keywords)
        return self._operator(_operator_name(name) or refuse(node), positional, keywords)

    def _defined(self, name: str, node: ast.Call) -> Annotation:
        """Calls a function of the file's, or makes an object or a named tuple."""
        library = self.code.library
        if name.endswith(".__new__"):
            kind = name.removesuffix(".__new__")
            if kind.startswith(NATIVE_CLASSES):
                return self.unsupported(kind.removeprefix("__torch__."))
            library.class_named(kind)
            library.object_types.append(kind)
            self.code.with_types("CREATE_OBJECT", [kind])
            return Annotation(kind)
        found = library.definition(name)
        if found is None:
            raise InvalidProgramError(f"the file is damaged: it has no function {name[:200]}")
        if isinstance(found, Class):
            self._tuple(node.args)
            return library.type_of(node.func)
        return self.inline(found, self._each(node.args))

    def _annotated(self, kind: Annotation, value: ast.expr) -> Annotation:
        match value:
            case ast.Call(func=ast.Attribute(value=tensor, attr="tolist"), args=[]):
                self.expression(tensor)
                self.code.constant(spelled(kind).count("List"))
                self.code.constant(0)
                self.code.emit("TO_LIST")
            case _:
                self._convert(overloads.implicit_conversion(self.expression(value), kind) or "")
        return kind

    def _convert(self, operator: str) -> None:
        if operator:
            name, _, overload = operator.partition(".")
            self.code.operate(name, overload, 1)

    def _operator(self, name: str, positional: overloads.Types, keywords: overloads.Keywords) -> Annotation:
        """Calls an operator whose arguments are on the stack. Several results become a tuple, and none becomes None."""
        code = self.code
        found = overloads.resolve(name, positional, keywords)
        if found is None and not keywords and not name.startswith(NAMESPACES):
            code.operate(name, "", len(positional))  # a custom operator, whose schema the file does not have
            return types.TENSOR
        if found is None:
            return self.unsupported(name)
        if any(step.source != index or step.conversion for index, step in enumerate(found.steps)):
            self._rearrange(found.steps, len(positional) + len(keywords))
        code.operate(name, found.schema.overload, len(found.steps))
        if len(found.returns) == 1:
            return found.returns[0]
        if found.returns:
            code.emit("TUPLE_CONSTRUCT", len(found.returns))
            return types.tuple_of(found.returns)
        code.constant(None)
        return types.NONE

    def _rearrange(self, steps: Sequence[overloads.Step], count: int) -> None:
        """Turns the values that a call gives into those that its schema takes."""
        code = self.code
        given = [code.new_variable(types.ANY) for _ in range(count)][::-1]
        for argument, source, conversion in ((step.argument, step.source, step.conversion) for step in steps):
            if source is None:
                code.constant(argument and argument.default)
            elif conversion == overloads.REPEAT and argument and argument.length:
                for _ in range(argument.length):
                    code.load(given[source])
                code.emit("LIST_CONSTRUCT", 0, argument.length)
            else:
                code.load(given[source])
                self._convert(conversion)


def spelled(kind: Annotation) -> str:
    """The type as bytecode spells it, in which an enum is only its values."""
    if kind.name == types.ENUM and kind.items:
        return spelled(kind.items[-1])
    return f"{kind.name}[{', '.join(map(spelled, kind.items))}]" if kind.items else kind.name


def _operator_name(name: str) -> str | None:
    match name.split("."):
        case ["torch", operator] | ["torch", "autograd", operator]:
            return f"aten::{operator}"
        case ["ops", namespace, operator]:
            return f"{namespace}::{operator}"
    return _BUILT_IN.get(name)
