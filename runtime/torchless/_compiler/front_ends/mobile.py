"""A `.ptl` or TorchScript file. A method that cannot be one graph is compiled in segments, as it is called."""

import re
import tempfile
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

import numpy as np
from msgspec.structs import replace

from torchless._compiler.checking import Fused
from torchless._compiler.checking.samples import in_order
from torchless._compiler.front_ends.exported import ExportedProgram
from torchless._compiler.front_ends.wholes import whole_method
from torchless._compiler.straight import examples
from torchless._compiler.straight.assumptions import Example
from torchless._compiler.straight.symbols import NotStraightError
from torchless._compiler.weights import WeightStore
from torchless._core.errors import InvalidArgumentError, InvalidProgramError, Missing
from torchless._core.manifest import CompiledMethod, Graph, Manifest, Request
from torchless._core.signature import Bundle, Signature, Spec, Value
from torchless._engine.inputs import check_inputs
from torchless._engine.jobs import JobRunner
from torchless._engine.samples import Samples
from torchless._engine.target import Target
from torchless._formats.bytecode import Function
from torchless._formats.limits import require_tensors_within
from torchless._formats.read import read_bytecode
from torchless._formats.source import Source, well_typed
from torchless._graph.aliasing import functional_form
from torchless._ops import lowering_of
from torchless._script import schemas
from torchless._script.interpreter import Interpreter
from torchless._script.operators import lowered_name
from torchless._script.program import Program, finished

_METAL = ("metal::", "metal_prepack::", "metal_prepack_unet::")
_BUNDLING = re.compile(r"get_(all|num)_bundled_inputs.*|get_bundled_inputs_.*|_generate_bundled_.*|_inflate_helper_.*")


