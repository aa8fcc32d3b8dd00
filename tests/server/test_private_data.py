"""Under privacy, no training example decides the others' inputs, or the model's shape or start."""

import json

import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.datasets import load_digits
from torch import nn
from torch.utils.data import TensorDataset

from auxfed import InputError, resume
from support import flat, png, run, same_bits

CLIP, CLIENTS = 0.01, 8
PRIVATE = f"rounds=1 algorithm.name=fedavg privacy.clip={CLIP} privacy.noise_multiplier=0"
PRIVATE += " local.steps=2 execution.engine=loop"
COLOURS = "data.args.categories.colour=[red,blue]"


def table():
    rng = np.random.default_rng(0)
    return pd.DataFrame({
        "site": np.arange(40) // 5,
        "x": rng.normal(size=40).round(2),
        "z": np.where(np.arange(40) % 7 == 6, np.nan, rng.normal(size=40).round(2)),
        "colour": rng.choice(["red", "blue"], 40),
        "label": np.arange(40) % 3,
    }).astype(object)  # fmt: skip


def on_table(folder, frame, *settings, **objects):
    frame.to_csv(folder / "t.csv", index=False)
    source = f"data.source=csv data.path={folder / 't.csv'} data.client=site data.args.missing=fill"
    return run(PRIVATE, source, "model.name=linear", *settings, **objects)


def others_move(folder, frame, *settings):
    """A run in which client 0 is the target, and takes no steps: all that moves is the others'."""
    return on_table(folder, frame, "target.kind=client", "data.test_fraction=0.4", *settings).model


@pytest.mark.parametrize(
    ("column", "value"),
    [("x", 1e9), ("z", 1e9), ("x", None), ("colour", "amber"), ("colour", None), ("label", 2)],
)
def test_one_clients_values_dont_reach_the_others_updates(tmp_path, column, value):
    changed = table()
    changed.loc[:4, column] = value
    assert same_bits(*(others_move(tmp_path, frame, COLOURS) for frame in (table(), changed)))


def test_one_cell_moves_the_model_by_no_more_than_its_clients_clip(tmp_path):
    changed = table()
    changed.loc[0, "x"] = 1e9
    before, after = (flat(on_table(tmp_path, frame, COLOURS).model) for frame in (table(), changed))
    assert 0 < (after - before).norm() <= 2 * CLIP / CLIENTS * (1 + 1e-9)


def test_gaps_get_the_given_mean_and_categories_may_come_from_the_test_set(tmp_path):
    table()[:9].to_csv(tmp_path / "held.csv", index=False)
    settings = "data.normalize.mean=[0,5,0,0,0] data.normalize.std=2 data.args.categorical=colour"
    settings += f" data.test_path={tmp_path / 'held.csv'}"
    found = on_table(tmp_path, table(), settings, out=tmp_path / "run")
    assert same_bits(found.model, on_table(tmp_path, table().fillna(5), settings).model)
    features = json.loads((tmp_path / "run/inputs.json").read_text())["features"]
    assert features == ["x", "z", "colour=blue", "colour=red", "colour=(other)"]
    assert resume(tmp_path / "run", ["rounds=2"], progress=False).status == "finished"


@pytest.mark.parametrize(
    ("cells", "settings", "key"),
    [
        ({}, f"{COLOURS} data.normalize=true", "data.normalize"),
        ({}, "data.args.categorical=colour", "data.args.categories"),
        ({}, "data.args.codes=colour", "data.args.categories"),
        ({}, f"{COLOURS} data.args.missing=drop", "no row is dropped"),
        ({"label": None}, COLOURS, "no row is dropped"),
        ({"label": 7}, COLOURS, "data.classes"),
        ({"label": -1}, f"{COLOURS} privacy.level=example", "data.classes"),
        ({"label": 7}, f"{COLOURS} loss=torch.nn:CrossEntropyLoss", "data.classes"),
    ],
)
def test_what_would_come_from_training_rows_is_refused_with_its_key(tmp_path, cells, settings, key):
    changed = table()
    for column, value in cells.items():
        changed.loc[0, column] = value
    with pytest.raises(InputError, match=key):
        on_table(tmp_path, changed, settings)


def test_listed_classes_admit_a_label_that_one_client_has(tmp_path):
    changed, settings = table(), f"{COLOURS} data.classes=[7,0,1,2]"
    changed.loc[:4, "label"] = 7
    assert same_bits(*(others_move(tmp_path, frame, settings) for frame in (table(), changed)))


def test_one_clients_values_cant_make_a_feature_of_an_id(tmp_path):
    frame = table().assign(id=np.arange(40) * 7 % 40).astype(object)
    assert on_table(tmp_path, frame, COLOURS).model(torch.zeros(1, 5).double()).shape == (1, 3)
    frame.loc[:4, "id"] = 0.5
    with pytest.raises(InputError, match=r"column 'id' .* data.args.ignore"):
        on_table(tmp_path, frame, COLOURS)


