"""What `torchless export` does before it needs torch. conformance/test_export_command.py has the rest."""

import json
import sys

from click.testing import CliRunner

from torchless_service._cli import main


def test_without_torch_it_says_what_to_install(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "torch", None)
    result = CliRunner().invoke(main, ["export", "owner/model", str(tmp_path / "model"), "--json"])
    assert result.exit_code == 1
    assert "torchless[export]" in result.stderr
    assert json.loads(result.stdout)["code"] == "NotSupported"
    assert list(tmp_path.iterdir()) == []


def test_it_overwrites_nothing(tmp_path):
    (tmp_path / "model.pt2").write_text("mine")
    for folder in (tmp_path, tmp_path / "model.pt2"):
        assert CliRunner().invoke(main, ["export", "owner/model", str(folder)]).exit_code == 2
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]
