"""The types of the JSON documents in an archive, as far as the reader looks into them.

A document is held to these before it is read, so that the reader need not doubt the type of each field. They cover
export schemas 5 to 8: https://github.com/pytorch/pytorch/blob/main/torch/_export/serde/schema.py
"""

from typing import Annotated, Literal, NotRequired, TypedDict

from msgspec import Meta

from torchless._formats.source import MAX_RANK, Int64

Float = float | Literal["Infinity", "-Infinity", "NaN"]

# A class with `total=False` is a union, of which one member is set. A member that is unknown here is not checked.


class Hint(TypedDict, total=False):
    as_int: Int64 | None


class SymbolicSize(TypedDict):
    expr_str: str
    hint: NotRequired[Hint | None]


class Size(TypedDict, total=False):
    as_int: Int64 | None
    as_expr: SymbolicSize | None


class Device(TypedDict):
    type: str
    index: NotRequired[int | None]


class TensorMeta(TypedDict):
    dtype: int
    layout: int
    device: Device
    sizes: Annotated[list[Size], Meta(max_length=MAX_RANK)]
    strides: list[Size]
    storage_offset: Size


class Named(TypedDict):
    name: str


class SymbolicScalar(TypedDict, total=False):
    as_name: str | None
    as_int: Int64 | None
    as_float: Float | None
    as_bool: bool | None


class OptionalTensor(TypedDict, total=False):
    as_tensor: Named | str | None


class Complex(TypedDict):
    real: Float
    imag: Float


class Subgraph(TypedDict):
    graph: "Graph"


class Argument(TypedDict, total=False):
    as_tensor: Named | None
    as_tensors: list[Named] | None
    as_optional_tensor: OptionalTensor | None
    as_optional_tensors: list[OptionalTensor] | None
    as_int: Int64 | None
    as_ints: list[Int64] | None
    as_int_lists: list[list[Int64]] | None
    as_float: Float | None
    as_floats: list[Float] | None
    as_complex: Complex | None
    as_bool: bool | None
    as_bools: list[bool] | None
    as_string: str | None
    as_strings: list[str] | None
    as_sym_int: SymbolicScalar | None
    as_sym_ints: list[SymbolicScalar] | None
    as_sym_float: SymbolicScalar | None
    as_sym_floats: list[SymbolicScalar] | None
    as_sym_bool: SymbolicScalar | None
    as_sym_bools: list[SymbolicScalar] | None
    as_scalar_type: int | None
    as_operator: str | None
    as_custom_obj: Named | None
    as_graph: Subgraph | None


class NamedArgument(TypedDict):
    name: str
    arg: Argument


class Node(TypedDict):
    target: str
    inputs: list[NamedArgument]
    outputs: list[Argument]


class Graph(TypedDict):
    inputs: list[Argument]
    outputs: list[Argument]
    nodes: list[Node]
    tensor_values: dict[str, TensorMeta]
    sym_int_values: dict[str, Size]


class UserInput(TypedDict):
    arg: Argument


class Parameter(TypedDict):
    parameter_name: str


class Buffer(TypedDict):
    buffer_name: str


class Constant(TypedDict):
    tensor_constant_name: str


class InputSpec(TypedDict, total=False):
    user_input: UserInput | None
    constant_input: Named | None
    parameter: Parameter | None
    buffer: Buffer | None
    tensor_constant: Constant | None


class OutputSpec(TypedDict, total=False):
    buffer_mutation: Buffer | None
    parameter_mutation: Parameter | None


class GraphSignature(TypedDict):
    input_specs: list[InputSpec]
    output_specs: list[OutputSpec]


class CallSignature(TypedDict):
    in_spec: str
    out_spec: str
    forward_arg_names: NotRequired[list[str] | None]


class ModuleCall(TypedDict):
    signature: NotRequired[CallSignature | None]


class NamedTupleFields(TypedDict):
    field_names: list[str]


class GraphModule(TypedDict):
    graph: Graph
    signature: GraphSignature
    module_call_graph: Annotated[list[ModuleCall], Meta(min_length=1)]
    treespec_namedtuple_fields: NotRequired[dict[str, NamedTupleFields] | None]


class Range(TypedDict):
    min_val: int | float | None
    max_val: int | float | None


class Program(TypedDict):
    graph_module: GraphModule
    range_constraints: dict[str, Range]
    guards_code: NotRequired[list[str]]


class Version(TypedDict):
    major: int


class Versioned(TypedDict):
    """What a program of any schema has."""

    schema_version: NotRequired[Version | int]


class Payload(TypedDict):
    path_name: str
    use_pickle: bool
    tensor_meta: NotRequired[TensorMeta | None]


class Payloads(TypedDict):
    config: dict[str, Payload]
