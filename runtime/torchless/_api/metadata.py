"""Method metadata: a JSON object that also answers ExecuTorch's `MethodMeta` calls."""

import math
from collections.abc import Sequence
from typing import Any, Self

import msgspec

from torchless._core.dtypes import DTYPES
from torchless._core.errors import InvalidArgumentError
from torchless._core.manifest import CompiledMethod, Traits
from torchless._core.signature import Signature, Spec
from torchless._engine.executable import MethodStatus


class MethodMeta(dict[str, Any]):
    """What a method takes, gives and uses. Whatever its file does not record is None.

    The calls that take an index raise InvalidArgumentError if it is out of range, or is not a tensor's where one is.
    """

    is_interpreted = False
    """Whether the method's outputs, its warnings and its being stateful may come to light only in a call."""
    is_steppable = False
    """Whether `Method.step` works for it."""

    def __init__(
        self, signature: Signature, providers: Sequence[str] | None, stateful: bool, traits: Traits | None = None
    ) -> None:
        planned = signature.memory_planned_buffer_sizes
        super().__init__(
            name=signature.name,
            num_inputs=None if signature.uncallable else len(signature.inputs),
            num_outputs=None if signature.outputs_vary else len(signature.outputs),
            inputs=[_described(spec) for spec in signature.inputs],
            outputs=None if signature.outputs_vary else [_described(spec) for spec in signature.outputs],
            num_attributes=len(signature.attributes),
            attributes=[_described(spec) for spec in signature.attributes],
            memory_planned_buffer_sizes=None if planned is None else list(planned),
            backends=list(signature.backends),
            num_instructions=signature.num_instructions,
            operators=dict(signature.operators),
            providers=None if providers is None else list(providers),
            stateful=stateful,
            batchable=traits and traits.batchable,
            fixed_cost=traits and traits.fixed_cost,
        )
        if traits and not traits.batchable:
            self["why_not_batchable"] = traits.why_not_batchable
        if signature.uncallable:
            self["uncallable"] = signature.uncallable
        if signature.warnings:
            self["warnings"] = list(signature.warnings)

    @classmethod
    def _of_loaded(cls, method: CompiledMethod, status: MethodStatus) -> Self:
        meta = cls(method.signature, status.providers, status.is_stateful, method.traits)
        meta.is_interpreted = status.is_interpreted
        meta.is_steppable = status.is_steppable
        if status.warnings:
            meta["warnings"] = [*meta.get("warnings", ()), *status.warnings]
        if method.why_interpreted:
            meta["why_interpreted"] = method.why_interpreted
        if method.deviation:
            meta["precision"] = msgspec.json.decode(msgspec.json.encode(method.deviation))  # with lists for tuples
            limits = method.graph.calibrated.limits if method.graph.calibrated else {}
            meta["precision"]["input_limits"] = {
                meta["inputs"][index]["name"]: [each.low, each.high] for index, each in limits.items()
            }
        if method.decoding:
            decoding = method.decoding
            meta["decoding"] = {"context_length": decoding.context_length, "takes_turns": decoding.takes_turns}
            if decoding.perplexity:
                meta["decoding"]["perplexity"] = dict(decoding.perplexity)
        return meta

    def name(self) -> str:
        return str(self["name"])

    def num_inputs(self) -> int:
        return len(self["inputs"])

    def input_tag(self, index: int) -> str:
        return str(self._item("inputs", index)["tag"])

    def input_tensor_meta(self, index: int) -> dict[str, Any]:
        return self._tensor("inputs", index)

    def num_outputs(self) -> int | None:
        return None if self["outputs"] is None else len(self["outputs"])

    def output_tag(self, index: int) -> str:
        return str(self._item("outputs", index)["tag"])

    def output_tensor_meta(self, index: int) -> dict[str, Any]:
        return self._tensor("outputs", index)

    def num_attributes(self) -> int:
        return len(self["attributes"])

    def attribute_tensor_meta(self, index: int) -> dict[str, Any]:
        return self._tensor("attributes", index)

    def num_memory_planned_buffers(self) -> int:
        return len(self["memory_planned_buffer_sizes"] or ())

    def memory_planned_buffer_size(self, index: int) -> int:
        return int(self._item("memory_planned_buffer_sizes", index))

    def num_backends(self) -> int:
        return len(self["backends"])

    def get_backend_name(self, index: int) -> str:
        return str(self._item("backends", index))

    def uses_backend(self, name: str) -> bool:
        return name in self["backends"]

    def num_instructions(self) -> int:
        return int(self["num_instructions"])

    def _item(self, key: str, index: int) -> Any:
        items = self[key] or ()
        if not 0 <= index < len(items):
            raise InvalidArgumentError(f"index {index} is out of range: {self['name']} has {len(items)} {key}")
        return items[index]

    def _tensor(self, key: str, index: int) -> dict[str, Any]:
        item: dict[str, Any] = self._item(key, index)
        if item["tag"] != "Tensor":
            raise InvalidArgumentError(f"{key}[{index}] is tagged {item['tag']}, not Tensor")
        return item


def _described(spec: Spec) -> dict[str, Any]:
    optional = {"nullable": spec.nullable, "sample_dtype": spec.sample_dtype}
    default = {"default": spec.value} if spec.has_default else {}
    return _typed(spec) | {key: value for key, value in optional.items() if value} | default


def _typed(spec: Spec) -> dict[str, Any]:
    if spec.tag != "Tensor":
        return {"name": spec.name, "tag": spec.tag} | (
            {"value": spec.value} if spec.frozen and spec.tag != "None" else {}
        )
    bounds = [size for size in spec.max_shape or () if size is not None]
    bounded = spec.dtype is not None and spec.max_shape is not None and len(bounds) == len(spec.max_shape)
    return {
        "name": spec.name,
        "tag": spec.tag,
        "dtype": spec.dtype,
        "shape": None if spec.shape is None else list(spec.shape),
        "max_shape": None if spec.max_shape is None else list(spec.max_shape),
        "dim_order": None if spec.dim_order is None else list(spec.dim_order),
        "nbytes": math.prod(bounds) * DTYPES[str(spec.dtype)].itemsize if bounded else None,
        "is_memory_planned": spec.is_memory_planned,
    }
