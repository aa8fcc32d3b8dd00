"""The file through which one machine's workers share clients' rows."""

import os

import pytest
import torch

from auxfed.backends.shared_memory import FileState, StateFile
from auxfed.coordinator.store import ClientStore

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


def written(file, value):
    file.slots.write([slot := file.take()], torch.full((1, 3), value))
    return FileState(file, slot, "here")


def test_a_row_keeps_its_slot_until_the_next_is_committed():
    file, store = StateFile(3, torch.float32), ClientStore(3, torch.float32, 1e6)
    slots = set()
    for round in range(1, 9):
        store.stage([4], [written(file, float(round))])
        assert round == 1 or store.state(4).tolist() == [round - 1] * 3
        store.commit(round)
        slots.add(store.place(4).slot)
    assert slots == {0, 1}


def test_a_worker_that_wakes_late_spoils_nothing():
    file = StateFile(3, torch.float32)
    given_to_the_sleeper = file.take()
    rows = [written(file, 1.0) for _ in range(3)]
    file.slots.write([given_to_the_sleeper], torch.zeros(1, 3))
    assert all(row.fetch().tolist() == [1] * 3 for row in rows)