class MobileFile:
    """The front end for bytecode."""

    def __init__(self, source: Source, jobs: JobRunner) -> None:
        self._jobs = jobs
        self._source = source
        self._wholes: dict[str, ExportedProgram] = {}
        self._guessed: set[str] = set()
        self._why_interpreted: dict[str, str] = {}
        bytecode = read_bytecode(source.program, source.max_bytes)
        self._bytecode = bytecode
        self.format = "ptl" if bytecode.is_mobile else "torchscript"
        methods = {name: bytecode.methods[name] for name in source.chosen(bytecode.methods)}
        if not methods:
            raise InvalidProgramError("the module has no methods")
        used = {lowered_name(operator) for function in bytecode.functions.values() for operator in function.operators}
        self.missing: list[Missing] = []
        self._lowered = frozenset(filter(_has_lowering, used))
        self._interpreter = Interpreter(bytecode, self._lowered)
        self.signatures = {name: well_typed(self._signature(name, method)) for name, method in methods.items()}
        for function in bytecode.functions.values():
            if function.name.endswith(".__setstate__"):
                self._check_operators(function, is_needed=True)
        self.stateful = {name for name, method in methods.items() if _sets_attributes(method)}
        self.bundled: dict[str, list[Bundle]] = {}
        if not self.missing:
            self._load_bundled_inputs()
        inputs = (value for bundles in self.bundled.values() for bundle in bundles for value in bundle.inputs)
        require_tensors_within(source.max_bytes, (*bytecode.weights, *inputs))

    def find_wholes(self, samples: Samples) -> None:
        """Makes one graph of each method that allows it, if the types of its inputs are known or can be guessed."""
        wanted = {name: self._examples(name, samples) for name in self.signatures}
        if not any(wanted.values()):
            return
        with self._running() as program:
            for index, (name, given) in enumerate(wanted.items()):
                try:
                    if given:
                        signature = self.signatures[name]
                        stem = f"method-{index}"
                        self._wholes[name] = whole_method(self._bytecode, program, self._jobs, signature, given, stem)
                except NotStraightError as error:
                    if error.is_lasting and name not in self._guessed:
                        self._why_interpreted[name] = str(error)

    def save(self, folder: Path, weights: WeightStore, request: Request) -> Manifest:
        methods = {}
        for name, signature in self.signatures.items():
            bundles = tuple(weights.bundle(bundle) for bundle in self.bundled.get(name, ()))
            method = CompiledMethod(signature, Graph(None, (), ()), why_interpreted=self._why_interpreted.get(name))
            if name in self._wholes:
                method = self._wholes[name].save(folder, weights, request).methods[name]
            methods[name] = replace(method, bundled=bundles)
        return Manifest(request, self.format, methods, lowered=self._lowered, stateful=tuple(self.stateful))

    def fused(self, name: str, graph: Graph, folder: Path, weights: WeightStore) -> Fused:
        return self._wholes[name].fused(name, graph, folder, weights)

    def published(self, manifest: Manifest) -> Manifest:
        """Gives each whole method its file's signature again, since it still takes inputs of any dtype and shape."""
        methods = dict(manifest.methods)
        for name in self._wholes:
            method = methods[name]
            signature = self.signatures[name]
            if name in self._guessed and not method.graph.is_checked:
                methods[name] = CompiledMethod(signature, Graph(None, (), ()))
                continue
            signature = replace(signature, warnings=(*signature.warnings, *method.signature.warnings))
            traits = replace(method.traits, fixed_cost=False)  # a call may have to be interpreted
            methods[name] = replace(method, signature=signature, whole=method.signature, traits=traits)
        return replace(manifest, methods=methods)

    def _examples(self, name: str, samples: Samples) -> list[Example] | None:
        signature = self.signatures[name]
        if signature.is_helper or signature.uncallable:
            return None
        if name in self.stateful:
            self._why_interpreted[name] = "it sets attributes"
            return None
        if any(spec.tag != "Tensor" or spec.nullable for spec in signature.inputs):
            self._why_interpreted[name] = "it takes other values than tensors"
            return None
        calls = [bundle.inputs for bundle in self.bundled.get(name, ())]
        calls.append(self._bytecode.traced_inputs.get(name, ()))
        for sample in samples.get(name, ())[:1]:
            with suppress(InvalidArgumentError):
                calls.insert(0, in_order(sample, signature))
        known = (examples.of_call(inputs) for inputs in calls if len(inputs) == len(signature.inputs))
        found = next(filter(None, known), None)
        if found is None:
            self._guessed.add(name)
        return found or examples.guessed(signature)

    @contextmanager
    def _running(self) -> Iterator[Program]:
        """The program in a folder of its own, for the calls that the load makes."""
        with tempfile.TemporaryDirectory() as folder:
            Path(folder, "program").write_bytes(self._source.program)
            yield Program(Path(folder), Target.of(None, 1), self._lowered, self._jobs)

    def _signature(self, name: str, function: Function) -> Signature:
        inputs, why_uncallable = schemas.inputs_of(function)
        outputs = schemas.outputs_of(function)
        is_helper = bool(_BUNDLING.fullmatch(name))
        calls = (function.operators[index] for opcode, index, _ in function.instructions if opcode in ("OP", "OPN"))
        traced = () if self._bytecode.is_mobile else self._bytecode.traced_inputs.get(name, ())
        return Signature(
            name,
            _with_samples(inputs, traced if len(traced) == len(inputs) else ()),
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

    def _load_bundled_inputs(self) -> None:
        """Runs the methods that return the bundled inputs. Random inputs are drawn here, once."""
        getters = {name: f"get_all_bundled_inputs_for_{name}" for name in self.signatures}
        if "forward" in getters and getters["forward"] not in self._bytecode.methods:
            getters["forward"] = "get_all_bundled_inputs"
        getters = {name: getter for name, getter in getters.items() if getter in self._bytecode.methods}
        if not getters:
            return
        with self._running() as program:
            for name, getter in getters.items():
                signature = self.signatures[name]
                try:
                    self.bundled[name] = _bundles(program, signature, getter, self._jobs)
                    first = self.bundled[name][0].inputs if self.bundled[name] else ()
                    signature = replace(signature, inputs=_with_samples(signature.inputs, first))
                except (InvalidArgumentError, ValueError, MemoryError) as error:
                    warnings = (*signature.warnings, f"its bundled inputs cannot be used: {error}")
                    signature = replace(signature, warnings=warnings)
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


def _with_samples(inputs: Sequence[Spec], values: Sequence[Value]) -> tuple[Spec, ...]:
    """Returns the specs, with these dtypes, shapes and other values as their examples."""
    specs = list(inputs)
    for index, value in enumerate(values):
        if isinstance(value, np.ndarray):
            specs[index] = replace(specs[index], sample_dtype=value.dtype.name, sample_shape=value.shape)
        elif not specs[index].has_default:
            specs[index] = replace(specs[index], value=value)
    return tuple(specs)


def _has_lowering(op: str) -> bool:
    functional, _ = functional_form(op) or (op, 0)
    return lowering_of(functional) is not None
