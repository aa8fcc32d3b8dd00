"""The file through which one machine's workers share clients' states."""

import os

import pytest
import torch

from auxfed.backends.shared_memory import FileState, Slot, StateFile, write
from auxfed.state.store import ClientStore

pytestmark = pytest.mark.skipif(not hasattr(os, "memfd_create"), reason="needs Linux")


def written(file, value):
    slot = Slot(file, file.take())
    spans = write(file.path, slot.number, {"m": torch.full((3,), value)})
    return {"m": FileState(slot, spans["m"], "here")}


def test_a_state_keeps_its_slot_until_the_next_is_committed():
    file, store, slots = StateFile(), ClientStore(1e6), set()
    for round in range(1, 9):
        store.stage(4, written(file, float(round)))
        assert round == 1 or store.state(4)["m"].tolist() == [round - 1] * 3
        store.commit(round)
        slots.add(store.places(4)["m"].slot.number)
    assert slots == {0, 1}


def test_a_worker_that_wakes_late_spoils_nothing():
    file = StateFile()
    given_to_the_sleeper = file.take()
    states = [written(file, 1.0) for _ in range(3)]
    write(file.path, given_to_the_sleeper, {"m": torch.zeros(3)})
    assert all(state["m"].fetch().tolist() == [1] * 3 for state in states)
