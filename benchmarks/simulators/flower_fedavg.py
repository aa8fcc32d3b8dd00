"""FedAvg in Flower (Message API, Ray backend).

--nodes clients: one SuperNode per client and the stock FedAvg, as Flower's tutorials do it.
--nodes cohort:  one SuperNode per place in the cohort, told each round which client to play.
                 Faster with many clients, but Context.state no longer belongs to a client.

The folder's pyproject.toml makes the first of these an app, for `auxfed flower`.
"""

import argparse
import functools
import os
import pathlib
import tempfile
import time

os.environ.update(
    FLWR_TELEMETRY_ENABLED="0",
    FLWR_DISABLE_UPDATE_CHECK="1",
    RAY_USAGE_STATS_ENABLED="0",
    RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0",  # Ray takes 127.0.0.1 as its address, on Linux too
)
os.environ.setdefault("FLWR_LOG_LEVEL", "ERROR")

import torch
import workloads
from flwr.app import ArrayRecord, ConfigRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg

client_app = ClientApp()


@client_app.train()
def train(message, context):
    config = message.content["config"]
    w = workloads.WORKLOADS[config["workload"]]
    client = config.get("client", context.node_config["partition-id"])
    torch.set_num_threads(config["threads"])
    model = workloads.scratch_model(w.model)
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    n = workloads.train(model, w, config["server-round"], client)
    reply = {
        "arrays": ArrayRecord(model.state_dict()),
        "metrics": MetricRecord({"num-examples": n}),
    }
    return Message(RecordDict(reply), reply_to=message)


class CheckedFedAvg(FedAvg):
    """Stock FedAvg skips failed clients, which would make a broken run look fast."""

    def aggregate_train(self, server_round, replies):
        if sum(not r.has_error() for r in replies) != self.min_train_nodes:
            raise RuntimeError(f"round {server_round} lost clients")
        return super().aggregate_train(server_round, replies)


class CohortFedAvg(CheckedFedAvg):
    def configure_train(self, server_round, arrays, config, grid):
        messages = super().configure_train(server_round, arrays, config, grid)
        clients = workloads.cohort(workloads.WORKLOADS[config["workload"]], server_round)
        for message, client in zip(messages, clients, strict=True):
            own = ConfigRecord({**config, "client": client})
            message.content = RecordDict({"arrays": arrays, "config": own})
        return messages


def simulate(server_app, client_app, nodes, workers, threads):
    from flwr.simulation import run_simulation

    # Even with usage stats off, Ray queries the cloud metadata addresses at start unless
    # ~/ray_bootstrap_config.yaml exists. So it gets a throwaway home that has one.
    with tempfile.TemporaryDirectory() as home:
        pathlib.Path(home, "ray_bootstrap_config.yaml").write_text("{}\n")
        os.environ["HOME"] = home
        run_simulation(
            server_app,
            client_app,
            nodes,
            backend_config={
                "init_args": {
                    "address": "local",
                    "num_cpus": workers * threads,
                    "log_to_driver": False,
                },
                "client_resources": {"num_cpus": threads, "num_gpus": 0},
            },
        )


def round_done(meter, model, rnd, arrays):
    if model:
        model.load_state_dict(arrays.to_torch_state_dict())
    if rnd:
        meter.round_done(model)


def serve(grid, args):
    w, meter = workloads.WORKLOADS[args.workload], workloads.Meter()
    nodes = len([*grid.get_node_ids()])
    model = workloads.make_model(w.model)
    result = (CheckedFedAvg if args.nodes == "clients" else CohortFedAvg)(
        fraction_train=w.per_round / nodes,
        fraction_evaluate=0.0,
        min_train_nodes=w.per_round,
        min_available_nodes=nodes,
    ).start(
        grid,
        ArrayRecord(model.state_dict()),
        num_rounds=args.rounds,
        train_config=ConfigRecord({"workload": args.workload, "threads": args.threads}),
        evaluate_fn=functools.partial(round_done, meter, model if args.evaluate else None),
    )
    model.load_state_dict(result.arrays.to_torch_state_dict())
    meter.report("flower", args, model)


server_app = ServerApp()


@server_app.main()
def serve_as_configured(grid, context):
    serve(grid, argparse.Namespace(**context.run_config))


def main():
    parser = workloads.parser(__doc__)
    parser.add_argument("--workers", type=int, default=2)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--nodes", choices=["clients", "cohort"], default="cohort")
    args = parser.parse_args()
    w, server = workloads.WORKLOADS[args.workload], ServerApp()
    torch.set_num_threads(1)
    nodes = w.clients if args.nodes == "clients" else w.per_round

    @server.main()
    def serve_as_asked(grid, context):
        while len([*grid.get_node_ids()]) < nodes:
            time.sleep(0.05)
        serve(grid, args)

    simulate(server, client_app, nodes, args.workers, args.threads)


if __name__ == "__main__":
    main()
