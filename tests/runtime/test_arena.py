"""An arena cannot be undone, so it is made in a process of its own."""

import subprocess
import sys

from tests.large_programs import range_program, rolling_program

WAKING_PAST_THE_BOUND = """
import sys
import numpy as np
import torchless

def is_refused(megabytes):
    try:
        numbers.forward(np.array(megabytes * 125_000))
    except torchless.Error as error:
        return torchless.Arena.requested_bytes(error) is not None
    return False

arena = torchless.Arena(10 * 10**6)
numbers = torchless.load(sys.argv[1])
large = torchless.load(sys.argv[2])
large.wake()
print(is_refused(20), is_refused(4))
arena.trim(set_aside=8 * 10**6)
print(is_refused(4))
arena.trim()
print(is_refused(4))
"""


def test_weights_do_not_lift_the_bound_and_what_is_set_aside_lowers_it(tmp_path):
    programs = [range_program(tmp_path / "range.onnx"), rolling_program(tmp_path / "roll.onnx", 12, shift=1)]
    printed = subprocess.check_output([sys.executable, "-c", WAKING_PAST_THE_BOUND, *programs], text=True)
    assert printed.split() == ["True", "False", "True", "False"]


TRIMMING_WHEN_FULL = """
import sys
from contextlib import suppress
import numpy as np
import torchless

arena = torchless.Arena(4 * 2**20)
numbers = torchless.load(sys.argv[1])
outputs = []
for count in (2**15, 2**10, 1):
    with suppress(torchless.Error):
        while True:
            outputs.append(numbers.forward(np.array(count)))
arena.trim(set_aside=2**21)
print(arena.taken_bytes())
del outputs[:-1]
arena.trim()
print(arena.taken_bytes())
"""


def test_a_full_arena_can_be_trimmed(tmp_path):
    program = range_program(tmp_path / "range.onnx")
    printed = subprocess.check_output([sys.executable, "-c", TRIMMING_WHEN_FULL, program], text=True, timeout=60)
    when_full, afterwards = map(int, printed.split())
    assert when_full == 4 * 2**20
    assert afterwards <= 2 * 2**20
