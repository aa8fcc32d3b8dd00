import torch
from digits_task import examples, make_model
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from torch.nn.functional import cross_entropy

from aux_opt.flower import correction, probe_reply

app = ClientApp()


def receive(message, context):
    model, node = make_model(), context.node_config
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    return model, *examples(node["partition-id"], node["num-partitions"])


@app.train("probe")
def probe(message, context):
    model, x, y = receive(message, context)
    cross_entropy(model(x), y).backward()
    return probe_reply(message, context, model, len(y))


@app.train()
def train(message, context):
    model, x, y = receive(message, context)
    optimizer = torch.optim.SGD(model.parameters(), lr=context.run_config["lr"])
    correct = correction(message, context, model)
    for _ in range(context.run_config["steps"]):
        optimizer.zero_grad()
        cross_entropy(model(x), y).backward()
        correct()
        optimizer.step()
    sent = {"arrays": ArrayRecord(model.state_dict()), "n": MetricRecord({"num-examples": len(y)})}
    return Message(RecordDict(sent), reply_to=message)
