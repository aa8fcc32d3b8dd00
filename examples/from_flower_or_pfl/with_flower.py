import torch
from flwr.app import ArrayRecord, Message, MetricRecord, RecordDict
from flwr.clientapp import ClientApp
from flwr.serverapp import ServerApp
from flwr.serverapp.strategy import FedAvg
from task import CLIENTS, make_model, report

client, server = ClientApp(), ServerApp()


@client.train()
def train(message, context):
    (x, y), model = CLIENTS[context.node_config["partition-id"]], make_model()
    model.load_state_dict(message.content["arrays"].to_torch_state_dict())
    optimizer = torch.optim.SGD(model.parameters(), lr=context.run_config["lr"])
    for _ in range(5):
        optimizer.zero_grad()
        loss = torch.nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
    metrics = MetricRecord({"num-examples": len(y), "loss": loss.item()})
    sent = {"arrays": ArrayRecord(model.state_dict()), "metrics": metrics}
    return Message(RecordDict(sent), reply_to=message)


@server.main()
def main(grid, context):
    model, strategy = make_model(), FedAvg(fraction_evaluate=0.0, min_train_nodes=5)
    result = strategy.start(grid, ArrayRecord(model.state_dict()), context.run_config["rounds"])
    model.load_state_dict(result.arrays.to_torch_state_dict())
    report(model)
