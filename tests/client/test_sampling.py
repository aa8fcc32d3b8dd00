import numpy as np
import pytest

from auxfed_client.data.sampling import Sampler


@pytest.mark.parametrize(
    ("examples", "batch", "expected"),
    [(10, 4, [4, 4, 2]), (9, 4, [4, 5]), (3, 4, [3]), (3, 1, [1, 1, 1]), (7, "full", [7])],
)
def test_an_epoch_visits_every_example_once(examples, batch, expected):
    rows, sizes = Sampler(batch, steps=None, epochs=2).draw(examples, seed=0)
    assert sizes == expected * 2
    assert sorted(rows[:examples]) == sorted(rows[examples:]) == list(range(examples))


def test_steps_are_full_batches_with_a_new_shuffle_when_the_data_runs_out():
    rows, sizes = Sampler(4, steps=5).draw(10, seed=0)
    assert sizes == [4] * 5
    assert sorted(rows[:10]) == sorted(rows[10:]) == list(range(10))
    assert not np.array_equal(rows[:10], rows[10:])


def test_only_replacement_repeats_an_example_within_a_pass():
    assert len(set(Sampler(10, steps=10).draw(1000, seed=0)[0])) == 100
    assert len(set(Sampler(50, replacement=True).draw(50, seed=0)[0])) < 50
