"""torchao's tensor subclasses. Export has already traced what they do, so the graph only takes the tensors inside."""

from dataclasses import dataclass, field

import numpy as np

from torchless._core.errors import InvalidProgramError, UnsupportedError
from torchless._formats.source import require
from torchless._formats.torch_save import Wrapper
from torchless._graph.ir import Argument, TensorType, Value

ACCESS = "export.access_subclass_inner_tensor.default"


@dataclass(eq=False)
class Subclass(Value):
    wrapper: Wrapper = field(kw_only=True)
    _parts: dict[str, Value] = field(default_factory=dict, init=False)

    def part(self, name: str, recorded: Value) -> Value:
        """The tensor that it has under this name. `recorded` has the type that the graph gives that."""
        if name not in self._parts:
            self._parts[name] = self._read(f"{self.name}.{name}", self.wrapper.parts.get(name), recorded.type)
        return self._parts[name]

    def _read(self, name: str, data: object, kind: object) -> Value:
        if isinstance(data, Wrapper):
            return Subclass(name, wrapper=data)
        if not isinstance(data, np.ndarray) or not isinstance(kind, TensorType):
            raise InvalidProgramError(f"the archive lacks the weight {name}")
        require((kind.dtype, kind.shape) == (data.dtype, data.shape), f"the weight {name} is unlike the graph's")
        return Value(name, kind, data)


def inner_tensor(args: list[Argument], results: list[Value]) -> Value:
    """The result of a node whose operator is `ACCESS`."""
    match args, results:
        case [Subclass() as owner, str(name)], [recorded]:
            return owner.part(name, recorded)
    raise UnsupportedError("only the parts of torchao's weights can be taken")


def require_plain(args: list[Argument]) -> None:
    for argument in args:
        if isinstance(argument, Subclass):
            raise UnsupportedError(f"it takes {argument.name}, a tensor subclass; export with `.run_decompositions()`")
