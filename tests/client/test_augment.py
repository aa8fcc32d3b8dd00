"""Crops and flips of whole batches, against torchvision on one example at a time."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.transforms import v2

from auxfed import InputError
from auxfed_client.data import augment
from auxfed_common.settings.problem import DataSettings

SIDES = st.integers(4, 9)
CROPS = st.fixed_dictionaries(
    {"size": st.integers(1, 4) | st.lists(st.integers(1, 4), min_size=2, max_size=2)},
    optional={
        "padding": st.none() | st.integers(0, 3),
        "fill": st.sampled_from([0, 0.5, -1]),
        "padding_mode": st.sampled_from(["constant", "edge", "reflect"]),
    },
)
FLIPS = st.fixed_dictionaries({}, optional={"p": st.sampled_from([0, 0.3, 1])})
ENTRIES = st.one_of(
    CROPS.map(lambda args: {"RandomCrop": args}),
    FLIPS.map(lambda args: {"RandomHorizontalFlip": args}),
    FLIPS.map(lambda args: {"RandomVerticalFlip": args}),
)


def by_torchvision(entries, images):
    for entry in entries:
        ((name, args),) = entry.items()
        images = torch.stack([*map(getattr(v2, name)(**args), images)])
    return images


def with_next_draw(function, images):
    torch.manual_seed(len(images))
    return function(images), torch.rand(1)


@settings(max_examples=150)
@given(ENTRIES, FLIPS, st.sampled_from([1, 5, 70]), SIDES, SIDES, st.booleans())
def test_a_batch_gets_torchvisions_images_and_draws(entry, flip, count, height, width, double):
    entries = [entry, {"RandomHorizontalFlip": flip}]
    images = torch.randn(count, 3, height, width, dtype=torch.float64 if double else None)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(augment, "_of_torchvision", lambda *_: pytest.fail("it isn't batched"))
        found = with_next_draw(augment.build_augment(DataSettings(augment=entries)), images)
    expected = with_next_draw(lambda each: by_torchvision(entries, each), images)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("args", "shape"),
    [
        ({"size": 6, "pad_if_needed": True}, (4, 1, 5, 5)),
        ({"size": 4, "padding": [1, 2], "padding_mode": "symmetric"}, (4, 1, 5, 5)),
        ({"size": 4}, (4, 5, 5)),
    ],
)
def test_other_arguments_and_inputs_are_left_to_torchvision(args, shape):
    entries, images = [{"RandomCrop": args}], torch.randn(shape)
    found = with_next_draw(augment.build_augment(DataSettings(augment=entries)), images)
    expected = with_next_draw(lambda each: by_torchvision(entries, each), images)
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


def test_a_crop_that_doesnt_fit_is_refused_in_torchvisions_words():
    with pytest.raises(InputError, match="RandomCrop: Required crop size"):
        augment.build_augment(DataSettings(augment=[{"RandomCrop": {"size": 9}}]))(
            torch.zeros(2, 1, 5, 5)
        )
