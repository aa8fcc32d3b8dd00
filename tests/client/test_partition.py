import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from auxfed import InputError
from auxfed_client.data.partition import split
from auxfed_common.settings.problem import PartitionSettings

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
