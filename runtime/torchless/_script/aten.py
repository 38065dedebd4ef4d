"""Calls an operator that has a lowering, with PyTorch's rules for what shares memory with what."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

from torchless._core.dtypes import COMPLEXES
from torchless._core.errors import InvalidArgumentError
from torchless._graph import aliasing
from torchless._script.call import CallContext, OperatorError, is_row_major
from torchless._script.quantization import result_quantization, rounded
from torchless._script.values import Tensor, clock

Handler: TypeAlias = Callable[[CallContext, str, Sequence[Any]], list[Tensor]]

_MAX_RECIPE = 64
_TRANSPOSES = ("aten.permute.default", "aten.transpose.int", "aten.t.default")


@functools.lru_cache(maxsize=4096)
def handler_of(op: str) -> Handler:
    """The function that calls `op`, chosen by whether the operator computes, gives a view or writes in place."""
    name = aliasing.name_of(op)
    if name.removesuffix("_") in aliasing.DROPOUTS:
        return _dropout
    form = aliasing.functional_form(op)
    if form is not None:
        return _restride if aliasing.name_of(form[0]) in aliasing.RESTRIDING else _write
    if name in ("batch_norm", "native_batch_norm", "instance_norm", "_batch_norm_with_update"):
        return _normalize
    if op == "aten._native_batch_norm_legit.default":
        return _normalize
    if name in ("einsum", "meshgrid", "broadcast_tensors", "sum_to_size") or op.endswith(".Sequence"):
        return _maybe_views
    if name in ("real", "conj", "_conj", "resolve_conj", "resolve_neg"):
        return _part
    if name in aliasing.RESHAPES or (name in aliasing.RESHAPING_VIEWS and op != "aten.view.dtype"):
        return _reshape
    return _view if name in aliasing.RESHAPING_VIEWS | aliasing.OTHER_VIEWS else _compute


def apply(call: CallContext, op: str, *args: Any) -> Tensor:
    """Calls any operator that has one result. Unlike `call(op, ...)`, it may give a view or write in place."""
    return handler_of(op)(call, op, args)[0]


def contiguous(call: CallContext, self: Tensor, memory_format: int | None = 0) -> Tensor:
    if not memory_format and is_row_major(self):
        return self
    copy = call("aten.clone.default", self)
    copy.quantization = self.quantization
    copy.memory.is_contiguous = not memory_format
    if memory_format or not _is_transposed(self):
        copy.memory.family = self.memory.family
    return copy


def _is_transposed(tensor: Tensor) -> bool:
    """Whether the tensor's elements are certain to be out of row-major order."""
    if not tensor.recipe:
        return False
    last, _ = tensor.recipe[-1]
    if last.op not in _TRANSPOSES:
        return False
    before = Tensor(tensor.memory, last.pattern[0], tensor.recipe[:-1])
    return is_row_major(before) and _without_ones(before.shape) != _without_ones(tensor.shape)


def _without_ones(shape: Sequence[int]) -> list[int]:
    return [size for size in shape if size != 1]


def _compute(call: CallContext, op: str, args: Sequence[Any]) -> list[Tensor]:
    first = args[0] if args else None
    if type(first) is list and first:
        first = first[0]
    if type(first) is not Tensor or first.quantization is None:
        return call.compute(op, args)
    quantization = result_quantization(aliasing.name_of(op), first.quantization)
    values, *indices = call.compute(op, args)
    return [rounded(call, values, quantization), *indices]


def _view(call: CallContext, op: str, args: Sequence[Any]) -> list[Tensor]:
    source = args[0]
    if op == "aten.expand_as.default":
        op = "aten.expand.default"
        args = [source, args[1].shape]
    if op == "aten.as_strided.default" and (source.recipe or not is_row_major(source)):
        raise OperatorError("it addresses a storage whose layout is not known", "NotSupported")
    kernel, operands = call.kernel(op, args)
    if len(operands) > 1 or len(source.recipe) >= _MAX_RECIPE:
        return _maybe_views(call, op, args)
    return [
        Tensor(source.memory, result, (*source.recipe, (kernel, index)), source.quantization)
        for index, result in enumerate(kernel.results)
    ]


