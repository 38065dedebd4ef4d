"""Turns a method's bytecode into the IR, if its path does not depend on the values or the sizes of its inputs.

The interpreter runs the method on symbols. Every traced method qualifies, and so does a scripted one that tests only
ranks, dtypes and attributes. The result is compiled as a `.pt2` is: once, with sizes that vary.

What the symbols take for granted is guarded, or asserted in the graph. A call that breaks it is interpreted.
"""

from collections.abc import Sequence
from typing import Any

from torchless._compiler.straight.assumptions import Assumptions, Example, RevisedError
from torchless._compiler.straight.operators import leaves_of, relinked
from torchless._compiler.straight.recorder import Recorder
from torchless._compiler.straight.symbols import NotStraightError
from torchless._core.errors import InvalidArgumentError, InvalidProgramError, UnsupportedError
from torchless._core.signature import SCALAR_TAGS, Signature, Spec
from torchless._engine.jobs import JobRunner
from torchless._formats.bytecode import Bytecode
from torchless._graph.ir import Method, Region, TensorType, Value
from torchless._script.call import SharedStateError
from torchless._script.interpreter import Interpreter
from torchless._script.program import Program
from torchless._script.scalars import widened
from torchless._trace import Builder


def as_graph(
    bytecode: Bytecode, program: Program, jobs: JobRunner, signature: Signature, examples: Sequence[Example]
) -> Method:
    """The method for inputs of the examples' dtypes and ranks. Raises NotStraightError if it cannot be one graph."""
    function = bytecode.methods[signature.name]
    if [parameter.type for parameter in function.parameters[1:]] != ["Tensor"] * len(examples):
        raise NotStraightError("it takes other values than tensors")
    if any(instruction.opcode in ("ISINSTANCE", "INTERFACE_CALL") for instruction in function.instructions):
        raise NotStraightError("it looks at the class of a value")
    interpreter = Interpreter(bytecode, program.lowered, relinked)
    assumptions = Assumptions(examples)
    while True:
        try:
            with Builder() as builder:
                call = program.call(program.start, jobs)
                recorder = Recorder(builder, call, bytecode, assumptions, program.start.owners())
                stack = [program.start.module, *recorder.inputs]
                result = interpreter.run(recorder, program.start.constants, function.name, stack)  # type: ignore[arg-type]
                leaves = [widened(leaf) if isinstance(leaf, str) else leaf for leaf in leaves_of(result)]
                outputs = [recorder.argument(leaf) for leaf in leaves]
            break
        except RevisedError:
            continue
        except SharedStateError as error:
            raise NotStraightError("it changes the module's state") from error
        except UnsupportedError as error:
            if not assumptions.fix_all_but_the_batch():
                raise NotStraightError(str(error)) from error
        except (InvalidArgumentError, InvalidProgramError) as error:
            raise NotStraightError(str(error), is_lasting=False) from error

    body = Region([tensor.value for tensor in recorder.inputs], recorder.nodes, outputs)
    names = [spec.name for spec in signature.inputs]
    specs = tuple(_spec(f"output_{index}", output) for index, output in enumerate(outputs))
    return Method(Signature(signature.name, assumptions.specs(names), specs, {}, 0, assumptions.guards()), body)


def _spec(name: str, output: Any) -> Spec:
    if not isinstance(output, Value):
        if type(output) not in SCALAR_TAGS:
            raise NotStraightError(f"it returns a {type(output).__name__}")
        return Spec.of_literal(name, output)
    if not isinstance(output.type, TensorType):
        return Spec(name, "Int")
    shape = tuple(size if isinstance(size, int) else -1 for size in output.type.shape)
    return Spec(name, "Tensor", output.type.dtype.name, shape)
