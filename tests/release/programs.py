"""Programs written against release 0.1. Each gives numbers that every later release must repeat.

tests/fixtures/release-0.1/results.safetensors came from running this file with that release:

    python tests/release/programs.py NEW_FILE
"""

import sys
import tempfile
from functools import partial
from pathlib import Path

import numpy as np
import torch
from safetensors.torch import load_file, save_file
from torch import nn
from torch.nn import functional
from torch.utils.data import TensorDataset

import aux_opt
import auxfed
from aux_opt import bounds

BASE = f"""rounds=3 dtype=float64 code={Path(__file__).parent} monitor.report=false
execution.backend=inline execution.device=cpu local.lr=0.05 local.steps=3 local.batch_size=5
algorithm.probe_batch_size=9"""
DIGITS = "partition.kind=dirichlet partition.clients=6 cohort.size=4 model.args.hidden=[4]"
EPOCHS = "local.steps=null local.epochs=2"


def experiment(*words):
    return auxfed.Experiment().override(" ".join([BASE, *words]).split())


def numbers(result):
    """The weights, the buffers, and every record but its timings."""
    found = {f"model.{name}": value for name, value in result.model.state_dict().items()}
    for record in result.history:
        for name, value in record.items():
            if value is not None and (name == "simulated_seconds" or "seconds" not in name):
                found[f"round {record['round']}.{name}"] = torch.tensor(value, dtype=torch.float64)
    return found


def datasets(shape, kind="classes", sizes=(14, 9, 23, 6)):
    rng = np.random.default_rng(0)

    def one(size):
        x, y = rng.normal(size=(size, *shape)) + rng.normal(), rng.integers(3, size=size)
        match kind:
            case "bytes":
                x = rng.integers(256, size=x.shape, dtype=np.uint8)
            case "tokens":
                x = rng.integers(7, size=x.shape)
            case "sequences":
                x = rng.integers(7, size=x.shape)
                y = np.where(rng.random(x.shape) < 0.2, -100, x % 3)
            case "values":
                y = rng.normal(size=(size, 3))
        return TensorDataset(torch.from_numpy(x), torch.from_numpy(y))

    return {"train": [one(size) for size in sizes], "test": one(11)}


def embedding():
    table = nn.Embedding(7, 4)
    nn.init.uniform_(table.weight, -1, 1)  # normal_ rounds differently on some processors
    return table


def cnn(norm=nn.Identity, dropout=0.0):
    layers = nn.Conv2d(2, 4, 3), norm(4), nn.ReLU(), nn.MaxPool2d(2), nn.Flatten()
    return nn.Sequential(*layers, nn.Dropout(dropout), nn.Linear(16, 3))


def transformer():
    layer = nn.TransformerEncoderLayer(4, 2, 8, dropout=0.1, batch_first=True)
    return nn.Sequential(embedding(), layer, nn.Linear(4, 3))


def frozen(dtype):
    body = nn.Linear(5, 6).to(dtype).requires_grad_(False)
    return nn.Sequential(body, nn.Tanh(), nn.Linear(6, 3))


class Recurrent(nn.Module):
    def __init__(self, kind):
        super().__init__()
        self.table, self.head = embedding(), nn.Linear(5, 3)
        self.rnn = kind(4, 5, batch_first=True)

    def forward(self, x):
        return self.head(self.rnn(self.table(x))[0][:, -1])


class Remembers(nn.Linear):
    """Keeps a count, its last output and a cache, none of which changes what it computes."""

    calls, last, scale = 0, None, None

    def forward(self, x):
        self.calls += 1
        if self.scale is None:
            self.scale = torch.linspace(1, 2, 3, dtype=x.dtype)
        self.last = super().forward(x) * self.scale
        return self.last


class Branches(nn.Linear):
    def forward(self, x):
        return super().forward(x if x.sum() > 0 else -x)


def focal(output, target):
    losses = functional.cross_entropy(output, target, reduction="none")
    return (1 - (-losses).exp()) ** 2 * losses


def margin(output, target):
    return output.amax(1) - output.mean(1)