def test_one_label_cant_turn_a_built_in_classifier_into_a_regression(tmp_path):
    changed, loss = table(), lambda output, labels: (output[:, 0] - labels).square()
    changed.loc[0, "label"] = 0.5
    with pytest.raises(InputError, match=r"model\.args\.outputs"):
        on_table(tmp_path, changed, COLOURS, loss=loss)
    changed.loc[5, "label"] = 0.5  # another client's
    assert on_table(tmp_path, changed, COLOURS, loss=loss).model[-1].out_features == 1


def test_one_cell_cant_add_a_column_to_a_table_without_a_header(tmp_path):
    (tmp_path / "t.csv").write_text("".join(f"{n / 7},,{n % 2}\n" for n in range(40)))
    source = f"data.source=csv data.path={tmp_path / 't.csv'} data.args.header=false data.label=2"
    with pytest.raises(InputError, match="column 2 is empty"):
        run(PRIVATE, source)


@pytest.mark.parametrize(("index", "key"), [(0, "zero_based"), (9, "features")])
def test_one_row_cant_change_libsvms_features(tmp_path, index, key):
    def features(extra, settings):
        rows = [f"{n % 2} qid:{n // 4} 1:{n} 2:1\n" for n in range(16)]
        (tmp_path / "test").write_text("".join(rows))
        (tmp_path / "train").write_text("".join(rows) + extra)
        source = f"data.source=libsvm data.path={tmp_path / 'train'} model.name=linear"
        return run(PRIVATE, source, settings).model[-1].in_features

    extra, tested = f"1 qid:0 {index}:1\n", f"data.test_path={tmp_path / 'test'}"
    assert features("", tested) == 2
    assert features(extra, "data.args.features=10 data.args.zero_based=true") == 10
    with pytest.raises(InputError, match=f"data.args.{key}: .* index {index}"):
        features(extra, tested)
    with pytest.raises(InputError, match=r"data\.args\.features: under privacy"):
        features("", "")


def test_a_built_in_source_is_standardised_by_constants():
    pixels = load_digits().data
    given = f"data.normalize.mean={pixels.mean():.3f} data.normalize.std={pixels.std():.3f}"
    assert same_bits(run(PRIVATE).model, run(PRIVATE, given).model)


def test_texts_have_a_fixed_alphabet_and_length(tmp_path):
    def trained(own, *settings):
        texts = {"a": own, "b": ["xy", "yx"], "c": ["xx", "yy"]}
        users = {name: {"x": x, "y": [0, 1]} for name, x in texts.items()}
        (tmp_path / "d.json").write_text(json.dumps({"user_data": users}))
        source = f"data.source=leaf data.path={tmp_path / 'd.json'} target.kind=client"
        return run(PRIVATE, source, "model.name=linear", *settings).model

    length = "data.args.length=4"
    assert same_bits(trained(["xy", "yy"], length), trained(["ab€", "y"], length))
    with pytest.raises(InputError, match=r"data\.args\.length"):
        trained(["abc", "y"])


def test_a_training_image_doesnt_choose_the_channels(tmp_path):
    images = [png(np.zeros((2, 2), np.uint8))] * 4
    pd.DataFrame({"image": images, "label": [0, 1] * 2}).to_parquet(tmp_path / "d.parquet")
    with pytest.raises(InputError, match=r"data\.args\.grey"):
        run(PRIVATE, f"data.source=parquet data.path={tmp_path / 'd.parquet'}")


class FromFirstBatch(nn.modules.lazy.LazyModuleMixin, nn.Module):
    """Starts from its first batch's mean, as ActNorm does."""

    def __init__(self):
        super().__init__()
        self.centre = nn.UninitializedParameter()

    def initialize_parameters(self, x):
        if self.has_uninitialized_params():
            self.centre.materialize(x.shape[1:])
            self.centre.data.copy_(x.mean(0))

    def forward(self, x):
        return x - self.centre


@pytest.mark.parametrize("engine", ["loop", "auto"])
def test_a_lazy_model_keeps_no_trace_of_an_example(engine):
    def model():
        layers = nn.Embedding(9, 4, max_norm=1), nn.Flatten(), FromFirstBatch(), nn.LazyLinear(2)
        return nn.Sequential(*layers)

    def trained(tokens):
        own, others = (
            [TensorDataset(torch.tensor([t] * 2), torch.arange(2))] for t in (tokens, [1, 2])
        )
        settings = f"target.kind=client execution.engine={engine}"
        return run(PRIVATE, settings, model=model, train=own + others * 2).model

    assert same_bits(trained([3, 4]), trained([7, 8]))
