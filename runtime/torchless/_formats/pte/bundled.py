"""The test cases of a `.bpte`: `devtools/bundled_program/schema/bundled_program_schema.fbs`."""

from torchless._core.signature import Bundle, Value
from torchless._formats.flatbuffer import Table
from torchless._formats.pte.plan import TensorSlot
from torchless._formats.source import require, strided


def read_bundles(data: memoryview) -> dict[str, list[Bundle]]:
    """Reads each method's test cases. A plain `.pte` has none."""
    bundles: dict[str, list[Bundle]] = {}
    if bytes(data[4:6]) != b"BP":
        return bundles
    for suite in Table.root(data).tables(1):
        for case in suite.tables(1):
            inputs = [_value(*value.union(0)) for value in case.tables(0)]
            expected = [_value(*value.union(0)) for value in case.tables(1)]
            bundles.setdefault(suite.string(0), []).append(Bundle(inputs, expected or None))
    return bundles


def _value(kind: int, table: Table) -> Value:
    require(1 <= kind <= 4, f"a bundled value is of unknown kind {kind}")
    if kind != 1:
        scalar: Value = table.number(0, {2: "q", 3: "?", 4: "d"}[kind])
        return scalar
    sizes = tuple(table.numbers(1, "i"))
    order = tuple(table.numbers(3, "B") or range(len(sizes)))
    require(sorted(order) == list(range(len(sizes))), f"a bundled tensor has sizes {sizes} and dim order {order}")
    slot = TensorSlot(table.number(0, "b"), sizes, order, False, 0, None, None, False)
    return strided(table.raw(2), slot.dtype, sizes, slot.layout.strides, 0, "a bundled tensor")
