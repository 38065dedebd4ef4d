"""Makes the program of a seed."""

from fuzzing.builder import Builder
from fuzzing.patterns import PATTERNS
from fuzzing.program import Program

_ATTEMPTS = 8


def generate(seed: int) -> Program:
    """A few patterns, each of which may read the results of those before it."""
    builder = Builder(seed)
    remaining = builder.pick(1, 2, 2, 3, 3, 4)
    while True:
        (pattern,) = builder.random.choices(list(PATTERNS), list(PATTERNS.values()))
        # A pattern gets several attempts, so that one which is hard to fit is not crowded out by the others.
        if any(builder.attempt(pattern) for _ in range(_ATTEMPTS)):
            remaining -= 1
        if remaining <= 0:
            program = builder.finish()
            if program.inputs and program.outputs:
                return program
