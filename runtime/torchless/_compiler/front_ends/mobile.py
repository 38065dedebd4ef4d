"""A `.ptl` is compiled as it is called. At load it is only described, checked, and asked for its bundled inputs."""

import re
import tempfile
from collections import Counter
from pathlib import Path

import msgspec
import numpy as np

from torchless._compiler.weights import WeightStore
from torchless._core.errors import InvalidArgumentError, InvalidProgramError, Missing
from torchless._core.manifest import CompiledMethod, Graph, Manifest, Request
from torchless._core.signature import Bundle, Signature, Spec
from torchless._engine.inputs import check_inputs
from torchless._engine.jobs import JobRunner
from torchless._engine.target import Target
from torchless._formats import ptl
from torchless._formats.limits import require_tensors_within
from torchless._formats.ptl.bytecode import Function
from torchless._formats.source import Source, well_typed
from torchless._graph.aliasing import functional_form
from torchless._ops import LOWERINGS
from torchless._script import schemas
from torchless._script.interpreter import Interpreter
from torchless._script.operators import lowered_name
from torchless._script.program import Program, finished

_METAL = ("metal::", "metal_prepack::", "metal_prepack_unet::")
_BUNDLING = re.compile(r"get_(all|num)_bundled_inputs.*|get_bundled_inputs_.*|_generate_bundled_.*|_inflate_helper_.*")
# These operators have fewer arguments than their lowering, which serves a longer overload too. The key says how many.
_FEWER_ARGUMENTS = {
    1: """round avg_pool1d _convolution.deprecated squeeze squeeze_copy broadcast_to meshgrid scatter.src scatter.value
        norm.ScalarOpt_dim embedding_bag _assert_async _unique""",
    2: "max_unpool2d max min _aminmax any _is_any_true all _is_all_true ravel",
    3: "norm.Scalar",
    4: "convolution",
}


class MobileFile:
    """The front end for PyTorch Mobile's bytecode. It saves a manifest, and no graphs."""

    format = "ptl"

    def __init__(self, source: Source, jobs: JobRunner) -> None:
        self._jobs = jobs
        bytecode = ptl.read(source.program, source.max_bytes)
        self._bytecode = bytecode
        methods = {name: bytecode.methods[name] for name in source.chosen(bytecode.methods)}
        if not methods:
            raise InvalidProgramError("the .ptl file has no methods")
        used = {lowered_name(operator) for function in bytecode.functions.values() for operator in function.operators}
        self.missing: list[Missing] = []
        counts = {op: count_arguments(op) for op in used}
        self._argument_counts = {op: count for op, count in counts.items() if count is not None}
        self._interpreter = Interpreter(bytecode, self._argument_counts)
        self.signatures = {name: well_typed(self._signature(name, method)) for name, method in methods.items()}
        for function in bytecode.functions.values():
            if function.name.endswith(".__setstate__"):
                self._check_operators(function, is_needed=True)
        self.stateful = {name for name, method in methods.items() if _sets_attributes(method)}
        self.bundled: dict[str, list[Bundle]] = {}
        if not self.missing:
            self._load_bundled_inputs(source)
        inputs = (value for bundles in self.bundled.values() for bundle in bundles for value in bundle.inputs)
        require_tensors_within(source.max_bytes, (*bytecode.weights, *inputs))

    def save(self, folder: Path, weights: WeightStore, request: Request) -> Manifest:
        methods = {}
        for name, signature in self.signatures.items():
            bundles = tuple(weights.bundle(bundle) for bundle in self.bundled.get(name, ()))
            methods[name] = CompiledMethod(signature, Graph(None, (), ()), {}, bundles)
        return Manifest(request, self.format, methods, lowered=self._argument_counts, stateful=tuple(self.stateful))

    def _signature(self, name: str, function: Function) -> Signature:
        inputs, why_uncallable = schemas.inputs_of(function)
        outputs = schemas.outputs_of(function)
        is_helper = bool(_BUNDLING.fullmatch(name))
        calls = (function.operators[index] for opcode, index, _ in function.instructions if opcode in ("OP", "OPN"))
        return Signature(
            name,
            tuple(inputs),
            tuple(outputs or ()),
            dict(Counter(map(str, calls))),
            len(function.instructions),
            outputs_vary=outputs is None,
            uncallable=why_uncallable,
            is_helper=is_helper,
            warnings=self._check_operators(function, is_needed=why_uncallable is None and not is_helper),
        )

    def _check_operators(self, function: Function, is_needed: bool) -> tuple[str, ...]:
        """Adds the function's unsupported operators to `missing`, which refuses the load, or returns warnings.

        A warning is enough if a jump may skip the operator, or the function is not needed. Metal is always refused.
        """
        jumps = [
            (index, index + offset)
            for index, (opcode, offset, _) in enumerate(function.instructions)
            if opcode in ("JF", "JMP", "LOOP")
        ]
        warnings = []
        for index, name in self._interpreter.unsupported(function).items():
            if name.startswith(_METAL):
                reason = "it runs on Apple's Metal GPUs; save the model with optimize_for_mobile(backend='cpu')"
                self.missing.append(Missing("operator", name, reason))
            elif is_needed and not any(start < index < stop for start, stop in jumps):
                self.missing.append(Missing("operator", name))
            else:
                warnings.append(f"{name} is not supported; a call that reaches it fails")
        return tuple(dict.fromkeys(warnings))

    def _load_bundled_inputs(self, source: Source) -> None:
        """Runs the methods that return the bundled inputs. Random inputs are drawn here, once."""
        getters = {name: f"get_all_bundled_inputs_for_{name}" for name in self.signatures}
        if "forward" in getters and getters["forward"] not in self._bytecode.methods:
            getters["forward"] = "get_all_bundled_inputs"
        getters = {name: getter for name, getter in getters.items() if getter in self._bytecode.methods}
        if not getters:
            return
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "program").write_bytes(source.program)
            program = Program(Path(folder), Target.of(None, 1), self._argument_counts, self._jobs)
            for name, getter in getters.items():
                signature = self.signatures[name]
                try:
                    self.bundled[name] = _bundles(program, signature, getter, self._jobs)
                    signature = msgspec.structs.replace(signature, inputs=_with_samples(signature, self.bundled[name]))
                except (InvalidArgumentError, ValueError, MemoryError) as error:
                    warnings = (*signature.warnings, f"its bundled inputs cannot be used: {error}")
                    signature = msgspec.structs.replace(signature, warnings=warnings)
                self.signatures[name] = signature


