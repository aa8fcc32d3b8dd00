"""Prints the dashboard, built with Grafana's Foundation SDK. `make generated` saves it."""

import json

from grafana_foundation_sdk.builders import common, dashboard, prometheus, stat, timeseries, xychart
from grafana_foundation_sdk.cog.encoder import JSONEncoder
from grafana_foundation_sdk.models import common as kinds
from grafana_foundation_sdk.models import dashboard as model
from grafana_foundation_sdk.models.prometheus import PromQueryFormat
from grafana_foundation_sdk.models.xychart import SeriesMapping, XYShowMode

GRAFANA = "11.6.0"
SOURCE = model.DataSourceRef(type_val="prometheus", uid="${source}")


def series(metric):
    return f'auxfed_{metric}{{run=~"$run"}}'


def latest(metric):
    """A resumed run may have a new address, and must stay one line."""
    return f"max by (run) ({series(metric)})"


def rate(metric, *labels):
    by = ", ".join(["run", *labels])
    return f"sum by ({by}) (rate({series(metric)}[$__rate_interval]))"


def query(name, expression):
    return prometheus.Dataquery().ref_id(name).datasource(SOURCE).expr(expression)


def legend():
    options = common.VizLegendOptions().show_legend(True).placement(kinds.LegendPlacement.BOTTOM)
    return options.display_mode(kinds.LegendDisplayMode.LIST)


def panel(kind, title, unit, span, height=8):
    return kind.Panel().title(title).datasource(SOURCE).unit(unit).span(span).height(height)


def tile(title, metric, unit):
    target = query("A", latest(metric)).legend_format("{{run}}")
    reduce = common.ReduceDataOptions().calcs(["lastNotNull"])
    plain = panel(stat, title, unit, 8, 4).color_mode(kinds.BigValueColorMode.NONE)
    return plain.with_target(target).reduce_options(reduce)


def over_time(title, expression, unit="short", names="{{run}}", span=8):
    target = query("A", expression).legend_format(names)
    return panel(timeseries, title, unit, span).with_target(target).legend(legend())


def by_round(title, metric, unit="short"):
    """Each scrape is a point: the round, and the metric at the same instant."""
    columns = {"A": latest("rounds_total"), "B": latest(metric)}
    names = {"renameByName": {"Value #A": "round", "Value #B": title.lower()}}
    steps = {"merge": {}, "organize": names, "partitionByValues": {"fields": ["run"]}}
    return (
        panel(xychart, f"{title} by round", unit, 8)
        .targets([query(n, e).format(PromQueryFormat.TABLE) for n, e in columns.items()])
        .transformations(
            [model.DataTransformerConfig(id_val=n, options=o) for n, o in steps.items()]
        )
        .override_by_name("round", [model.DynamicConfigValue(id_val="unit", value="none")])
        .mapping(SeriesMapping.AUTO)
        .series([xychart.XYSeriesConfig()])
        .show(XYShowMode.LINES)
        .legend(legend())
        .tooltip(common.VizTooltipOptions().mode(kinds.TooltipDisplayMode.SINGLE))
    )


def scores():
    """A panel for each metric that the runs have, since their scales differ."""
    expression = 'max by (run) (auxfed_score{run=~"$run",name="$score"})'
    each = over_time("$score", expression).repeat("score")
    return each.repeat_direction("h").max_per_row(3)


SENT = f"sum by (run) ({series('transferred_bytes_total')})"
ROWS = {
    "Loss and accuracy": [
        over_time("Test accuracy", latest("test_accuracy"), "percentunit"),
        over_time("Test loss", latest("test_loss")),
        over_time("Train loss", latest("train_loss")),
        by_round("Test accuracy", "test_accuracy", "percentunit"),
        by_round("Test loss", "test_loss"),
        by_round("Train loss", "train_loss"),
        over_time("Local loss", latest("local_loss")),
        over_time("Size of the f−h momentum", latest("momentum_norm")),
        over_time("Client drift", latest("client_drift")),
    ],
    "Your metrics": [scores()],
    "Privacy and staleness": [
        by_round("ε", "epsilon"),
        over_time("Share of updates clipped", latest("clipped_fraction"), "percentunit"),
        over_time("Staleness, in rounds", latest("staleness"), names="{{run}} mean").with_target(
            query("B", latest("most_staleness")).legend_format("{{run}} oldest")
        ),
    ],
    "Topology, secure aggregation and noise": [
        by_round("Consensus distance", "consensus"),
        over_time("Links in use", latest("links")),
        by_round("Noise on the sum of updates", "weights_noise"),
        over_time("Values beyond the secure range", latest("secure_clipped_values_total"), span=12),
        over_time("Rounds lost to a rule or a threshold", latest("skipped_rounds_total"), span=12),
    ],
    "Throughput": [
        tile("Rounds", "rounds_total", "none"),
        tile("Last round", "round_duration_seconds", "s"),
        tile("Clients in it", "clients", "none"),
        over_time("Rounds a second", rate("rounds_total")),
        over_time("Client updates a second", rate("client_updates_total")),
        over_time(
            "Time in each phase of a round",
            f"{rate('phase_duration_seconds_total', 'phase')}"
            f" / on (run) group_left () ({rate('rounds_total')} > 0)",
            "s",
            "{{run}} {{phase}}",
        ),
    ],
    "Traffic that a deployment would have": [
        over_time(
            "Bytes a second",
            rate("transferred_bytes_total", "direction"),
            "Bps",
            "{{run}} {{direction}}",
            12,
        ),
        over_time("Bytes so far", SENT, "decbytes", span=12),
        over_time("Bytes saved by compression", latest("saved_bytes"), "decbytes", span=12),
        over_time(
            "Share of bytes saved",
            f"{latest('saved_bytes')} / ({latest('saved_bytes')} + {SENT})",
            "percentunit",
            span=12,
        ),
    ],
    "Health": [
        over_time("Live workers", latest("workers")),
        over_time("Chunks run again", latest("retries_total")),
        over_time("Age of the checkpoint", latest("checkpoint_age_seconds"), "s"),
    ],
}


def build():
    runs = dashboard.QueryVariable("run").datasource(SOURCE).multi(True).include_all(True)
    runs = runs.query("label_values(auxfed_rounds_total, run)").all_value(".*")
    runs = runs.current(model.VariableOption(text="All", value="$__all"))
    board = dashboard.Dashboard("auxfed").uid("auxfed").refresh("5s").time("now-15m", "now")
    board.with_variable(dashboard.DatasourceVariable("source").type("prometheus"))
    board.with_variable(runs.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED))
    # Without a value of its own, "All" repeats the panel for each name.
    names = 'label_values(auxfed_score{run=~"$run",name!~"test_(loss|accuracy)"}, name)'
    score = dashboard.QueryVariable("score").datasource(SOURCE).multi(True).include_all(True)
    score = score.query(names).current(model.VariableOption(text="All", value="$__all"))
    board.with_variable(score.refresh(model.VariableRefresh.ON_TIME_RANGE_CHANGED))
    for title, panels in ROWS.items():
        board.with_row(dashboard.Row(title))
        for each in panels:
            board.with_panel(each)
    built = json.loads(JSONEncoder().encode(board.build()))
    for number, each in enumerate(built["panels"], 1):
        # Without a version, Grafana would migrate the options as if they were an old release's.
        each.update(id=number, pluginVersion=GRAFANA)
    return built


if __name__ == "__main__":
    print(json.dumps(build(), indent=1, sort_keys=True))
