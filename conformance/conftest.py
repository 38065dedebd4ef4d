import os
from importlib.util import find_spec
from pathlib import Path

import pytest
import torch

torch.set_num_threads(1)
# ExecuTorch's exporter runs the flatc that ships inside its wheel.
os.environ["PATH"] += os.pathsep + str(Path(find_spec("executorch").submodule_search_locations[0]) / "data/bin")


def pytest_collection_modifyitems(items):
    for item in items:  # the exporters warn freely
        item.add_marker(pytest.mark.filterwarnings("ignore"))


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHLESS_CACHE_DIR", str(tmp_path / "cache"))
