"""Puts each method together, with the metadata that ExecuTorch's `MethodMeta` gives for it."""

from collections import Counter
from dataclasses import replace

from torchless._core.errors import InvalidProgramError, Missing
from torchless._core.signature import SCALAR_TAGS, Signature, Spec
from torchless._formats import pytree
from torchless._formats.pte.bundled import read_bundles
from torchless._formats.pte.container import Container
from torchless._formats.pte.instructions import Translator
from torchless._formats.pte.plan import KernelCall, ListSlot, Plan, TensorSlot
from torchless._formats.pte.registers import SHARED_MEMORY_ID, Memory
from torchless._formats.source import Source
from torchless._graph.ir import Argument, Method, Program, Region, Value

_DOUBLE_TOLERANCE = (1e-4, 1e-5)  # as in ExecuTorch's Method::set_input


def read(source: Source) -> Program:
    memory = Memory(Container(source.program, source.data))
    tables = {table.string(0): table for table in memory.container.root.tables(1)}
    if not tables:
        raise InvalidProgramError("the program has no methods")
    plans = [Plan(tables[name]) for name in source.chosen(tables)]
    methods = [_method(plan, memory) for plan in plans]
    if memory.shared and len(plans) > 1:
        # A method that only writes a shared buffer cannot tell that it is one until another has been seen to read it.
        methods = [_method(plan, memory) for plan in plans]
    if memory.absent:
        keys = list(memory.absent)
        lack = f"{', '.join(source.data)} lacks weights" if source.data else "the program's weights are external"
        shown = ", ".join(keys[:3]) + (f" and {len(keys) - 3} more" if len(keys) > 3 else "")
        methods[0].missing.append(Missing("data", "a .ptd file", f"{lack}: {shown}"))
    bundles = read_bundles(source.program)
    for method in methods:
        method.bundled = bundles.get(method.signature.name, [])
    return Program("pte", {method.signature.name: method for method in methods})


def _method(plan: Plan, memory: Memory) -> Method:
    translator = Translator(plan, memory)
    registers = translator.registers
    tensors = {index: slot for index, slot in enumerate(plan.values) if isinstance(slot, TensorSlot)}
    for index, slot in tensors.items():
        if slot.address and slot.numel and index not in plan.inputs and _is_known_state(slot, memory):
            registers.declare_state(slot)
    inputs = []
    for index in plan.inputs:
        if index in tensors:
            inputs.append(Value(f"%{index}", replace(tensors[index].type, shape=_input_shape(tensors[index]))))
            registers.write(index, inputs[-1])
    attributes = {
        slot.name: registers.read(index) for index, slot in reversed(tensors.items()) if slot.name is not None
    }
    translator.translate(0, len(plan.instructions))
    outputs = [registers.read(index) for index in plan.outputs]
    named = [_tensor_spec(slot.name, slot) for slot in tensors.values() if slot.name is not None]
    signature = Signature(
        plan.name,
        tuple(_spec(name, plan, index) for name, index in zip(_input_names(plan), plan.inputs, strict=True)),
        tuple(_spec(name, plan, *pair) for name, *pair in zip(_output_names(plan), plan.outputs, outputs, strict=True)),
        dict(Counter(call.name for call in plan.instructions if isinstance(call, KernelCall))),
        len(plan.instructions),
        attributes=tuple(named),
        backends=tuple(backend for backend, _ in plan.delegates),
        memory_planned_buffer_sizes=plan.buffer_sizes,
        double_tolerance=_DOUBLE_TOLERANCE,
        shape_error_code="NotSupported",
    )
    attributes = {name: value for name, value in attributes.items() if value.data is not None}
    return Method(signature, Region(inputs, translator.nodes, outputs), attributes, translator.missing)


def _is_known_state(slot: TensorSlot, memory: Memory) -> bool:
    is_shared = slot.address is not None and slot.address[0] == SHARED_MEMORY_ID
    is_shared = is_shared and (slot.address, slot.scalar_type, slot.numel) in memory.shared
    return slot.name is not None or slot.data_index > 0 or is_shared


def _input_shape(slot: TensorSlot) -> tuple[int | None, ...]:
    """A tensor's shape, with None for each size that may vary. Export never lets one vary whose bound is 0 or 1."""
    return tuple(None if slot.dynamic and size > 1 else size for size in slot.sizes)


def _spec(name: str, plan: Plan, index: int, result: Argument = None) -> Spec:
    slot = plan.values[index]
    if isinstance(slot, TensorSlot):
        return _tensor_spec(name, slot)
    if isinstance(slot, ListSlot | list):
        raise InvalidProgramError(f"{name} of {plan.name} is a list, which ExecuTorch never exports there")
    if isinstance(result, list):
        raise InvalidProgramError(f"{name} of {plan.name} is a scalar, but a list is moved into it")
    if isinstance(result, Value):
        return Spec(name, SCALAR_TAGS[type(slot)])
    return Spec.of_literal(name, slot if result is None else result)


def _tensor_spec(name: str, slot: TensorSlot) -> Spec:
    return Spec(
        name,
        "Tensor",
        slot.dtype.name,
        shape=tuple(-1 if size is None else size for size in _input_shape(slot)),
        max_shape=slot.sizes,
        dim_order=slot.dim_order,
        is_memory_planned=slot.address is not None or slot.data_index != 0,
    )


def _paths(treespec: str) -> list[pytree.Path]:
    """The path to each leaf. ExecuTorch's older, compact syntax gives none, which loses only the names."""
    return pytree.leaf_paths(treespec) if treespec.startswith("[") else []


def _input_names(plan: Plan) -> list[str]:
    paths = [path[1:] for path in _paths(plan.input_tree)]  # without the choice between args and kwargs
    keyed = [path[1:] if path and isinstance(path[0], int) else path for path in paths]
    return pytree.names(keyed, len(plan.inputs), "input")


def _output_names(plan: Plan) -> list[str]:
    """Names the outputs. Inputs that the method writes to come first among them, and are not in the tree."""
    paths = _paths(plan.output_tree)
    return pytree.names([()] * (len(plan.outputs) - len(paths)) + paths, len(plan.outputs), "output")
