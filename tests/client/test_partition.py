import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils.data import TensorDataset

from auxfed import InputError
from auxfed.preparation.holdings import Holdings
from auxfed.studies.partition_view import partitioned
from auxfed_client.data.partition import split
from auxfed_common.settings.problem import PartitionSettings
from support import clients, experiment, flat, run

BALANCED = np.arange(2000) % 10


def deal(labels, **settings):
    return split(PartitionSettings(**{"seed": 0, **settings}), len(labels), lambda: labels)


def label_shares(partition, labels):
    counts = [
        np.bincount(labels[partition.indices(i)], minlength=10) for i in range(len(partition))
    ]
    return np.array(counts) / partition.sizes[:, None]


@given(
    labels=st.lists(st.integers(0, 6), min_size=48, max_size=200).map(np.array),
    kind=st.sampled_from(["iid", "dirichlet", "shards", "quantity"]),
    over=st.sampled_from(["clients", "classes"]),
    clients=st.integers(1, 16),
    min_examples=st.integers(1, 3),
    concentration=st.sampled_from([1e-9, 1e-3, 0.5, 100]),
    seed=st.integers(0, 99),
)
def test_every_partition_is_disjoint_complete_and_repeatable(labels, **settings):
    partition = deal(labels, **settings)
    held = np.concatenate([partition.indices(client) for client in range(settings["clients"])])
    assert sorted(held) == list(range(len(labels)))
    assert partition.sizes.min() >= settings["min_examples"]
    assert np.array_equal(partition.owners(), deal(labels, **settings).owners())


@pytest.mark.parametrize("over", ["clients", "classes"])
def test_concentration_runs_from_single_labels_to_iid(over):
    def largest_share(concentration):
        partition = deal(
            BALANCED, kind="dirichlet", over=over, clients=5, concentration=concentration
        )
        return label_shares(partition, BALANCED).max(1).mean()

    assert largest_share(0.01) > 0.3
    assert largest_share(100) < 0.15


@pytest.mark.parametrize("over", ["clients", "classes"])
def test_an_extreme_dirichlet_finishes_with_no_empty_client(over):
    partition = deal(BALANCED, kind="dirichlet", over=over, clients=1000, concentration=0.001)
    assert (len(partition), partition.sizes.sum()) == (1000, 2000)
    assert partition.sizes.min() >= 1


def test_a_class_of_one_example_goes_to_one_client():
    labels = np.append(np.zeros(99, int), 1)
    partition = deal(labels, kind="dirichlet", clients=4, concentration=100)
    assert sorted(partition.order) == list(range(100))


def test_shards_limit_the_labels_of_each_client():
    partition = deal(BALANCED, kind="shards", clients=10, shards_per_client=2)
    assert np.count_nonzero(label_shares(partition, BALANCED), axis=1).max() == 2
    assert set(partition.sizes) == {200}


def test_quantity_skews_the_sizes():
    sizes = deal(BALANCED, kind="quantity", clients=10).sizes
    assert sizes.max() > 5 * sizes.min()


def test_too_many_clients_are_refused():
    with pytest.raises(InputError, match=r"partition\.clients.*2,000 training examples"):
        deal(BALANCED, kind="iid", clients=2001)


def test_over_classes_the_last_client_is_like_the_others():
    labels = np.arange(60_000) % 10
    for seed in range(5):
        settings = {"kind": "dirichlet", "over": "classes", "clients": 100, "seed": seed}
        shares = label_shares(deal(labels, concentration=10_000, **settings), labels)
        assert 0.04 < shares.min() < shares.max() < 0.17
        purity = (label_shares(deal(labels, concentration=0.5, **settings), labels) ** 2).sum(1)
        assert purity.mean() == pytest.approx((0.5 + 1) / (5 + 1), abs=0.04)  # Dirichlet's E Σp²


def holders(folder, y, *settings):
    np.savez(folder / "d.npz", x=np.arange(len(y)) / 1, y=y)
    source = f"data.source=npz data.path={folder / 'd.npz'}"
    return partitioned(experiment(source, *settings))


@pytest.mark.parametrize("kind", ["shards", "dirichlet"])
@pytest.mark.parametrize("rows", [np.eye(10), np.eye(10, dtype=int), np.eye(10) * 0.9 + 0.01])
def test_one_hot_labels_are_split_as_integers_are(tmp_path, kind, rows):
    _, expected = holders(tmp_path, BALANCED, f"partition.kind={kind}")
    data, found = holders(tmp_path, rows[BALANCED], f"partition.kind={kind}")
    assert np.array_equal(found.owners(), expected.owners())
    counts = label_shares(found, BALANCED) * found.sizes[:, None]
    assert Holdings.of(data, found, 10).counts.tolist() == counts.round().tolist()


def test_integer_one_hot_labels_train_as_their_classes_do():
    x, y = clients([40])[0].tensors
    results = [run(train=TensorDataset(x, t)) for t in (y, torch.eye(3, dtype=torch.int64)[y])]
    torch.testing.assert_close(*(flat(result.model) for result in results))


@pytest.mark.parametrize("dtype", [int, float])
def test_several_labels_need_the_binary_loss_and_go_by_the_rarest(tmp_path, dtype):
    y = np.column_stack([np.ones(40), np.arange(40) < 20]).astype(dtype)
    settings = "partition.kind=shards partition.clients=2 partition.shards_per_client=1"
    data, partition = holders(tmp_path, y, settings, "loss=binary_cross_entropy")
    assert sorted(Holdings.of(data, partition, 2).counts.tolist()) == [[20, 0], [20, 20]]
    with pytest.raises(InputError, match="binary_cross_entropy"):
        run(f"data.source=npz data.path={tmp_path / 'd.npz'}")


@pytest.mark.parametrize("words", [2, 500])
def test_tokens_are_not_binned(tmp_path, words):
    held = Holdings.of(*holders(tmp_path, np.arange(400).reshape(50, 8) % words), 10)
    assert (held.labels, held.counts.sum()) == (["all"], 50)
