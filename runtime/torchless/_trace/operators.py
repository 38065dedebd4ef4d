"""ONNX's operators as Python functions."""

from collections.abc import Callable, Sequence
from typing import Any

from torchless._core.dtypes import INT64, DType
from torchless._trace.context import current
from torchless._trace.fragile_kernels import FRAGILE, Kernel
from torchless._trace.old_kernels import REPAIRS
from torchless._trace.size import Size
from torchless._trace.tensor import Operand, Tensor, as_tensor, size_vector


class _Operators:
    """ONNX's operators by name: `op.Softmax(x, axis=-1)`.

    A number or a SymInt among the inputs takes the dtype of the first tensor, a list of sizes becomes an int64 vector,
    and None leaves an optional input out. `shape=` gives sizes that ONNX cannot infer, with None for the others.
    """

    def __getattr__(self, name: str) -> Callable[..., Tensor]:
        def emit(*inputs: Any, shape: Sequence[Size | None] | None = None, **attributes: Any) -> Tensor:
            return self.several(name, *inputs, shapes=[shape], **attributes)[0]

        return emit

    def several(
        self,
        name: str,
        *inputs: Operand | Sequence[Size] | None,
        shapes: Sequence[Sequence[Size | None] | None],
        **attributes: Any,
    ) -> list[Tensor]:
        """An operator with one output for each of `shapes`: `op.several("TopK", x, [k], shapes=[None, None])`."""
        tensors = _tensors(inputs)
        if name in REPAIRS:
            result = REPAIRS[name](*tensors, shapes=shapes, **attributes)
            if result is not None:
                return [result]
        if name in FRAGILE and tensors[0] is not None:
            return FRAGILE[name](tensors[0], Kernel(name, tensors[1:], attributes, shapes))
        return current().emit(name, tensors, attributes, shapes)

    def microsoft(
        self, name: str, *inputs: Tensor | None, dtype: DType, shape: Sequence[Size | None], **attributes: Any
    ) -> Tensor:
        """One of onnxruntime's own operators. Nothing is inferred or widened."""
        return current().emit_typed(name, inputs, attributes, [(dtype, shape)], "com.microsoft")[0]


def _tensors(inputs: Sequence[Operand | Sequence[Size] | None]) -> list[Tensor | None]:
    dtype = next((item.dtype for item in inputs if isinstance(item, Tensor)), INT64)
    tensors: list[Tensor | None] = []
    for item in inputs:
        if item is None or isinstance(item, Tensor):
            tensors.append(item)
        elif isinstance(item, Sequence):
            tensors.append(size_vector(item))
        else:
            tensors.append(as_tensor(item, dtype))
    return tensors


op = _Operators()
