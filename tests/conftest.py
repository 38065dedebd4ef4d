import pytest
from hypothesis import settings
from starlette.testclient import TestClient

from tests.programs import FIXTURES, arguments, program
from torchless_service._host.settings import Settings
from torchless_service._http.app import create_app

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")


@pytest.fixture(autouse=True, scope="session")
def _cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("TORCHLESS_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture
def empty_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("TORCHLESS_CACHE_DIR", str(tmp_path / "cache"))
    return tmp_path / "cache"


class Clock:
    now = 0.0

    def __call__(self):
        return self.now


@pytest.fixture(scope="session")
def clock():
    return Clock()


@pytest.fixture(scope="session")
def model_root(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="session")
def client(clock, model_root):
    app = create_app(Settings(model_roots=[FIXTURES, model_root], max_runs=3), clock=clock)
    with TestClient(app, "http://127.0.0.1") as client:
        yield client


@pytest.fixture
def served(client):
    """Loads a fixture, and gives its URL."""
    urls = []

    def serve(name):
        answer = client.post("/v1/modules", json={"path": str(program(name)), **arguments(name)})
        assert answer.status_code == 201, answer.text
        urls.append(f"/v1/modules/{answer.json()['handle']}")
        return urls[-1]

    yield serve
    for url in urls:
        client.delete(url)
