import pytest

from tests.generation.models import TOKENIZERS, assemble, openai_client, serving_here


@pytest.fixture(scope="package")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("language-models")


@pytest.fixture(scope="package")
def programs(root):
    return {name: assemble(root / name, name) for name in TOKENIZERS}


@pytest.fixture(scope="package")
def http(root, programs):
    with serving_here(programs, model_roots=[root]) as http:
        yield http


@pytest.fixture(scope="package")
def client(http):
    return openai_client(http)


@pytest.fixture
def load(http, root, request):
    """Loads a model, with changes to its assets, under the handle "changed". Gives its description."""

    def load(changes=None, name="gpt2"):
        path = assemble(root / f"changed-{len(list(root.iterdir()))}", name, changes)
        answer = http.put("/v1/modules/changed", json={"path": str(path)})
        assert answer.is_success, answer.text
        return answer.json()

    yield load
    http.delete("/v1/modules/changed")
