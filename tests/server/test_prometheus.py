import subprocess

import pytest
from prometheus_client.parser import text_string_to_metric_families
from torch import nn

from auxfed import resume
from support import ROOT, clients, fetch, flat, free_port, run, seeded, tool


def test_metrics_pass_promtool_and_are_right_after_a_resume(tmp_path):
    port, scrapes, data = free_port(), [], clients([5, 6])
    private = "privacy.clip=0.01 privacy.probe_clip=0.01 privacy.noise_multiplier=1"
    private += " data.classes=[0,1,2] evaluation.metrics=[perplexity,own_metrics:margin]"
    run(private, out=tmp_path / 'a "b"', train=data, test=data[0])
    history = resume(
        tmp_path / 'a "b"',
        {"rounds": 5, "monitor.metrics_port": port, "monitor.linger_seconds": 0},
        train=data,
        test=data[0],
        progress=False,
        callbacks=[lambda _: scrapes.append(fetch(f"http://127.0.0.1:{port}/metrics"))],
    ).history
    subprocess.run([tool("promtool"), "check", "metrics"], input=scrapes[-1], text=True, check=True)
    samples = [s for family in text_string_to_metric_families(scrapes[-1]) for s in family.samples]
    assert {sample.labels.pop("run") for sample in samples} == {'a "b"'}
    values = {(sample.name, *sample.labels.values()): sample.value for sample in samples}
    assert values["auxfed_rounds_total",] == 5
    assert values["auxfed_transferred_bytes_total", "up"] == sum(r["bytes_up"] for r in history)
    for name in ("local_loss", "train_loss", "test_loss", "test_accuracy", "momentum_norm"):
        assert values[f"auxfed_{name}",] == history[-1][name]
    assert values["auxfed_test_perplexity",] == history[-1]["test_perplexity"]
    assert values["auxfed_record", "test_margin"] == history[-1]["test_margin"]
    assert values["auxfed_epsilon",] == history[-1]["epsilon"] > 0
    assert values["auxfed_round_duration_seconds",] == history[-1]["seconds"]


@pytest.mark.parametrize(
    "settings, gauges, counters",
    [
        ("topology=ring", "consensus links", {("transferred_bytes", "peer"): "bytes_peer"}),
        (
            "topology=hierarchy topology.groups=2 topology.every=2",
            "consensus",
            {("transferred_bytes", "backhaul"): "bytes_backhaul"},
        ),
        (
            "aggregation.secure.range=0.01 aggregation.secure.threshold=4 system.late_dropout=0.2",
            "",
            {("secure_clipped_values",): "secure_clipped", ("skipped_rounds",): "skipped"},
        ),
        (
            "privacy.clip=1 privacy.noise_multiplier=1 privacy.noise=banded privacy.bands=2"
            " cohort.size=2",
            "weights_noise epsilon",
            {},
        ),
    ],
)
def test_other_networks_have_metrics_that_the_dashboard_shows(settings, gauges, counters):
    port, scrapes = free_port(), []
    history = run(
        settings,
        f"rounds=5 monitor.metrics_port={port} monitor.linger_seconds=0",
        model=seeded(lambda: nn.Linear(5, 3)),
        train=clients([5, 6, 4, 7]),
        callbacks=[lambda _: scrapes.append(fetch(f"http://127.0.0.1:{port}/metrics"))],
    ).history
    samples = [s for family in text_string_to_metric_families(scrapes[-1]) for s in family.samples]
    values = {(s.name, *(v for k, v in s.labels.items() if k != "run")): s.value for s in samples}
    expected = {(f"auxfed_{name}",): history[-1][name] for name in gauges.split()}
    for (name, *labels), key in counters.items():
        expected[f"auxfed_{name}_total", *labels] = sum(r.get(key, 0) for r in history)
    dashboard = (ROOT / "docker/grafana/dashboards/auxfed.json").read_text()
    for key, value in expected.items():
        assert values[key] == value > 0 and key[0] in dashboard


@pytest.mark.parametrize("engine", ["loop", "batched"])
def test_drift_and_momentum_are_root_mean_squares(engine):
    model, data = seeded(lambda: nn.Linear(5, 3)), clients([4, 4])
    settings = "rounds=1 local.steps=1 local.lr=1 evaluation.metrics=[drift]"
    g = [flat(model) - flat(run(settings, model=model, train=[own]).model) for own in data]
    record = run(settings, f"execution.engine={engine}", model=model, train=data).history[0]
    assert record["momentum_norm"] == pytest.approx((g[0] - g[1]).norm().item() / 2)
    assert record["drift"] == pytest.approx((g[0] + g[1]).norm().item() / 2)


def test_the_alert_rules():
    folder = ROOT / "docker/prometheus"
    subprocess.run([tool("promtool"), "test", "rules", "alerts.test.yml"], cwd=folder, check=True)
    subprocess.run([tool("promtool"), "check", "config", "prometheus.yml"], cwd=folder, check=True)