class Anchored(aux_opt.Algorithm):
    """Uses every hook, and every field that a hook is given. Its `upload` has become `send`."""

    channels = {"delta": aux_opt.Channel(), "moves": aux_opt.Channel()}
    probe = aux_opt.Probe(batch_size=4, helpers=True)
    costs = aux_opt.Costs(gradients_per_step=2)
    client_state, collected, needs_mean_gradient = ("past",), ("moves",), True

    def __init__(self, pull):
        self.pull = pull

    def start(self, x) -> aux_opt.Vectors:
        return {"previous": x.clone()}

    def probe_at(self, state, x):
        return {"x": x, "previous": state["previous"]}

    def broadcast(self, state, x, target):
        return {"previous": x}, {"g": (target["x"] + target["previous"]) / 2}

    def correct(self, message, clients: aux_opt.Clients):
        offset = message["g"] - clients.gradients["x"] + clients.state["past"] * clients.last_seen
        return aux_opt.Correction(0.1 * offset, scale=0.9, anchor=0.2, proximal=self.pull)

    def send(self, message, clients, steps: aux_opt.Steps):
        odd = torch.tensor([seed % 2 for seed in clients.seeds]) + torch.tensor(clients.ids)
        clients.state["past"].copy_(steps.mean_gradient * (clients.share * odd)[:, None])
        return {"delta": steps.moves.scaled(1 / steps.count), "moves": steps.delta()}

    def aggregate(self, state, received):
        return state, received["delta"] + received["moves"].mean(0)


ON_DIGITS = [
    *(
        f"algorithm.name={name}"
        for name in "auxmvr fedavg fedprox scaffold fednova feddyn mime mimelite naive".split()  # noqa: SIM905
    ),
    "algorithm.name=target_only target.kind=server target.examples=40",
    "algorithm.a=0.6 local.weight_decay=0.01 evaluation.metrics=[grad_norm,drift]",
    "algorithm.form=shared outer.optimizer=nesterov local.schedule=cosine",
    "local.steps=null local.epochs=1 local.batch_size=64 cohort.weighting=uniform",
    "local.optimizer=adamw local.eps=1e-3 local.weight_decay=0.1 local.state=keep local.clip=1",
    "local.momentum=0.5 local.sampling=replacement outer.optimizer=yogi execution.engine=loop",
    "target.kind=client helper.kind=noisy_labels data.validation_fraction=0.1",
    "target.kind=server helper.kind=unlabeled helper.labels=predicted",
    "system.dropout=0.3 system.late_dropout=0.2 system.upload_mbps=1",
    "loss=programs:focal evaluation.metrics=[programs:margin,grad_norm]",
    "algorithm.name=programs:Anchored algorithm.args.pull=0.1",
]
OWN_MODELS = {
    "cnn on bytes": (cnn, ((2, 6, 6), "bytes"), "data.augment=[RandomHorizontalFlip]"),
    "rotated helpers": (cnn, ((2, 6, 6),), "helper.kind=rotated data.normalize=true"),
    "batch norm and dropout": (partial(cnn, nn.BatchNorm2d, 0.3), ((2, 6, 6),), EPOCHS),
    "group norm": (partial(cnn, partial(nn.GroupNorm, 2)), ((2, 6, 6),), "algorithm.form=shared"),
    "lstm": (partial(Recurrent, nn.LSTM), ((4,), "tokens"), EPOCHS),
    "gru": (partial(Recurrent, nn.GRU), ((4,), "tokens"), ""),
    "transformer": (transformer, ((6,), "sequences"), "algorithm.form=shared"),
    "regression": (partial(nn.Linear, 5, 3), ((5,), "values"), "loss=mse"),
    "rows of bytes": (partial(nn.Linear, 5, 3), ((5,), "bytes"), ""),
    "k-means": (  # not on digits, whose equal distances each processor's BLAS rounds its own way
        partial(nn.Linear, 5, 3),
        ((5,), "classes", (60, 45, 90, 30)),
        "helper.kind=coreset helper.method=kmeans helper.fraction=0.2",
    ),
    "frozen": (partial(frozen, torch.float32), ((5,),), EPOCHS),
    "frozen in bfloat16": (partial(frozen, torch.bfloat16), ((5,),), ""),
    "harmless attributes": (partial(Remembers, 5, 3), ((5,),), ""),
    "control flow": (partial(Branches, 5, 3), ((5,),), ""),
    "huge batches with dropout": (
        lambda: nn.Sequential(nn.Linear(5, 4), nn.Dropout(), nn.Linear(4, 3)),
        ((5,), "classes", (5000, 30)),
        "algorithm.name=mime",
    ),
}


