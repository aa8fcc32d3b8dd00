"""The compose file's own commands and environment, run on the image's files, on loopback."""

import json
import re
import shlex
import subprocess
import time
from urllib.parse import urlencode

import pytest
import yaml

import image
from processes import local_cluster
from support import ROOT, fetch, free_port, records, rounds_done, tool, wait_for

DOCKER = ROOT / "docker"
SERVICES = yaml.safe_load((DOCKER / "compose.yaml").read_text())["services"]


def test_images_are_pinned_and_ports_are_local():
    for name, service in SERVICES.items():
        assert re.search(r":v?\d+\.\d+\.\d+$", service["image"])
        assert all(port.startswith("127.0.0.1:") for port in service.get("ports", []))
        assert "healthcheck" in service or name == "secrets"


class Stack:
    """Stands in for Docker: volumes are folders, hosts are loopback, and ports are free ones."""

    def __init__(self, processes, root, ray_temp):
        self.processes, self.root, self.started, self.environments = processes, root, {}, {}
        self.ports = {
            str(port): str(free_port()) for port in [6379, 9090, 9101, 9102, 9103, 9201, 9202, 9203]
        }
        self.environment = local_cluster(root) | {"RAY_TMPDIR": str(ray_temp)}
        for volume in ("secrets", "runs", "prometheus", "etc/prometheus"):
            (root / volume).mkdir(parents=True)
        self.workdir, _ = image.build(root)
        installed = (self.workdir / folder for folder in ("", "common", "client", "server"))
        self.environment["PYTHONPATH"] = ":".join(map(str, installed))
        for file in (DOCKER / "prometheus").iterdir():
            (root / "etc/prometheus" / file.name).write_text(self.localise(file.read_text()))

    def localise(self, text):
        text = re.sub(r"\b(head|auxmom|fedavg|private)(?=:\d)|0\.0\.0\.0", "127.0.0.1", text)
        text = re.sub(r"\b\d{4}\b", lambda port: self.ports.get(port[0], port[0]), text)
        text = re.sub(r"(?<![\w/])/(secrets|runs|prometheus|etc|opt)\b", rf"{self.root}/\1", text)
        return text.replace("$$", "$")

    def up(self, **services):
        """Starts services together, each with its overrides, and waits until they are healthy."""
        for name, overrides in services.items():
            self.start(name, {"OVERRIDES": overrides} if overrides else {})
        for name in services:
            self.await_health(name)

    def start(self, name, extra):
        service = SERVICES[name]
        words = service["command"]
        words = shlex.split(words) if isinstance(words, str) else words
        words = [tool("prometheus"), *words] if name == "prometheus" else words  # its entry point
        own = {key: self.localise(value) for key, value in service.get("environment", {}).items()}
        environment = self.environment | own | extra
        process = self.processes.start(map(self.localise, words), environment, cwd=self.workdir)
        self.started[name], self.environments[name] = process, environment
        if "ray start" in " ".join(words):
            # Unlike containers, these nodes share a folder: two that start at once take one socket.
            self.processes.await_output(process, "runtime started")

    def await_health(self, name):
        service, process = SERVICES[name], self.started[name]
        if "healthcheck" not in service:
            assert process.wait() == 0
            return
        check = ["sh", "-c", self.localise(service["healthcheck"]["test"][1])]

        def healthy():
            assert process.poll() is None, f"{name} has ended"
            time.sleep(0.5)
            return self.processes.start(check, self.environments[name]).wait() == 0

        wait_for(healthy)

    def query(self, expression):
        expression = expression.replace("$run", ".*").replace("$__rate_interval", "5m")
        expression = expression.replace("$score", "test_confidence")
        url = f"http://127.0.0.1:{self.ports['9090']}/api/v1/query?"
        found = json.loads(fetch(url + urlencode({"query": expression})))["data"]["result"]
        return {each["metric"]["run"]: float(each["value"][1]) for each in found}


@pytest.mark.slow
@pytest.mark.ray
def test_the_services_feed_every_panel_of_the_dashboard(processes, tmp_path, short_path):
    tool("wget")
    stack = Stack(processes, tmp_path, short_path)
    stack.up(secrets="")
    stack.up(prometheus="", head="")
    stack.up(worker="")
    stack.up(auxmom="rounds=100000", fedavg="rounds=10", private="rounds=10")
    wait_for(lambda: stack.query("auxfed_rounds_total").get("auxmom", 0) > 5)

    first = stack.started["auxmom"]
    first.terminate()  # a restart of the container
    assert first.wait() == 143
    processes.kill(first)
    rounds = rounds_done(tmp_path / "runs/auxmom") + 5
    stack.up(auxmom=f"rounds={rounds}")
    wait_for(lambda: stack.query("auxfed_running") == {"auxmom": 0, "fedavg": 0, "private": 0})
    said = processes.log(stack.started["auxmom"]).read_text()
    assert f"resuming after round {rounds - 5}" in said

    assert stack.query("auxfed_rounds_total") == {"auxmom": rounds, "fedavg": 10, "private": 10}
    last = {run: records(tmp_path / "runs" / run)[-1] for run in ("auxmom", "fedavg", "private")}
    assert stack.query("auxfed_test_loss") == {run: last[run]["test_loss"] for run in last}
    board = json.loads((DOCKER / "grafana/dashboards/auxfed.json").read_text())
    shown = {}
    for panel in board["panels"]:
        for target in panel.get("targets", []):
            shown[panel["title"]] = found = stack.query(target["expr"])
            if not re.search(
                "consensus|links|weights_noise", target["expr"]
            ):  # no service has these
                assert "auxmom" in found or set(found) == {"private"}, target["expr"]
    private = records(tmp_path / "runs/private")
    assert len(shown) > 25
    assert shown["ε by round"] == {"private": private[-1]["epsilon"]}
    assert shown["Staleness, in rounds"] == {"private": private[-1]["most_staleness"]}
    assert shown["Bytes saved by compression"] == {
        "private": sum(r["bytes_saved"] for r in private)
    }
    assert shown["$score"] == {"private": private[-1]["test_confidence"]}
    for variable in board["templating"]["list"][1:]:
        assert stack.query(re.fullmatch(r"label_values\((.*), \w+\)", variable["query"])[1])


@pytest.mark.parametrize("files", [["compose.yaml"], ["compose.yaml", "compose.gpu.yaml"]])
def test_compose_accepts_the_files(files):
    options = [f"--file={name}" for name in files]
    merged = yaml.safe_load(
        subprocess.check_output([tool("docker-compose"), *options, "config"], cwd=DOCKER)
    )
    assert merged["services"].keys() == SERVICES.keys()
    worker = merged["services"]["worker"]
    for device in (
        worker.get("deploy", {}).get("resources", {}).get("reservations", {}).get("devices", ())
    ):
        assert device["count"] in ("all", -1) and worker["container_name"]
