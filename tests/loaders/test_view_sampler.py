"""The draws, against torchvision's own."""

import hashlib
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.stats import ks_2samp
from torchvision import transforms

from dcfast_loaders import ViewSpec
from dcfast_loaders.loading.order import _mix, epoch_order
from dcfast_loaders.loading.views import ViewSampler

SPEC = ViewSpec(32, blur=0.3, solarize=0.1)
MANY = np.arange(3000)


def test_the_generator_is_splitmix64():
    # The reference generator's first outputs from a state of zero.
    outputs = _mix(np.zeros(1, np.uint64), np.arange(2, dtype=np.uint64))
    assert outputs.tolist() == [0xE220A8397B1DCDAF, 0x6E789E6AA1B965F4]


@pytest.mark.parametrize("extent", [(32, 32), (375, 500), (20, 400)])
def test_boxes_are_distributed_as_torchvisions(extent):
    torch.manual_seed(0)
    image, draw = torch.empty(3, *extent), transforms.RandomResizedCrop.get_params
    theirs = np.array([draw(image, SPEC.crop_scale, (3 / 4, 4 / 3)) for _ in range(1000)])
    ours = ViewSampler(SPEC, 0, 0).boxes(0, MANY, [extent] * len(MANY))
    assert ks_2samp(ours, theirs).pvalue.min() > 0.001


@given(st.integers(1, 5000), st.integers(1, 5000), st.integers(-(2**70), 2**70))
def test_a_box_lies_within_its_image(height, width, seed):
    boxes = ViewSampler(SPEC, seed, 0).boxes(0, range(20), [(height, width)] * 20)
    assert (boxes[:, :2] >= 0).all()
    assert (boxes[:, 2:] >= 1).all()
    assert (boxes[:, :2] + boxes[:, 2:] <= (height, width)).all()


def test_effects_come_at_their_rates_and_in_their_ranges():
    params = ViewSampler(SPEC, 0, 0).params(0, MANY)
    jittered, blurred = params.jitter[:, 0] != 1, params.sigma > 0
    events = torch.stack([params.flip, jittered, params.gray, blurred, params.solarize]).float()
    assert events.mean(1).tolist() == pytest.approx([0.5, 0.8, 0.2, 0.3, 0.1], abs=0.03)
    assert (torch.corrcoef(events) - torch.eye(5)).abs().max() < 0.07
    assert params.jitter.amin(0).tolist() == pytest.approx([0.6, 0.6, 0.8, -0.1], abs=0.005)
    assert params.jitter.amax(0).tolist() == pytest.approx([1.4, 1.4, 1.2, 0.1], abs=0.005)
    assert [s.item() for s in params.sigma[blurred].aminmax()] == pytest.approx([0.1, 2], abs=0.02)
    assert len(params.order.unique(dim=0)) == 24


@pytest.mark.parametrize("chance", [0.0, 0.4, 1.0])
def test_vertical_flips_and_turns_come_at_their_rates(chance):
    spec = replace(SPEC, vertical_flip=chance / 2, quarter_turns=chance)
    params = ViewSampler(spec, 0, 0).params(0, MANY)
    assert params.vertical_flip.float().mean() == pytest.approx(chance / 2, rel=0.1)
    shares = params.quarter_turns.bincount(minlength=4) / len(MANY)
    assert shares[1:].tolist() == pytest.approx([chance / 4] * 3, rel=0.15)
    if chance == 1:
        ways = (params.flip + 2 * params.vertical_flip + 4 * params.quarter_turns).bincount()
        assert ways.tolist() == pytest.approx([len(MANY) / 16] * 16, rel=0.25)


@pytest.mark.parametrize("chance", [0.0, 0.5])
def test_the_other_draws_are_those_of_the_first_release(chance):
    sampler = ViewSampler(replace(SPEC, vertical_flip=chance, quarter_turns=chance), 7, 1)
    boxes, params = sampler.boxes(3, MANY[:100], [(375, 500)] * 100), sampler.params(3, MANY[:100])
    effects = params.flip, params.jitter, params.order, params.gray, params.sigma, params.solarize
    draws = np.column_stack([boxes, *effects])
    # Commit d812d6f gave this digest.
    assert hashlib.sha256(draws.tobytes()).hexdigest()[:16] == "5263c4b39bf35c43"


def test_draws_depend_on_seed_epoch_sample_and_view_and_on_nothing_else():
    def draws(seed=0, epoch=0, view=0, indices=MANY):
        sampler = ViewSampler(ViewSpec(32, jitter=1), seed, view)
        boxes = sampler.boxes(epoch, indices, [(500, 500)] * len(indices))
        return np.column_stack([boxes, sampler.params(epoch, indices).jitter])

    assert np.array_equal(draws(indices=MANY[::-7]), draws()[::-7])
    for other in (draws(seed=1), draws(epoch=1), draws(view=1), draws(indices=MANY + 1)):
        for ours, theirs in zip(draws().T, other.T, strict=True):
            assert abs(np.corrcoef(ours, theirs)[0, 1]) < 0.07


def test_sorted_data_gives_wide_batches_in_an_order_of_its_own():
    labels = np.arange(4096) * 20 // 4096
    order = epoch_order(4096, 0, 0)
    assert min(len(set(batch)) for batch in labels[order].reshape(-1, 256)) >= 19
    assert np.array_equal(order, epoch_order(4096, 0, 0))
    assert len({epoch_order(4096, *key).tobytes() for key in [(0, 0), (0, 1), (1, 0)]}) == 3
