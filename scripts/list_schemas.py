"""Prints PyTorch's operator schemas in the form that `torchless._formats.schemas` reads. `make schemas` runs it."""

import keyword
import re

import torch

from torchless._formats.schemas import NAMESPACES

# No program that is saved for inference on dense tensors calls these.
LEFT_OUT = re.compile(
    r"backward|_foreach_|_fused_(adam|sgd|adagrad)|_test_|sparse|_jvp|_amp_|cufft|cudnn|miopen|mkldnn"
)
KEPT = ("prim::is_sparse", "prim::is_sparse_csr", "prim::is_mkldnn")


def type_of(argument: torch.Argument) -> str:
    """A list that one number may stand for is spelled `Sized[int, 2]`."""
    text = argument.type.annotation_str
    return re.sub(r"List\[(\w+)\]", rf"Sized[\1, {argument.N}]", text) if argument.N else text


def line(schema: torch.FunctionSchema) -> str:
    parameters = []
    for argument in schema.arguments:
        if argument.kwarg_only and "*" not in parameters:
            parameters.append("*")
        name = f"{argument.name}_" if keyword.iskeyword(argument.name) else argument.name
        default = f" = {argument.default_value!r}" if argument.has_default_value() else ""
        parameters.append(f"{name or f'_{len(parameters)}'}: {type_of(argument)}{default}")
    declaration, _, results = str(schema).rpartition(" -> ")
    if declaration.endswith("...)"):
        parameters.append("*rest")
    returns = "..." if results == "..." else f"[{', '.join(map(type_of, schema.returns))}]"
    return f"{schema.name} {schema.overload_name or '-'} ({', '.join(parameters)}) -> {returns}"


def main() -> None:
    print(f"The operator schemas of torch {torch.__version__.partition('+')[0]}, written by scripts/list_schemas.py")
    names = {schema.name for schema in torch._C._jit_get_all_schemas() if schema.name.startswith(NAMESPACES)}
    for name in sorted(names):
        if name in KEPT or not LEFT_OUT.search(name):
            for schema in torch._C._jit_get_schemas_for_operator(name):  # in the order in which TorchScript tries them
                if not any(argument.is_out for argument in schema.arguments):
                    print(line(schema))


if __name__ == "__main__":
    main()
