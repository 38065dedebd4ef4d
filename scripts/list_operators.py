"""Prints docs/operators.md from the table of lowerings. `make operator-list`."""

import textwrap
from collections import defaultdict

from torchless._ops import LOWERINGS

_INTERNAL = ("torchless", "xnnpack", "qnnpack", "executorch_prim")
_HEAD = """\
# Operators

Generated from the table of lowerings by `make operator-list`. An operator's in-place form (`add_`) and its ExecuTorch
out variant (`add.out`) come with it. Overloads other than the default are in brackets; `python` is arithmetic on
symbolic sizes and scalars. [Formats](formats.md) has the control flow, the XNNPACK nodes and the known differences
from PyTorch. `torchless inspect` tells you whether one particular file will run.
"""


def page() -> str:
    namespaces: dict[str, dict[str, list[str]]] = defaultdict(lambda: defaultdict(list))
    for operator in sorted(LOWERINGS):
        namespace, name, overload = operator.split(".")
        if namespace not in _INTERNAL:
            namespaces[namespace][name].append(overload)
    sections = [_HEAD]
    for namespace, names in namespaces.items():
        entries = [
            f"`{name}`" + ("" if found == ["default"] else f"[{'|'.join(found)}]") for name, found in names.items()
        ]
        listing = textwrap.fill(", ".join(entries), 120, break_long_words=False)
        sections.append(
            f"## {namespace}: {len(names)} operators, {sum(map(len, names.values()))} overloads\n\n{listing}\n"
        )
    return "\n".join(sections)


if __name__ == "__main__":
    print(page(), end="")
