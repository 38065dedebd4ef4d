"""The classes and functions in an archive's source files, each of which is parsed when it is first needed."""

import ast
import warnings
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, NoReturn

from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._formats.annotations import Annotation
from torchless._formats.archive import Archive
from torchless._formats.source import require
from torchless._formats.torchscript import types

NATIVE_CLASSES = "__torch__.torch.classes."
"""Classes that are written in C++ have no source."""
MAX_INSTRUCTIONS = 1_000_000
"""For all methods together. Calls are inlined, so a small file could otherwise ask for any number."""

_MAX_TYPE_PARTS = 4096
_GENERIC = {"List": 1, "Optional": 1, "Future": 1, "Dict": 2}
_SPELLINGS = {"None": "NoneType", "Scalar": "number", "list": "List", "tuple": "Tuple", "dict": "Dict"}


@dataclass
class Class:
    base: str
    """`Module`, `NamedTuple`, `Enum`, `Interface`, `ModuleInterface`, or none."""
    attributes: dict[str, ast.expr] = field(default_factory=dict)
    """The type of each, in the order of an object's slots."""
    methods: dict[str, ast.FunctionDef] = field(default_factory=dict)
    members: dict[str, Any] = field(default_factory=dict)
    """An enum's values by name."""
    has_hooks: bool = False


class Library:
    def __init__(self, archive: Archive, constants: Sequence[object]) -> None:
        self.constants = constants
        self.object_types: list[str] = []
        """The classes of which there can be objects."""
        self.interface_methods: set[str] = set()
        """The names of the methods that are called on a value whose class is known only at run time."""
        self.instructions_left = MAX_INSTRUCTIONS
        self._archive = archive
        self._files: dict[str, dict[str, Class | ast.FunctionDef]] = {}
        self._type_parts = 0

    def definition(self, name: str) -> Class | ast.FunctionDef | None:
        module, _, last = name.rpartition(".")
        if module not in self._files:
            entry = f"code/{module.replace('.', '/')}.py"
            self._files[module] = _definitions(self._archive, entry) if entry in self._archive.entries else {}
        return self._files[module].get(last)

    def class_named(self, name: str) -> Class:
        found = self.definition(name)
        if not isinstance(found, Class):
            raise InvalidProgramError(f"the file is damaged: it has no class {name[:200]}")
        return found

    def methods_of(self, name: str) -> dict[str, ast.FunctionDef]:
        return {} if name.startswith(NATIVE_CLASSES) else self.class_named(name).methods

    def called_through_interfaces(self) -> list[str]:
        kinds = dict.fromkeys(self.object_types)
        return [f"{kind}.{name}" for kind in kinds for name in self.methods_of(kind) if name in self.interface_methods]

    def type_of(self, node: ast.expr | None) -> Annotation:
        """The type that an annotation spells. A named tuple comes out as a plain one, and no annotation is a tensor."""
        self._type_parts = 0
        return types.TENSOR if node is None else self._type(node)

    def _type(self, node: ast.expr) -> Annotation:
        self._type_parts += 1
        require(self._type_parts <= _MAX_TYPE_PARTS, "a type has too many parts")
        if isinstance(node, ast.Constant) and node.value is None:
            return types.NONE
        if isinstance(node, ast.Subscript):
            name = dotted(node.value) or refuse(node)
            items = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
            require(
                len(items) == _GENERIC.get(name, len(items)), f"the type {name[:200]} has too many or too few parts"
            )
            kinds = tuple(map(self._type, items))
            return kinds[0] if name == "Future" else Annotation(name, kinds)  # a fork runs to its end at once
        name = dotted(node) or refuse(node)
        require(name not in _GENERIC, f"the type {name} does not say of what")
        found = self.definition(name) if "." in name else None
        if isinstance(found, Class) and found.base == "NamedTuple":
            return types.tuple_of(map(self._type, found.attributes.values()))
        if isinstance(found, Class) and found.base == "Enum":
            value_type = types.common_type(map(types.type_of, found.members.values()))
            return Annotation(types.ENUM, (Annotation(name), value_type))
        return Annotation(_SPELLINGS.get(name, name))


def dotted(node: ast.expr) -> str | None:
    """The text of an expression such as `a.b.c`."""
    if isinstance(node, ast.Attribute):
        owner = dotted(node.value)
        return owner and f"{owner}.{node.attr}"
    return node.id if isinstance(node, ast.Name) else None


def literal(node: ast.expr) -> Any:
    """A number, string, bool or None as TorchScript prints it, or `...` for any other expression."""
    match node:
        case ast.Constant(value=None | bool() | int() | float() | complex() | str() as value):
            require(not isinstance(value, int) or value <= 2**63, "an integer does not fit in 64 bits")
            return value
        case ast.Name(id="inf" | "nan" as text):
            return float(text)
        case ast.Name(id="infj" | "nanj" as text):
            return complex(text)
        case ast.UnaryOp(op=ast.USub(), operand=operand) if isinstance(literal(operand), int | float | complex):
            return -literal(operand)
        case ast.BinOp(left=left, op=ast.Add() | ast.Sub() as sign, right=ast.Constant() | ast.Name() as right):
            real = literal(left)
            imaginary = literal(right)
            if isinstance(real, int | float) and isinstance(imaginary, complex):
                return complex(real, imaginary.imag if isinstance(sign, ast.Add) else -imaginary.imag)
    return ...


def refuse(node: ast.AST) -> NoReturn:
    raise UnsupportedError(f"its source has `{ast.unparse(node)[:80]}`, which `torch.jit.save` is not known to write")


def _definitions(archive: Archive, entry: str) -> dict[str, Class | ast.FunctionDef]:
    try:
        with warnings.catch_warnings(action="ignore"):  # of escapes in strings that Python does not know
            tree = ast.parse(archive.document(entry))
    except (SyntaxError, ValueError, MemoryError) as error:  # the parser's MemoryError means that nesting is too deep
        raise InvalidProgramError(f"the archive's entry {entry!r} cannot be parsed: {error}") from error
    definitions: dict[str, Class | ast.FunctionDef] = {}
    for node in tree.body:
        if isinstance(node, ast.ClassDef | ast.FunctionDef):
            definitions[node.name] = _class(node) if isinstance(node, ast.ClassDef) else node
    return definitions


def _class(node: ast.ClassDef) -> Class:
    result = Class((dotted(node.bases[0]) or "") if node.bases else "")
    for statement in node.body:
        match statement:
            case ast.FunctionDef():
                result.methods[statement.name] = statement
            case ast.AnnAssign(annotation=ast.Subscript(value=ast.Name(id="Final"))):
                pass  # its value has been written wherever it is used
            case ast.AnnAssign(target=ast.Name(id=name)):
                result.attributes[name] = statement.annotation
            case ast.Assign(targets=[ast.Subscript(slice=ast.Constant(value=str(name)))]):
                result.attributes[name] = statement.value  # `__annotations__["0"] = Type`
            case ast.Assign(targets=[ast.Name(id="__forward_hooks__" | "__forward_pre_hooks__")]):
                result.has_hooks = True
            case ast.Assign(targets=[ast.Name(id=name)]) if result.base == "Enum":
                result.members[name] = literal(statement.value)
                require(result.members[name] is not ..., "an enum has a member that is not a number or a string")
    return result
