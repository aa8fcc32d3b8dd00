import numpy as np
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.client import NumPyClient
from flwr.client.mod import secaggplus_mod
from flwr.clientapp import ClientApp
from study import task


def train_once(weights, context):
    client, state = context.node_config["partition-id"], context.state
    visits = state["visits"]["count"] + 1 if "visits" in state else 1
    state["visits"] = MetricRecord({"count": visits})
    task.disturb(f"client-{client}-{visits}")
    if client == context.run_config["failing"]:
        raise KeyError("no such <b>file</b>")
    velocity = state["velocity"].to_numpy_ndarrays()[0] if "velocity" in state else np.float32(0)
    weights, velocity = task.step(weights, client, context.run_config["local.lr"], velocity)
    state["velocity"] = ArrayRecord([velocity])
    return weights, 10 + client, {"visits": visits}


def stamp(message, context, call_next):
    reply = call_next(message, context)
    reply.content["metrics"]["stamp"] = 7
    return reply


app = ClientApp()


@app.train(mods=[stamp])
def train(message, context):
    weights, count, metrics = train_once(message.content["arrays"].to_numpy_ndarrays(), context)
    metrics = MetricRecord({"num-examples": count, **metrics})
    return Message(
        RecordDict({"arrays": ArrayRecord(weights), "metrics": metrics}), reply_to=message
    )


@app.evaluate()
def evaluate(message, context):
    client = context.node_config["partition-id"]
    loss = task.loss(message.content["arrays"].to_numpy_ndarrays(), client)
    metrics = MetricRecord({"num-examples": 10 + client, "loss": loss})
    return Message(RecordDict({"metrics": metrics}), reply_to=message)


class Older(NumPyClient):
    def __init__(self, context):
        self._context = context

    def get_parameters(self, config):
        return task.first_weights()

    def fit(self, parameters, config):
        return train_once(parameters, self._context)

    def evaluate(self, parameters, config):
        client = self._context.node_config["partition-id"]
        return task.loss(parameters, client), 10 + client, {}


older = ClientApp(lambda context: Older(context).to_client())
secure = ClientApp(lambda context: Older(context).to_client(), mods=[secaggplus_mod])