def _sets_attributes(function: Function) -> bool:
    return any(instruction.opcode == "SET_ATTR" for instruction in function.instructions)


def _bundles(program: Program, signature: Signature, getter: str, jobs: JobRunner) -> list[Bundle]:
    call = program.call(None, jobs)
    input_sets = program.evaluate(call, program.start.copy(call), getter, [])
    if not isinstance(input_sets, list | tuple) or not all(isinstance(given, list | tuple) for given in input_sets):
        raise InvalidArgumentError("they are not a list of tuples")
    bundles = [
        Bundle(finished(call, schemas.flat_inputs(program.methods[signature.name], given))) for given in input_sets
    ]
    for bundle in bundles:
        check_inputs(signature, bundle.inputs)
    return bundles


def _with_samples(signature: Signature, bundles: list[Bundle]) -> tuple[Spec, ...]:
    """Returns the input specs, with the first bundle's dtypes, shapes and other values as their examples."""
    specs = list(signature.inputs)
    for index, value in enumerate(bundles[0].inputs if bundles else ()):
        if isinstance(value, np.ndarray):
            specs[index] = msgspec.structs.replace(
                specs[index], sample_dtype=value.dtype.name, sample_shape=value.shape
            )
        elif not specs[index].has_default:
            specs[index] = msgspec.structs.replace(specs[index], value=value)
    return tuple(specs)


def count_arguments(op: str) -> int | None:
    """The number of arguments in the operator's schema, which bytecode 4 and 5 omit. None if it has no lowering."""
    op, _ = functional_form(op) or (op, 0)  # an in-place operator is counted as its functional form
    lowering = LOWERINGS.get(op)
    if lowering is None:
        return None
    name = op.removeprefix("aten.").removesuffix(".default")
    parameters = list(lowering.parameters)
    if not lowering.takes_placement:
        return len(parameters) - sum(fewer for fewer, names in _FEWER_ARGUMENTS.items() if name in names.split())
    # The schema ends in arguments that say where the result is placed, which the lowering does not name.
    if parameters[-1] != "dtype" or name.startswith("to."):
        return len(parameters) + 1  # a memory format or a generator
    count = len(parameters) + 3  # layout, device and pin_memory
    if "_like" in name or name == "empty.memory_format":
        return count + 1  # memory_format
    if name == "_to_copy":
        return count + 2  # non_blocking and memory_format
    return count
