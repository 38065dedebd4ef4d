"""The image's pinned dependencies."""

import tomllib

import pytest
from packaging.requirements import Requirement
from packaging.utils import canonicalize_name

from tests.programs import ROOT

BUILDS = {"cpu": "onnxruntime", "cuda": "onnxruntime-gpu", "openvino": "onnxruntime-openvino"}


def pins(provider):
    lines = (ROOT / f"deploy/requirements/{provider}.txt").read_text().splitlines()
    found = {}
    for requirement in (Requirement(line) for line in lines if not line.startswith("#")):
        (pin,) = requirement.specifier
        assert pin.operator == "=="
        found[requirement.name] = pin.version
    return found


@pytest.mark.parametrize("provider", BUILDS)
def test_the_pins_satisfy_the_projects_dependencies(provider):
    wanted = map(Requirement, tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"])
    pinned = pins(provider)
    unmet = [
        name
        for requirement in wanted
        if (name := canonicalize_name(requirement.name)) not in pinned or pinned[name] not in requirement.specifier
    ]
    assert unmet == ([] if provider == "cpu" else ["onnxruntime"]), "run `make lock`"
    assert [name for name in pinned if name.startswith("onnxruntime")] == [BUILDS[provider]]
