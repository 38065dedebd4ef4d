import pytest
import torch

from conformance.case import reseed

torch.set_num_threads(1)


def pytest_configure(config):
    # ExecuTorch's exporter warns as it is imported, before any test's own filter applies.
    config.addinivalue_line("filterwarnings", "ignore:::(executorch|torch|importlib)")


def pytest_collection_modifyitems(items):
    for item in items:  # the exporters warn freely
        item.add_marker(pytest.mark.filterwarnings("ignore"))


@pytest.fixture(autouse=True)
def _same_draws():
    torch.manual_seed(0)
    reseed()


@pytest.fixture(autouse=True)
def _own_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHLESS_CACHE_DIR", str(tmp_path / "cache"))
