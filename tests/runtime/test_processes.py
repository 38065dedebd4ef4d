"""Forks and exits, each in a process of its own."""

import subprocess
import sys

import pytest

from tests.programs import ROOT
from tests.runtime.processes import DONE, SCENARIOS


@pytest.mark.parametrize("name", SCENARIOS)
def test_the_program_ends_cleanly(name, tmp_path):
    command = [sys.executable, "-W", "error::ResourceWarning", "-m", "tests.runtime.processes", name, tmp_path]
    ended = subprocess.run(command, cwd=ROOT, capture_output=True, text=True, timeout=120, check=False)
    assert (ended.returncode, ended.stderr) == (DONE, "")
