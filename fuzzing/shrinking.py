"""Makes a program smaller for as long as it still shows its fault."""

from collections.abc import Callable, Iterator
from dataclasses import replace

from fuzzing.program import Input, Program, names_in


def shrink(program: Program, shows_fault: Callable[[Program], bool]) -> Program:
    tried = {program}
    while True:
        for candidate in map(Program.pruned, _simpler(program)):
            if candidate in tried or not candidate.inputs or not candidate.outputs:
                continue
            tried.add(candidate)
            if shows_fault(candidate):
                program = candidate
                break
        else:
            return program


def _simpler(program: Program) -> Iterator[Program]:
    """Programs with less in them. Those that drop the most come first."""
    if len(program.outputs) > 1:
        for name in program.outputs:
            yield replace(program, outputs=(name,))
        for name in program.outputs:
            yield replace(program, outputs=tuple(other for other in program.outputs if other != name))
    for index in reversed(range(len(program.statements))):
        yield from _without_statement(program, index)


def _without_statement(program: Program, index: int) -> Iterator[Program]:
    statement = program.statements[index]
    rest = replace(program, statements=program.statements[:index] + program.statements[index + 1 :])
    if statement.result is None:
        yield rest
    elif statement.result.name not in program.outputs:
        yield replace(rest, inputs=(*program.inputs, Input(statement.result, seed=index)))
    elif not any(statement.result.name in names_in(other.code) for other in rest.statements):
        operands = sorted(name for name in names_in(statement.code) if name.startswith("v"))
        outputs = [name for name in program.outputs if name != statement.result.name]
        yield replace(rest, outputs=tuple(dict.fromkeys([*outputs, *operands])))
