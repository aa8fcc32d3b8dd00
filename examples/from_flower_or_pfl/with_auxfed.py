from task import CLIENTS, TEST, make_model, report

from auxfed import Experiment, simulate

experiment = Experiment(
    rounds=20,
    algorithm={"name": "fedavg"},
    partition={"kind": "natural"},
    local={"steps": 5, "batch_size": "full", "lr": 0.5},
)
report(simulate(experiment, model=make_model, train=CLIENTS, test=TEST).model)
