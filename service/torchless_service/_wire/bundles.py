"""Sets of inputs with their expected outputs."""

from torchless import Bundle, InvalidArgumentError, MethodMeta
from torchless_service._wire import values
from torchless_service._wire.requests import inputs_by_name, read_safetensors, value_of
from torchless_service._wire.tensors import Array, excerpt


def encode_bundle(bundle: Bundle) -> values.Json:
    expected = [values.encode(value) for value in bundle.expected or () if value is not ...]
    encoded = {"inputs": [values.encode(value) for value in bundle.inputs]}
    if expected:
        encoded["expected"] = expected
    return encoded


def decode_bundle(body: bytes, meta: MethodMeta) -> Bundle:
    """A safetensors file keyed by the names of inputs and outputs. `expected.NAME` is always an output."""
    input_names = [spec["name"] for spec in meta["inputs"]]
    output_names = [spec["name"] for spec in meta["outputs"] or ()]
    inputs: dict[str, Array] = {}
    expected: dict[str, Array] = {}
    for key, array in read_safetensors(body).items():
        name = key.removeprefix("expected.")
        if key in input_names:
            inputs[key] = array
        elif name in output_names:
            expected[name] = array
        else:
            raise InvalidArgumentError(f"{excerpt(key)} is none of the inputs {input_names} or outputs {output_names}")
    specs = meta["outputs"] if expected else ()
    # An ellipsis stands for an output that is not to be compared.
    outputs = [value_of(expected[spec["name"]], spec) if spec["name"] in expected else ... for spec in specs]
    return Bundle(inputs_by_name(inputs, meta), outputs or None)
