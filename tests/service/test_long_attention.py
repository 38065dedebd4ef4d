"""A real server answers long inputs without holding all their scores, or a whole mask."""

import re
import shutil
import sys
from pathlib import Path

import numpy as np
import pytest

from tests.programs import plain
from tests.runtime.test_attention_blocks import FOLDER, stored_call
from tests.service.process import ready

LENGTH = 8192
FILES = ["bert.pt2", "bert.fixed.pt2", "causal.onnx"]


@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
def test_the_peak_stays_under_one_heads_scores(tmp_path):
    def peak_bytes():
        return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{process.pid}/status").read_text())[1]) * 1024

    paths = [shutil.copy(FOLDER / file, tmp_path / f"m{index}{Path(file).suffix}") for index, file in enumerate(FILES)]
    with ready(*paths) as (process, client):
        for index, file in enumerate(FILES):
            inputs, check = stored_call(file, LENGTH)
            answer = client.post(f"/v1/modules/m{index}/forward", json={"inputs": [x.tolist() for x in inputs]})
            check(plain(answer.json()["outputs"])[0])
        idle_bytes = 200e6
        assert peak_bytes() < idle_bytes + LENGTH**2 * np.float32().nbytes