def on_digits(words):
    if "adamw" in words:  # the upgrade step that CHANGELOG.md gives
        words += " algorithm.form=per_client"
    result = auxfed.simulate(experiment(DIGITS, words), progress=False)
    if "fednova" in words:  # the release didn't bill each client's τ
        for record in result.history:
            record["bytes_up"] -= 8 * len(record["clients"])
    return numbers(result)


def own_model(model, data, words):
    return numbers(
        auxfed.simulate(experiment(words), model=model, progress=False, **datasets(*data))
    )


def failure(kind, words, **objects):
    try:
        auxfed.simulate(experiment(words), progress=False, **objects)
    except kind as error:
        return error
    raise AssertionError(f"{words} raised no {kind.__name__}")


def the_simulators_names():
    objects, seen = {"model": partial(nn.Linear, 5, 3), **datasets((5,))}, []
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "e.yaml")).write_text("data: {normalize: true}\n")
        settings = auxfed.Experiment.from_file(file, BASE.split())
        settings = auxfed.Experiment.from_dict(settings.model_dump())
        auxfed.simulate(settings, f"{folder}/a", callbacks=[seen.append], progress=False, **objects)
        result: auxfed.Result = auxfed.resume(
            f"{folder}/a", {"rounds": 5}, progress=False, allow_changes=True, **objects
        )
        found = numbers(result) | load_file(result.out / "model.safetensors")
    assert (result.status, result.experiment.rounds, len(seen)) == ("finished", 5, 3)
    assert result.classes == [0, 1, 2] and issubclass(auxfed.RunError, RuntimeError)
    failure(auxfed.InputError, "cohort.size=9", **objects)
    failure(auxfed.UserCodeError, "", **objects | {"model": partial(nn.Linear, 4, 3)})
    diverged = failure(auxfed.DivergedError, "local.lr=1e9", **objects).result
    found["diverged"] = diverged.model.weight
    return found | {"preprocessed": result.preprocess(torch.ones(2, 5))}


def the_optimizers_names():
    (x, y), found = datasets((5,), "values")["test"].tensors, {}
    w = torch.zeros(5, 3, dtype=torch.float64, requires_grad=True)

    def losses(target):
        while True:
            yield lambda: functional.mse_loss(x @ w, target)

    optimizer = aux_opt.Lookahead(torch.optim.Adam([w], lr=0.05), k=3, alpha=0.5, average=True)
    for _ in range(7):
        optimizer.zero_grad()
        next(losses(y))().backward()
        optimizer.step()
    for view in (optimizer.slow_weights, optimizer.averaged_weights):
        with view():
            found[view.__name__] = w.clone()
    for kind, form in [(aux_opt.AuxMOM, "shared"), (aux_opt.AuxMVR, "per_client")]:
        optimizer = kind([w], lr=0.02, k=4, a=0.7, alpha=0.8, form=form, weight_decay=0.1)
        for _ in range(3):
            optimizer.step(next(losses(y)), losses(0 * y), losses(-y), weights=[3, 1])
        found[kind.__name__] = w.clone()
    risks, sizes = y.square(), {"n": 900, "b": 2, "L": 1.0}
    results: list[bounds.Bound | bounds.Schedule] = [
        bounds.theorem_2(risks, alpha=0.5, lr=0.1, **sizes),
        bounds.theorem_5(risks, alpha=0.5, lr=0.9, mu=0.8, **sizes),
        bounds.corollary_4(k=5, optimal_risk=0.3, **sizes),
        bounds.theorem_6(alpha=0.1, mu=0.8, **sizes),
    ]
    return found | {"bounds": torch.tensor([v for r in results for v in r], dtype=torch.float64)}


PROGRAMS = {
    **{words: partial(on_digits, words) for words in ON_DIGITS},
    **{name: partial(own_model, *parts) for name, parts in OWN_MODELS.items()},
    "the simulator's names": the_simulators_names,
    "the optimizers' names": the_optimizers_names,
}

if __name__ == "__main__":
    results = {
        f"{name}/{key}": value.detach().clone(memory_format=torch.contiguous_format)
        for name, program in PROGRAMS.items()
        for key, value in program().items()
    }
    save_file(results, sys.argv[1])
