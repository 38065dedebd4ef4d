"""What `torch.jit.save` writes: a zip of pickles and source text. The text is parsed, and never executed.

Its methods are compiled to the bytecode that a mobile file would hold, so that one interpreter runs both.
"""

from torchless._core.dtypes import Array
from torchless._core.errors import UnsupportedError
from torchless._formats import script_pickles as pickles
from torchless._formats.archive import Archive
from torchless._formats.bytecode import Bytecode, Function
from torchless._formats.source import typed
from torchless._formats.torchscript.library import Library
from torchless._formats.torchscript.statements import compile_function


def read(archive: Archive) -> Bytecode:
    if not archive.enter("data.pkl"):
        raise UnsupportedError("this TorchScript is from PyTorch 1.2 or earlier; load it and save it with a later one")
    weights: list[Array] = []
    module = pickles.module_in(archive, weights)
    constants = typed(pickles.load(archive, "constants", weights), tuple[object, ...], "the file's constants")
    library = Library(archive, constants)
    root = library.class_named(module.type)
    if root.has_hooks:
        raise UnsupportedError("the module has forward hooks of its own; script a module that calls this one")

    wanted = [f"{module.type}.{name}" for name in root.methods if name != "__getstate__"]
    for kind in dict.fromkeys(found.type for found in pickles.objects_in([module, constants])):
        library.object_types.append(kind)
        if "__setstate__" in library.methods_of(kind):
            wanted.append(f"{kind}.__setstate__")
    functions: dict[str, Function] = {}
    while wanted:
        name = wanted.pop(0)
        if name not in functions:
            functions[name] = compile_function(library, name)
        if not wanted:
            wanted = [name for name in library.called_through_interfaces() if name not in functions]
    examples = pickles.traced_inputs(archive)
    return Bytecode(functions, module, weights, pickles.operator_version(archive), examples, is_mobile=False)
