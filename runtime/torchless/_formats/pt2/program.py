"""Puts an exported program together: its weights, its user's inputs and outputs, and its graph."""

import re
from collections.abc import Sequence
from typing import Any

from torchless._core.errors import InvalidProgramError, Missing, UnsupportedError
from torchless._core.expressions import Size, sizes_in
from torchless._core.signature import SCALAR_TAGS, Signature, Spec
from torchless._formats import pytree
from torchless._formats.archive import Archive
from torchless._formats.limits import identity
from torchless._formats.pt2.constraints import Constraints
from torchless._formats.pt2.graph import GraphReader, Tally, argument_name
from torchless._formats.pt2.package import Package, open_package
from torchless._formats.pt2.samples import read_samples
from torchless._formats.pt2.schema import Json, hint_of, member, text_of
from torchless._formats.pt2.subclasses import Subclass
from torchless._formats.source import Source, entry, require
from torchless._formats.torch_save import Wrapper
from torchless._graph.ir import Argument, Instruction, Method, Node, Program, Region, TensorType, Value

_WEIGHT_NAMES = {"parameter": "parameter_name", "buffer": "buffer_name", "tensor_constant": "tensor_constant_name"}


def read(source: Source) -> Program:
    source.chosen(["forward"])
    package = open_package(Archive(source.program, source.max_bytes), source.model_name)
    return Program("pt2", {"forward": _Reader(package).method()})


