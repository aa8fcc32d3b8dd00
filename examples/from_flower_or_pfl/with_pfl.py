import itertools

import torch
from pfl.aggregate.simulate import SimulatedBackend
from pfl.aggregate.weighting import WeightByDatapoints
from pfl.algorithm import FederatedAveraging, NNAlgorithmParams
from pfl.data import FederatedDataset
from pfl.data.dataset import Dataset
from pfl.hyperparam import NNEvalHyperParams, NNTrainHyperParams
from pfl.model.pytorch import PyTorchModel
from task import CLIENTS, make_model, report

model = make_model()
model.loss = lambda x, y: torch.nn.functional.cross_entropy(model(x), y)
model.metrics = lambda x, y: {}
users = FederatedDataset(lambda user: Dataset(CLIENTS[user]), itertools.cycle(range(5)).__next__)
FederatedAveraging().run(
    NNAlgorithmParams(20, evaluation_frequency=20, train_cohort_size=5, val_cohort_size=0),
    SimulatedBackend(users, None, postprocessors=[WeightByDatapoints()]),
    PyTorchModel(model, torch.optim.SGD, torch.optim.SGD(model.parameters(), lr=1.0)),
    NNTrainHyperParams(local_num_epochs=5, local_learning_rate=0.5, local_batch_size=None),
    NNEvalHyperParams(local_batch_size=None),
    send_metrics_to_platform=False,
)
report(model)
