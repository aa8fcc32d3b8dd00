import torch
from digits_task import examples, make_model
from flwr.app import ArrayRecord, MetricRecord
from flwr.serverapp import ServerApp
from torch.nn.functional import cross_entropy

from aux_opt.flower import AuxMOM

app = ServerApp()


def evaluate(round, arrays):
    model, (x, y) = make_model(), examples()
    model.load_state_dict(arrays.to_torch_state_dict())
    return MetricRecord({"loss": cross_entropy(model(x), y).item()})


@app.main()
def main(grid, context):
    config, first = context.run_config, ArrayRecord(make_model().state_dict())
    strategy = AuxMOM(config["a"], config["alpha"], fraction_evaluate=0.0, min_train_nodes=3)
    result = strategy.start(grid, first, config["rounds"], evaluate_fn=evaluate)
    if config["save-to"]:
        torch.save(result.arrays.to_torch_state_dict(), config["save-to"])
