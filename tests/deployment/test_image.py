"""The image has what Compose and Kubernetes run in it."""

import shlex
import subprocess
import tomllib

import pytest
import yaml

import image
from auxfed import Experiment
from support import ROOT, records

SERVICES = yaml.safe_load((ROOT / "docker/compose.yaml").read_text())["services"]
RUNS = [name for name, service in SERVICES.items() if "auxfed run" in str(service.get("command"))]


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    """The image's root, its working folder and its environment."""
    root = tmp_path_factory.mktemp("image")
    return root, *image.build(root)


def files_in(folder):
    files = (file.relative_to(folder) for file in folder.rglob("*") if file.is_file())
    return {file for file in files if "__pycache__" not in file.parts}


def test_it_has_what_pip_installs_and_no_tests(built):
    _, workdir, _ = built
    project = tomllib.loads((workdir / "pyproject.toml").read_text())
    for package in project["tool"]["hatch"]["build"]["targets"]["wheel"]["packages"]:
        assert files_in(workdir / package) == files_in(ROOT / package)
    assert (workdir / project["project"]["readme"]).exists()
    assert not (workdir / "tests").exists()


@pytest.mark.parametrize("name", RUNS)
@pytest.mark.slow
def test_a_compose_service_trains_and_goes_on_after_a_restart(built, cli, name):
    root, service = built[0], SERVICES[name]
    shell = "ray() { :; }; " + service["command"][-1].replace("$$", "$")
    shell = shell.replace("exec auxfed", "printf '%s\\n'")
    words = subprocess.check_output(["/bin/sh", "-c", shell], env=service["environment"], text=True)
    words = [f"{root}{word}" if word.startswith("/") else word for word in words.splitlines()]
    words = [w for w in words if not w.startswith(("execution.address=", "monitor."))]
    words += ["execution.backend=inline", "execution.engine=loop", "monitor.report=false"]
    for rounds in (1, 2):
        status, output = cli(*words, "local.steps=1", f"rounds={rounds}")
        assert status == 0, output
    assert "resuming after round 1" in output and len(records(root / "runs" / name)) == 2


def test_the_kuberay_job_keeps_a_valid_run_on_its_volume_and_is_scraped(built):
    claim, job, monitor = yaml.safe_load_all((ROOT / "kubernetes/rayjob.yaml").read_text())
    _, _, config, *words = shlex.split(job["spec"]["entrypoint"])
    experiment = Experiment.from_file(f"{built[0]}{config}", [w for w in words if "=" in w])
    head = job["spec"]["rayClusterSpec"]["headGroupSpec"]["template"]
    (container,), (volume,) = head["spec"]["containers"], head["spec"]["volumes"]

    (mount,) = container["volumeMounts"]
    assert "--resume" in words and words[words.index("--out") + 1].startswith(mount["mountPath"])
    assert volume["name"] == mount["name"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]

    ports = {port["name"]: port["containerPort"] for port in container["ports"]}
    (endpoint,) = monitor["spec"]["podMetricsEndpoints"]
    assert ports[endpoint["port"]] == experiment.monitor.metrics_port
    assert monitor["spec"]["selector"]["matchLabels"] == head["metadata"]["labels"]


def test_it_looks_for_the_driver_where_gke_mounts_it(built):
    environment = built[2]
    assert "/usr/local/nvidia/lib64" in environment["LD_LIBRARY_PATH"].split(":")
    assert {"$PATH", "/usr/local/nvidia/bin"} <= {*environment["PATH"].split(":")}
