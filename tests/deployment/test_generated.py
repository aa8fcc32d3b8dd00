"""Files that `make generated` writes are current."""

import subprocess
import sys

from support import ROOT


def test_the_grpc_stubs(tmp_path):
    outputs = [f"--{kind}_out={tmp_path}" for kind in ("python", "pyi", "grpc_python")]
    command = [sys.executable, "-m", "grpc_tools.protoc", "-I.", *outputs]
    subprocess.run([*command, "auxfed/control/v1/control.proto"], cwd=ROOT / "server", check=True)
    made = list(tmp_path.rglob("*.py*"))
    assert len(made) == 3
    for file in made:
        assert file.read_text() == (ROOT / "server" / file.relative_to(tmp_path)).read_text()


def test_the_dashboard():
    built = subprocess.check_output([sys.executable, ROOT / "docker/grafana/dashboard.py"])
    assert built == (ROOT / "docker/grafana/dashboards/auxfed.json").read_bytes()


def test_the_table_of_features():
    built = subprocess.check_output([sys.executable, "-m", "auxfed.preparation.compatibility"])
    assert built == (ROOT / "docs/combine-features.md").read_bytes()
