"""The Kubernetes, KServe and Compose files, against their schemas, each other and the server's own flags."""

import kubernetes_validate
import pytest
import yaml

from tests.programs import ROOT
from torchless_service._cli.serve import serve

DEPLOY = ROOT / "deploy"
VERSIONS = ["1.31", "1.37"]


def documents(path):
    return list(yaml.safe_load_all((DEPLOY / path).read_text()))


(KUSTOMIZATION,) = documents("kubernetes/kustomization.yaml")
BASE = [resource for name in KUSTOMIZATION["resources"] for resource in documents(f"kubernetes/{name}")]
KINDS = {resource["kind"]: resource for resource in BASE}
POD = KINDS["Deployment"]["spec"]["template"]
(RUNTIME,) = documents("kserve/serving-runtime.yaml")
(COMPOSE,) = documents("compose.yaml")
PODS = {"kubernetes": POD["spec"], "kserve": {key: RUNTIME["spec"][key] for key in ("containers", "volumes")}}


def variables(pod):
    return {item["name"]: item.get("value") for item in pod["containers"][0]["env"]}


@pytest.mark.parametrize("version", VERSIONS)
def test_every_resource_fits_kubernetes_schemas(version):
    for resource in [*BASE, {"apiVersion": "v1", "kind": "Pod", "spec": PODS["kserve"]}]:
        assert kubernetes_validate.validate(resource, version, strict=True) == version


def test_a_misspelt_field_would_be_caught():
    pod = {"apiVersion": "v1", "kind": "Pod", "spec": POD["spec"] | {"enableServiceLink": False}}
    with pytest.raises(kubernetes_validate.ValidationError, match="enableServiceLink"):
        kubernetes_validate.validate(pod, VERSIONS[-1], strict=True)


def test_the_base_lists_every_file():
    assert {path.name for path in (DEPLOY / "kubernetes").iterdir()} == {
        "kustomization.yaml",
        *KUSTOMIZATION["resources"],
    }


def test_the_resources_refer_to_each_other():
    labels = POD["metadata"]["labels"]
    assert KINDS["Service"]["spec"]["selector"] == labels
    assert KINDS["Deployment"]["spec"]["selector"] == {"matchLabels": labels}
    assert KINDS["PodDisruptionBudget"]["spec"]["selector"] == {"matchLabels": labels}
    assert KINDS["HorizontalPodAutoscaler"]["spec"]["scaleTargetRef"]["name"] == KINDS["Deployment"]["metadata"]["name"]
    claims = {resource["metadata"]["name"] for resource in BASE if resource["kind"] == "PersistentVolumeClaim"}
    assert {v["persistentVolumeClaim"]["claimName"] for v in POD["spec"]["volumes"] if "emptyDir" not in v} == claims
    model = documents("kserve/inference-service.yaml")[0]["spec"]["predictor"]["model"]
    assert model["runtime"] == RUNTIME["metadata"]["name"]
    assert model["modelFormat"]["name"] in [entry["name"] for entry in RUNTIME["spec"]["supportedModelFormats"]]


@pytest.mark.parametrize("pod", PODS.values(), ids=PODS)
def test_a_pod_has_time_to_drain_before_it_is_killed(pod):
    drain_s = sum(float(variables(pod)[f"TORCHLESS_DRAIN_{part}"]) for part in ("DELAY", "TIMEOUT"))
    assert drain_s < pod.get("terminationGracePeriodSeconds", 30)


def test_every_variable_is_one_that_the_server_reads():
    known = {parameter.envvar for parameter in serve.params} | {"TORCHLESS_CACHE_GB"}
    used = [
        *COMPOSE["services"]["torchless"]["environment"],
        *(name for pod in PODS.values() for name in variables(pod)),
    ]
    assert set(used) - known == set()


def test_compose_publishes_on_loopback_and_mounts_files_that_exist():
    services = COMPOSE["services"].values()
    assert {port.split(":")[0] for service in services for port in service.get("ports", [])} == {"127.0.0.1"}
    files = {mount.split(":")[0] for service in services for mount in service["volumes"] if mount.startswith("./")}
    assert files == {f"./monitoring/{path.name}" for path in (DEPLOY / "monitoring").iterdir()}
