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
