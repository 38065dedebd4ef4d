"""Exports a program with the real exporters, and gives the means to run each file without torchless."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import onnx
import torch
from onnx.reference import ReferenceEvaluator
from torch.export import Dim, ExportedProgram
from torch.jit.mobile import _load_for_lite_interpreter

from conformance.exporting import copied, eager, save_pte, to_values
from fuzzing.program import HEADER, Program

Inputs: TypeAlias = tuple[torch.Tensor, ...]
Runner: TypeAlias = Callable[[Inputs], list[np.ndarray]]


class Subject:
    """A program as Python objects."""

    def __init__(self, program: Program) -> None:
        scope: dict[str, Any] = {"__name__": "program"}
        exec(HEADER + program.source(), scope)
        self.program = program
        self.calls: list[Inputs] = scope["CALLS"]
        self._model_class = scope["Model"]

    def model(self) -> torch.nn.Module:
        """A model with fresh state."""
        return self._model_class().eval()

    def export(self, bounded: bool = False) -> ExportedProgram:
        """The exporter is free to fix a dynamic size. ExecuTorch needs the others to be `bounded`."""
        shapes = []
        for index, axes in enumerate(self.program.dynamic_axes()):
            largest = {axis: max(inputs[index].shape[axis] for inputs in self.calls) for axis in axes}
            shapes.append({axis: Dim.AUTO(max=largest[axis] + 1) if bounded else Dim.AUTO for axis in axes})
        return torch.export.export(self.model(), copied(self.calls[0]), dynamic_shapes=tuple(shapes))


@dataclass(frozen=True)
class Exported:
    path: Path
    witnesses: Sequence[Callable[[], Runner]]
    """Each makes a runner with fresh state for one stage of the export. They show whether the exporter is wrong."""


def export(subject: Subject, format: str, folder: Path) -> Exported:
    return _EXPORTERS[format](subject, folder)


def _pt2(subject: Subject, folder: Path, decompose: bool = False) -> Exported:
    program = subject.export()
    if decompose:
        program = program.run_decompositions()
    path = folder / "model.pt2"
    torch.export.save(program, path)
    return Exported(path, [partial(_on_pytorch, program)])


def _pte(subject: Subject, folder: Path, delegate: bool = False) -> Exported:
    # ExecuTorch takes many seconds to import, and most runs that replay one finding do not need it.
    import executorch.kernels.quantized  # noqa: F401  (registers the out variants that the exporter looks for)
    from executorch.backends.xnnpack.partition.xnnpack_partitioner import XnnpackPartitioner
    from executorch.exir.passes.init_mutable_pass import InitializedMutableBufferPass

    partitioner = XnnpackPartitioner() if delegate else None
    states = [buffer.name.removeprefix("self.") for buffer in subject.program.buffers]
    passes = [InitializedMutableBufferPass(states)]
    path = save_pte(subject.export(bounded=True), folder / "model.pte", partitioner, passes=passes)
    return Exported(path, [partial(_on_decomposed, subject, True), partial(_on_executorch, path, subject.calls[0])])


def _ptl(subject: Subject, folder: Path) -> Exported:
    model = subject.model()
    with torch.no_grad():
        traced = torch.jit.trace(model, copied(subject.calls[0]), check_trace=False)
        for buffer, fresh in zip(model.buffers(), subject.model().buffers(), strict=True):
            buffer.copy_(fresh)  # tracing has made one call
    path = folder / "model.ptl"
    traced._save_for_lite_interpreter(str(path))
    return Exported(path, [lambda: partial(eager, _load_for_lite_interpreter(str(path)))])


def _onnx_by_torchscript(subject: Subject, folder: Path) -> Exported:
    program = subject.program
    if "index_add" in program.source():
        raise ValueError("the exporter warns that its index_add loses all but one update to an index")
    names = [item.value.name for item in program.inputs]
    dynamic_axes = {
        name: {axis: "size_" + "_".join(map(str, item.value.shape[axis])) for axis in axes}
        for name, item, axes in zip(names, program.inputs, program.dynamic_axes(), strict=True)
    }
    # The older opsets have no operator for layer norm or GELU, so the exporter spells them out.
    opset = (14, 16, 17, 18, 20)[program.seed % 5]
    path = folder / "model.onnx"
    sample = copied(subject.calls[0])
    torch.onnx.export(
        subject.model(), sample, path, dynamo=False, opset_version=opset, input_names=names, dynamic_axes=dynamic_axes
    )
    return _checked_onnx(subject, path, [])


def _onnx_by_dynamo(subject: Subject, folder: Path) -> Exported:
    opset = (18, 20, 21, 23)[subject.program.seed % 4]
    path = folder / "model.onnx"
    torch.onnx.export(subject.export(), f=path, opset_version=opset, external_data=False, verbose=False)
    return _checked_onnx(subject, path, [partial(_on_decomposed, subject, False)])


def _checked_onnx(subject: Subject, path: Path, witnesses: list[Callable[[], Runner]]) -> Exported:
    """Raises if the exporter wrote an invalid file, or one whose signature is not that of the program."""
    onnx.checker.check_model(path, full_check=True)
    model = onnx.load(path)
    names = [item.value.name for item in subject.program.inputs]
    if [item.name for item in model.graph.input] != names:
        raise ValueError("the exporter dropped an input")
    dtypes = [onnx.helper.tensor_dtype_to_np_dtype(item.type.tensor_type.elem_type) for item in model.graph.output]
    if dtypes != [output.dtype for output in eager(subject.model(), subject.calls[0])]:
        raise ValueError("the exporter changed the dtype of an output")
    has_float64 = (
        any(tensor.dtype == torch.float64 for tensor in subject.calls[0]) or "float64" in subject.program.source()
    )
    if has_float64 and any(node.op_type.endswith("Normalization") for node in model.graph.node):
        raise ValueError("the file has a float64 norm's epsilon only as a float32")
    return Exported(path, [*witnesses, partial(_on_reference_evaluator, model, names)])


def _on_pytorch(program: ExportedProgram) -> Runner:
    module = program.module()
    for name, buffer in list(module.named_buffers()):
        setattr(module, name, buffer.clone())
    return partial(eager, module)


def _on_decomposed(subject: Subject, bounded: bool) -> Runner:
    return _on_pytorch(subject.export(bounded).run_decompositions())


def _on_executorch(path: Path, sample: Inputs) -> Runner:
    from conformance.runtime import on_executorch

    try:
        eager(on_executorch(path), sample)
    except RuntimeError as error:
        if str(error).endswith("error: 0x10"):  # a delegate's result does not have the shape that the file planned
            raise
        raise NotImplementedError("ExecuTorch lacks a kernel, or one for these dtypes") from error
    return partial(eager, on_executorch(path))


def _on_reference_evaluator(model: onnx.ModelProto, names: list[str]) -> Runner:
    if model.opset_import[0].version < 19 and any(node.op_type == "DequantizeLinear" for node in model.graph.node):
        model = onnx.version_converter.convert_version(model, 19)  # the evaluator has no earlier DequantizeLinear
    evaluator = ReferenceEvaluator(model)

    def run(inputs: Inputs) -> list[np.ndarray]:
        feeds = dict(zip(names, to_values(inputs), strict=True))
        return [np.asarray(output) for output in evaluator.run(None, feeds)]

    return run


_EXPORTERS: dict[str, Callable[[Subject, Path], Exported]] = {
    "pt2": _pt2,
    "pt2-decomposed": partial(_pt2, decompose=True),
    "pte": _pte,
    "pte-xnnpack": partial(_pte, delegate=True),
    "ptl": _ptl,
    "onnx-torchscript": _onnx_by_torchscript,
    "onnx-dynamo": _onnx_by_dynamo,
}