def _part(call: CallContext, op: str, args: Sequence[Any]) -> list[Tensor]:
    """For the operators that give back a real tensor as it is, and a view or a copy of a complex one."""
    source = args[0]
    if "resolve" not in op:
        return _view(call, op, args) if source.dtype in COMPLEXES else [source]
    may_be_pending = any(aliasing.name_of(kernel.op) in aliasing.CONJUGATES for kernel, _ in source.recipe)
    return _maybe_views(call, op, args) if may_be_pending else [source]


def _reshape(call: CallContext, op: str, args: Sequence[Any]) -> list[Tensor]:
    source = args[0]
    shape = call.kernel(op, args)[0].results[0].shape
    if math.prod(shape) != math.prod(source.shape):
        raise InvalidArgumentError(f"the shape {list(shape)} does not fit a tensor of shape {list(source.shape)}")
    if shape == source.shape:
        return [Tensor(source.memory, source.type, source.recipe, source.quantization)]
    may_copy = aliasing.name_of(op) in aliasing.RESHAPES and _without_ones(shape) != _without_ones(source.shape)
    if may_copy and not is_row_major(source):
        return _maybe_views(call, "aten.view_copy.default", [source, shape])
    return _view(call, "aten.view.default", [source, shape])


def _maybe_views(call: CallContext, op: str, args: Sequence[Any]) -> list[Tensor]:
    """Calls an operator that PyTorch may or may not answer with views, depending on strides that are not known here.

    The results are copies in their source's family, so after a write to one of the two, reading the other is refused.
    """
    results = call.compute(op, args)
    if op == "aten.einsum.default":
        sources = args[1]
    elif isinstance(args[0], list):
        sources = args[0]
    else:
        sources = [args[0]]
    if op != "aten.einsum.default" or len(sources) == 1:
        for index, result in enumerate(results):
            source = sources[index % len(sources)]
            result.quantization = source.quantization
            result.memory.family = source.memory.family
            result.memory.is_contiguous = False
    return results


def _write(call: CallContext, op: str, args: Sequence[Any]) -> list[Tensor]:
    target = args[0]
    functional, _ = aliasing.functional_form(op) or (op, 0)
    if target.quantization is not None:
        (result,) = _compute(call, functional, args)
        op = "aten.copy_.default"
        args = [target, result]
        target.quantization = result.quantization
    elif call.is_scratch(target):
        result = call(functional, *args)
        if result.memory.is_known and result.type == target.type:
            target.memory.data = result.memory.data
            target.memory.serial = next(clock)
            return [target]
    shape = call.write(op, args, [target])[0].shape
    if shape != target.shape:
        raise InvalidArgumentError(f"a result of shape {list(shape)} does not fit in {list(target.shape)}")
    return [target]


def _restride(call: CallContext, op: str, args: Sequence[Any]) -> list[Tensor]:
    """Calls an in-place operator, such as `squeeze_`, that changes a tensor's shape and none of its elements."""
    target = args[0]
    functional, _ = aliasing.functional_form(op) or (op, 0)
    view = apply(call, functional, *args)
    if (view.memory, view.recipe) != (target.memory, target.recipe):
        call.require_own(target)
        target.memory = view.memory
        target.type = view.type
        target.recipe = view.recipe
    return [target]


def _dropout(call: CallContext, op: str, args: Sequence[Any]) -> list[Tensor]:
    input, p, train = args
    if not (train and p):
        return [input]
    return _write(call, op, args) if aliasing.functional_form(op) else call.compute(op, args)


def _normalize(call: CallContext, op: str, args: Sequence[Any]) -> list[Tensor]:
    statistics = [tensor for tensor in args[3:5] if tensor is not None]
    updates_statistics = "with_update" in op or args[5]
    return call.write(op, args, statistics) if updates_statistics and statistics else call.compute(op, args)
