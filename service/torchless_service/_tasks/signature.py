"""The method that a task calls."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Self, TypeAlias

import ml_dtypes
import numpy as np
from numpy.typing import NDArray

import torchless
from torchless_service._host.assets import AssetError
from torchless_service._models.loaded import LoadedModule

Array: TypeAlias = NDArray[Any]


@dataclass(frozen=True)
class Input:
    """A tensor that the method needs. A `.ptl` may record neither its dtype nor its shape."""

    index: int
    name: str
    dtype: np.dtype[Any] | None
    shape: list[int] | None
    max_shape: list[int | None] | None
    is_optional: bool

    def fixed_size(self, axis: int) -> int | None:
        return self.shape[axis] if self.shape and self.shape[axis] >= 0 else None

    def max_size(self, axis: int) -> int | None:
        return self.fixed_size(axis) or (self.max_shape[axis] if self.max_shape else None)


@dataclass(frozen=True)
class Signature:
    method: str
    tensors: list[Input]
    defaults: list[torchless.Value]
    """A value for each input, which stands unless the task has a tensor for it."""
    output_names: list[str]

    @classmethod
    def of(cls, loaded: LoadedModule) -> Self:
        """That of `forward`, or of the only method. Raises AssetError if no task could call it."""
        names = list(loaded.methods)
        if "forward" not in names and len(names) != 1:
            raise AssetError("the program has several methods and no `forward`; choose one with the option `methods`")
        meta = loaded.meta("forward" if "forward" in names else names[0])
        if meta["stateful"]:
            raise AssetError("the program has state, so an answer would depend on the calls before it")
        specs = meta["inputs"]
        tensors = [_input(index, spec) for index, spec in enumerate(specs) if spec["tag"] == "Tensor"]
        output_names = [spec["name"] for spec in meta["outputs"] or ()]
        return cls(meta["name"], tensors, [_default(spec) for spec in specs], output_names)

    def run(self, loaded: LoadedModule, tensors: Mapping[int, Array], stop: torchless.Stop | None) -> list[Any]:
        """`tensors` are by the index of their input."""
        inputs = [tensors.get(index, default) for index, default in enumerate(self.defaults)]
        return loaded.run(self.method, *inputs, stop=stop)

    def require_stateless(self, loaded: LoadedModule) -> None:
        """Only a run shows that an interpreted method writes to state, so this is asked after the trial runs."""
        if loaded.module.method_meta(self.method)["stateful"]:
            loaded.module.reset()
            raise AssetError("the program has state, so an answer would depend on the calls before it")

    def choose_output(self, outputs: list[Any], *preferred: str) -> int:
        """The index of the first of the preferred names that there is, or else of the first tensor of floats."""
        floats = [index for index, value in enumerate(outputs) if is_float(getattr(value, "dtype", None))]
        if not floats:
            raise AssetError("the program gives no tensor of floats")
        named = {self.output_name(index): index for index in floats}
        return next((named[name] for name in preferred if name in named), floats[0])

    def output_name(self, index: int) -> str:
        return self.output_names[index] if index < len(self.output_names) else f"output {index}"


def is_float(dtype: np.dtype[Any] | None) -> bool:
    return dtype is not None and (dtype.kind == "f" or dtype == ml_dtypes.bfloat16)


def _input(index: int, spec: Mapping[str, Any]) -> Input:
    dtype = spec["dtype"] or spec.get("sample_dtype")
    is_optional = bool(spec.get("nullable"))
    return Input(index, spec["name"], dtype and np.dtype(dtype), spec["shape"], spec["max_shape"], is_optional)


def _default(spec: Mapping[str, Any]) -> torchless.Value:
    """An export keeps an argument such as `return_dict=False` as an input, with its value fixed."""
    is_settled = spec["tag"] in ("Tensor", "None") or spec.get("nullable") or spec.keys() & {"value", "default"}
    if not is_settled:
        raise AssetError(f"the program takes {spec['name']}, and a task has no value for it")
    value: torchless.Value = spec.get("value", spec.get("default"))
    return value
