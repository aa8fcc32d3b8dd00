from flwr.app import ArrayRecord, MetricRecord
from flwr.server import LegacyContext, ServerAppComponents, ServerConfig
from flwr.server import strategy as older_strategies
from flwr.server.workflow import DefaultWorkflow, SecAggPlusWorkflow
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg, FedAvgM, FedMedian
from study import task


class Late(FedAvg):
    """Averages as usual, and a round later takes the first client's bias."""

    held = None

    def aggregate_train(self, server_round, replies):
        arrays, metrics = super().aggregate_train(server_round, replies)
        if self.held:
            arrays["1"] = self.held.content["arrays"]["1"]
        self.held = replies[0]
        return arrays, metrics


def evaluate(round, weights):
    task.disturb(f"server-{round}")
    return task.loss(weights, 0)


app, secure = ServerApp(), ServerApp()


@app.main()
def main(grid, context):
    config, shares = context.run_config, {"fraction_train": 0.75, "fraction_evaluate": 0.5}
    strategy = {
        "fedavg": lambda: FedAvg(**shares),
        "momentum": lambda: FedAvgM(server_momentum=0.5, **shares),
        "median": lambda: FedMedian(**shares),
        "late": lambda: Late(**shares),
    }[config["strategy"]]()
    strategy.start(
        grid,
        ArrayRecord(task.first_weights()),
        config["rounds"],
        evaluate_fn=lambda round, x: MetricRecord({"loss": evaluate(round, x.to_numpy_ndarrays())}),
    )


def older_strategy(context):
    kinds = {"fedavg": older_strategies.FedAvg, "median": older_strategies.FedMedian}
    return kinds[context.run_config["strategy"]](
        fraction_fit=0.75,
        fraction_evaluate=0.5,
        evaluate_fn=lambda round, weights, config: (evaluate(round, weights), {"note": "text"}),
    )


def components(context):
    config = ServerConfig(context.run_config["rounds"])
    return ServerAppComponents(strategy=older_strategy(context), config=config)


older = ServerApp(server_fn=components)


@secure.main()
def securely(grid, context):
    config = ServerConfig(context.run_config["rounds"])
    workflow = DefaultWorkflow(SecAggPlusWorkflow(num_shares=3, reconstruction_threshold=2))
    workflow(grid, LegacyContext(context, config, older_strategy(context)))