class _Reader:
    def __init__(self, package: Package) -> None:
        self._package = package
        self._module = package.program["graph_module"]
        self._graph = GraphReader(self._module["graph"], Tally())
        self._call_signature: Json = self._module["module_call_graph"][0].get("signature")
        require(self._call_signature, "it does not say how its graph is called")
        self._weights: dict[str, Value] = {}
        self._tied: dict[object, Value] = {}

    def method(self) -> Method:
        specs = [member(spec) for spec in self._module["signature"]["input_specs"]]
        require(
            len(specs) == len(self._module["graph"]["inputs"]), "its signature and its graph differ in their inputs"
        )
        pairs = list(zip(specs, self._module["graph"]["inputs"], strict=True))
        arguments = [self._input(*spec, given) for spec, given in pairs]
        user_inputs = [value for (kind, _), value in zip(specs, arguments, strict=True) if kind.endswith("_input")]
        outputs = self._outputs(self._graph.read(arguments))
        body = Region([value for value in user_inputs if isinstance(value, Value)], self._graph.nodes, outputs)
        buffers = [spec["buffer_name"] for kind, spec in specs if kind == "buffer"]
        attributes = {name: self._weights[name] for name in buffers if self._weights[name].data is not None}
        samples = read_samples(self._package.samples, pytree.leaf_paths(self._call_signature["in_spec"]))
        return Method(
            self._signature(user_inputs, outputs, attributes), body, attributes, self._graph.tally.missing, samples
        )

    def _input(self, kind: str, spec: Json, given: Json) -> Argument:
        if kind in _WEIGHT_NAMES:
            name = spec[_WEIGHT_NAMES[kind]]
            self._weights[name] = self._weight(name, given)
            return self._weights[name]
        if kind not in ("user_input", "constant_input"):
            self._graph.tally.missing.append(Missing("feature", f"{kind} inputs", "only tensors and scalars are run"))
            return Value(kind)
        member_kind, value = member(given)
        if member_kind == "as_tensor" or (member_kind == "as_sym_int" and value.get("as_name")):
            return self._graph.declare(given)
        if member_kind not in ("as_none", "as_int", "as_float", "as_bool", "as_string"):
            raise UnsupportedError(f"an input of kind {member_kind.removeprefix('as_')} is not supported")
        if member_kind == "as_none":
            return None
        return float(value) if member_kind == "as_float" else value

    def _weight(self, name: str, given: Json) -> Value:
        if name not in self._package.tensors:
            raise InvalidProgramError(f"the archive lacks the weight {name}")
        data = self._package.tensors[name]
        if isinstance(data, UnsupportedError):
            self._graph.tally.missing.append(Missing("data", name, str(data)))
            return Value(name)
        if isinstance(data, Wrapper):
            return Subclass(name, wrapper=data)
        recorded = self._graph.declare(given).type
        if not isinstance(recorded, TensorType) or (recorded.dtype, recorded.shape) != (data.dtype, data.shape):
            raise InvalidProgramError(f"the weight {name} is {data.dtype}{list(data.shape)}, unlike the graph's")
        return self._tied.setdefault(identity(data) if data.size else object(), Value(name, recorded, data))

    def _outputs(self, results: list[Argument]) -> list[Argument]:
        """The user's outputs. A functional graph also returns its buffers' new values, which are written back."""
        specs = [member(spec) for spec in self._module["signature"]["output_specs"]]
        require(len(specs) == len(results), "its signature and its graph differ in their outputs")
        if any(kind in ("buffer_mutation", "parameter_mutation") for kind, _ in specs):
            # A result may be a view of a buffer, and must not see the writes.
            results = [self._append("aten.clone.default", r) if _is_tensor(r) else r for r in results]
        for (kind, spec), result in zip(specs, results, strict=True):
            if kind in ("buffer_mutation", "parameter_mutation"):
                name = spec[kind.replace("mutation", "name")]
                require(name in self._weights, f"it writes to {name}, which it does not have")
                self._append("aten.copy_.default", self._weights[name], result)
            elif kind not in ("user_output", "user_input_mutation", "token"):
                raise UnsupportedError("this graph computes gradients; export the model for inference")
        return [result for (kind, _), result in zip(specs, results, strict=True) if kind == "user_output"]

    def _append(self, op: str, *args: Value) -> Value:
        nodes = self._graph.nodes
        result = args[0].like()
        nodes.append(Node(op, list(args), {}, [result], nodes[-1].instruction if nodes else Instruction(0, op)))
        return result

    def _signature(self, inputs: list[Argument], outputs: list[Argument], attributes: dict[str, Value]) -> Signature:
        named_tuples = self._module.get("treespec_namedtuple_fields")
        paths = [self._by_name(path) for path in pytree.leaf_paths(self._call_signature["in_spec"], named_tuples)]
        if len(paths) != len(inputs):
            raise InvalidProgramError(f"the signature has {len(paths)} inputs, and the graph has {len(inputs)}")
        constraints = Constraints(self._varying(inputs), self._package.program["range_constraints"])
        frozen = {index for index, value in enumerate(inputs) if not isinstance(value, Value)}
        constraints.add_guards(self._package.program.get("guards_code", []), _guard_paths(paths), frozen)
        for size in (size for guard in constraints.guards for size in sizes_in(guard)):
            value = inputs[size.input]
            axes = range(len(value.type.shape)) if _is_tensor(value) else [None]
            require(size.axis in axes or value.type is None, "a guard is about a size that its input does not have")
        input_names = pytree.unique([".".join(map(str, path)) for path in paths])
        output_names = pytree.names(
            pytree.leaf_paths(self._call_signature["out_spec"], named_tuples), len(outputs), "output"
        )

        def specs(names: Sequence[str], values: Sequence[Argument]) -> tuple[Spec, ...]:
            return tuple(self._spec(name, value, constraints) for name, value in zip(names, values, strict=True))

        return Signature(
            "forward",
            specs(input_names, inputs),
            specs(output_names, outputs),
            dict(self._graph.tally.operators),
            self._graph.tally.instructions,
            tuple(constraints.guards),
            specs(list(attributes), list(attributes.values())),
        )

    def _by_name(self, path: pytree.Path) -> pytree.Path:
        """A path into `(args, kwargs)`, made to start with the argument's name."""
        require(len(path) >= 2, "its inputs are not arguments and keyword arguments")
        group, key, *rest = path
        if group == 1 or not isinstance(key, int):
            return key, *rest
        names = self._call_signature.get("forward_arg_names")
        if names:
            return entry(names, key, "argument"), *rest
        # Before torch 2.5 only the placeholders have names, which for a leaf argument is its own. In torch 2.3 one
        # that is not a tensor has none.
        specs = [member(spec) for spec in self._module["signature"]["input_specs"]]
        names = [_input_name(kind, spec) for kind, spec in specs if kind.endswith("_input")]
        paths = pytree.leaf_paths(self._call_signature["in_spec"], self._module.get("treespec_namedtuple_fields"))
        name = entry(names, paths.index(path), "input")
        return (name or f"input_{key}",)

    def _varying(self, inputs: list[Argument]) -> dict[Size, str]:
        """The expression for each size of the inputs that is not fixed."""
        dims: dict[Size, Any] = {}
        for index, value in enumerate(inputs):
            if _is_tensor(value):
                dims |= {Size(index, axis): dim for axis, dim in enumerate(value.type.shape)}
            elif isinstance(value, Value):
                sizes = self._module["graph"]["sym_int_values"]
                if value.name in sizes:
                    dims[Size(index)] = text_of(sizes[value.name])
                else:
                    require(self._graph.tally.missing, f"the graph records no type for its input {value.name}")
        return {size: text for size, text in dims.items() if isinstance(text, str)}

    def _spec(self, name: str, value: Argument, constraints: Constraints) -> Spec:
        if not isinstance(value, Value):
            if type(value) not in SCALAR_TAGS:
                raise UnsupportedError(f"{name} is neither a tensor nor a scalar")
            return Spec.of_literal(name, value)
        if value.type is None:
            if not self._graph.tally.missing:  # a node that was refused leaves its results without one
                raise InvalidProgramError(f"the graph records no type for {name}")
            return Spec(name, "Tensor")
        if not isinstance(value.type, TensorType):
            traced = self._module["graph"]["sym_int_values"].get(value.name)
            return Spec(name, SCALAR_TAGS[value.type], value=hint_of(traced) if traced else None)
        shape = value.type.shape
        layout = value.type.layout
        return Spec(
            name,
            "Tensor",
            value.type.dtype.name,
            shape=tuple(size if isinstance(size, int) else -1 for size in shape),
            max_shape=tuple(constraints.upper_bound(size) if isinstance(size, str) else size for size in shape),
            sample_shape=layout.sizes if layout else None,
            dim_order=tuple(sorted(range(len(shape)), key=lambda axis: -layout.strides[axis])) if layout else None,
        )


def _input_name(kind: str, spec: Json) -> str | None:
    if kind == "user_input":
        return argument_name(spec["arg"])
    return spec["name"] if kind == "constant_input" else None


def _guard_paths(paths: Sequence[pytree.Path]) -> dict[pytree.Path, int]:
    """Every way that a guard may name each input. The members of `*args` are called `args_0` in the signature."""
    found: dict[pytree.Path, int] = {}
    for index, (name, *rest) in enumerate(paths):
        found["flat_args", index] = index
        numbered = re.fullmatch(r"(.+)_(\d+)", str(name))
        if numbered:
            found[numbered[1], int(numbered[2]), *rest] = index
    return found | {path: index for index, path in enumerate(paths)}


def _is_tensor(value: Argument) -> bool:
    return isinstance(value, Value) and isinstance(value.type, TensorType)
