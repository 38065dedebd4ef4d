"""Keys, origins and TLS, on real servers."""

import re
import ssl

import httpx2
import pytest
import trustme
from starlette.testclient import TestClient

import torchless_service
from tests.programs import program
from tests.service.process import ready

DIGITS = "/v1/modules/digits"
CALL = {"inputs": [[[[0] * 8] * 8]]}
LOAD = {"path": "digits.pte"}


def bearer(key):
    return {"Authorization": f"Bearer {key}"}


@pytest.fixture(scope="module")
def guarded():
    allowed = ["--allow-host=models.example", "--allow-origin=https://App.example/"]
    with ready("--demo", "--api-key=user\n", "--admin-key=boss", *allowed) as (process, client):
        yield client
        assert "boss" not in process.log()
        assert not re.search("/v1/modules/[0-9a-f]{32}", process.log())  # a clone's handle is as good as a key


@pytest.mark.parametrize("path", ["/v2/health/live", "/v2/health/ready", "/ping", "/", "/docs", "/openapi.json"])
def test_probes_and_pages_are_open(guarded, path):
    assert guarded.get(path).status_code == 200


@pytest.mark.parametrize("probe", ["live", "ready"])
def test_probes_answer_head(guarded, probe):
    assert guarded.head(f"/v2/health/{probe}").status_code == 200


def test_every_other_route_needs_a_key(guarded):
    routes = guarded.get("/openapi.json").json()["paths"]
    for path in routes.keys() - {"/v2/health/live", "/v2/health/ready", "/ping"}:
        for verb in routes[path]:
            for headers in ({}, bearer("use"), bearer("users"), {"Authorization": "Basic user"}, bearer("é")):
                encoded = {key: value.encode() for key, value in headers.items()}
                answer = guarded.request(verb, path, headers=encoded)
                assert (answer.status_code, answer.headers["www-authenticate"]) == (401, "Bearer"), (verb, path)


@pytest.mark.parametrize("header", ["Bearer user", "bearer  user", "Bearer boss"])
def test_either_key_may_call(guarded, header):
    assert guarded.post(f"{DIGITS}/forward", json=CALL, headers={"Authorization": header}).status_code == 200


def test_only_the_admin_key_loads_and_unloads(guarded):
    changes = [
        ("POST", "/v1/modules", 201),
        ("PUT", "/v1/modules/mine", 201),
        ("DELETE", "/v1/modules/mine", 204),
        ("POST", "/v2/repository/models/digits-pte/unload", 200),
        ("POST", "/v2/repository/models/digits-pte/load", 200),
    ]
    for verb, path, success in changes:
        answers = [guarded.request(verb, path, json=LOAD, headers=bearer(key)) for key in ("user", "boss")]
        assert [answer.status_code for answer in answers] == [403, success]


def test_the_inference_key_makes_and_deletes_clones_which_others_cannot_find(guarded):
    handle = guarded.post(f"{DIGITS}/clone", headers=bearer("user")).json()["handle"]
    for verb, path in [("GET", "/v1/modules"), ("POST", "/v2/repository/index"), ("GET", "/v2/models/stats")]:
        assert handle not in guarded.request(verb, path, headers=bearer("user")).text
    assert handle in guarded.get("/v1/modules", headers=bearer("boss")).text
    assert guarded.delete(f"/v1/modules/{handle}", headers=bearer("user")).status_code == 204


@pytest.mark.parametrize(
    ("headers", "status"),
    [
        ({"Origin": "https://evil.example"}, 403),
        ({"Origin": "null"}, 403),
        ({"Origin": "http://127.0.0.1:1"}, 403),
        ({"Host": "rebound.example", "Origin": "http://rebound.example"}, 403),
        ({"Host": "127.0.0.1.evil.example"}, 403),
        ({"Host": "localhost:9", "Origin": "http://localhost:9"}, 200),
        ({"Host": "[::1]:9"}, 200),
        ({"Host": "Models.example:443", "Origin": "https://models.example:443"}, 200),
        ({"Origin": "https://app.example"}, 200),
    ],
)
def test_a_page_on_another_origin_cannot_drive_it(guarded, headers, status):
    assert guarded.post(f"{DIGITS}/forward", json=CALL, headers=headers | bearer("user")).status_code == status
    assert guarded.get("/v2/health/ready", headers=headers).status_code == 200


def test_an_allowed_origin_passes_its_preflight(guarded):
    asking = {"Access-Control-Request-Method": "POST", "Access-Control-Request-Headers": "authorization"}
    answers = [guarded.options(DIGITS, headers=asking | {"Origin": f"https://{n}.example"}) for n in ("app", "evil")]
    assert [answer.headers.get("access-control-allow-origin") for answer in answers] == ["https://app.example", None]


@pytest.mark.parametrize("path", ["/console/..%2F_app.py", "/console/%00", "/v1/modules/..%2F..%2Fetc", "/console//x"])
def test_names_are_not_paths(guarded, path):
    assert guarded.get(path, headers=bearer("user")).status_code == 404


@pytest.mark.parametrize("reach", ["--host=192.0.2.1", "--allow-host=testserver"])
def test_off_loopback_or_behind_a_proxy_loading_is_off_without_an_admin_key(reach):
    with TestClient(torchless_service.create_app([reach, str(program("mlp-pt2"))])) as client:
        assert client.get("/v1/modules/model").status_code == 200
        for answer in (client.post("/v1/modules", json=LOAD), client.delete("/v1/modules/model")):
            assert (answer.status_code, "--admin-key" in answer.json()["error"]) == (403, True)


def test_tls_with_client_certificates(tmp_path):
    authority = trustme.CA()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    known, stranger = (ssl.create_default_context(cafile=tmp_path / "ca.pem") for _ in range(2))
    authority.issue_cert("client.example").configure_cert(known)
    flags = ["--ssl-certfile", tmp_path / "server.pem", "--ssl-ca-certs", tmp_path / "ca.pem"]
    with ready(*flags, verify=known) as (_, c):
        assert c.get("/v2").json()["name"] == "torchless"
        with pytest.raises(httpx2.TransportError):
            httpx2.get(c.base_url.join("/v2"), verify=stranger, trust_env=False)
