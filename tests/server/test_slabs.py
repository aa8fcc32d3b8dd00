import torch

from auxfed.state.slabs import Slabs


def test_a_place_is_used_again_only_when_no_view_of_its_tensor_is_left():
    slabs, first = Slabs(), torch.randn(50, 101).T
    kept = slabs.copy_of(first)
    address, view = kept.data_ptr(), kept[3]
    assert kept.equal(first) and kept.is_contiguous() and address % 64 == 0
    del kept
    other = slabs.copy_of(torch.zeros(101, 50))
    assert view.equal(first[3]) and other.data_ptr() != address
    del view
    assert slabs.copy_of(first).data_ptr() == address
