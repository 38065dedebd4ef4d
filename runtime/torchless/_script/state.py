"""A module's objects, and its functions' constants. Calls share one State, so one that changes it works on a copy."""

import copy
from collections.abc import Callable, Collection
from dataclasses import dataclass, replace
from typing import Any

from torchless._formats.bytecode import Bytecode, Object, QuantizedWeight, Weight
from torchless._formats.source import require
from torchless._script import packed
from torchless._script.call import CallContext
from torchless._script.interpreter import Interpreter
from torchless._script.scalars import narrowed
from torchless._script.values import Memory, ScriptObject, Tensor, clock

_PLAIN = frozenset({type(None), bool, int, float})


@dataclass(frozen=True)
class State:
    module: ScriptObject
    constants: dict[str, list[Any]]
    ids: Collection[int] = ()
    """The `id` of every object in the state that a call could change."""
    nbytes: int = 0
    """The size of its tensors, apart from the file's weights that nothing has written to."""

    @classmethod
    def load(cls, bytecode: Bytecode, interpreter: Interpreter, call: CallContext) -> "State":
        """Builds the module's objects from the file, running each `__setstate__`."""
        constants: dict[str, list[Any]] = {}

        def convert(value: Any) -> Any:
            if isinstance(value, Weight):
                return Tensor.of(value.data, is_known=True, weight=value.index)
            if isinstance(value, QuantizedWeight):
                return QuantizedWeight(loader(value.levels), loader(value.scale), loader(value.zero_point), value.axis)
            if not isinstance(value, Object):
                return value
            state = loader(value.state)
            if value.type.startswith(packed.CLASSES):
                return packed.unpacked(call, value.type, state)
            name = f"{value.type}.__setstate__"
            if name not in bytecode.functions:
                require(isinstance(state, dict), f"an object of {value.type} has neither attributes nor a __setstate__")
                return ScriptObject(value.type, list(state.values()), tuple(value.state))
            instance = ScriptObject(value.type)
            interpreter.run(call, constants, name, [instance, state])
            return instance

        loader = _Rebuilder(convert, narrowed)
        for name in sorted(bytecode.functions, key=lambda name: not name.endswith(".__setstate__")):
            constants[name] = [loader(constant) for constant in bytecode.functions[name].constants]
        state = cls(loader(bytecode.module), constants)
        call.finish([])
        return state.copy(call)

    def copy(self, call: CallContext) -> "State":
        """Copies the objects, and shares the arrays. `call` has just used this state, or is about to use the copy."""

        def convert(value: Any) -> Any:
            if isinstance(value, Memory):
                call.require_certain(value)
                memory = copy.copy(value)
                memory.serial = next(clock)
                return memory
            if isinstance(value, Tensor):
                return replace(value, memory=copier(value.memory))
            if isinstance(value, ScriptObject):
                instance = replace(value)
                copier.made[id(value)] = instance  # before its slots, which may lead back to it
                instance.slots = copier(value.slots)
                return instance
            return value

        copier = _Rebuilder(convert)
        module = copier(self.module)
        constants = copier(self.constants)
        memories = [made for made in copier.made.values() if isinstance(made, Memory) and made.weight is None]
        nbytes = sum(memory.data.nbytes for memory in memories if memory.data is not None)
        return State(module, constants, frozenset(map(id, copier.made.values())), nbytes)

    def attribute(self, path: str) -> Tensor | None:
        found: Any = self.module
        for name in path.split("."):
            if not isinstance(found, ScriptObject) or name not in found.names:
                return None
            found = found.slots[found.names.index(name)]
        return found if isinstance(found, Tensor) else None

    def owners(self) -> dict[Tensor, str]:
        """The path of the submodule that each of the module's tensors is an attribute of."""
        owners: dict[Tensor, str] = {}
        waiting: list[tuple[tuple[str, ...], ScriptObject]] = [((), self.module)]
        seen = {id(self.module)}
        while waiting:
            path, module = waiting.pop()
            for name, value in zip(module.names, module.slots, strict=False):
                if isinstance(value, Tensor):
                    owners.setdefault(value, ".".join(path))
                elif isinstance(value, ScriptObject) and id(value) not in seen:
                    seen.add(id(value))
                    waiting.append(((*path, name), value))
        return owners


class _Rebuilder:
    """Copies containers, and converts whatever else is in them. An object that is met twice is rebuilt once."""

    def __init__(self, convert: Callable[[Any], Any], convert_text: Callable[[str], str] = str) -> None:
        self._convert = convert
        self._convert_text = convert_text
        self.made: dict[int, Any] = {}

    def __call__(self, value: Any) -> Any:
        if type(value) in _PLAIN:
            return value
        if type(value) is str:
            return self._convert_text(value)
        key = id(value)
        if key in self.made:
            return self.made[key]
        if isinstance(value, list):
            self.made[key] = []
            self.made[key] += map(self, value)
        elif isinstance(value, dict):
            self.made[key] = {}
            self.made[key] |= zip(map(self, value), map(self, value.values()), strict=True)
        else:
            self.made[key] = tuple(map(self, value)) if isinstance(value, tuple) else self._convert(value)
        return self.made[key]
