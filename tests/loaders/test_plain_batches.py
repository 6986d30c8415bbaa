import shutil

import pytest
import torch
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

from dcfast_loaders import open_dataset, open_images, plain_batches
from dcfast_loaders.dataset import memory
from support.pictures import IN_LEVELS, write_picture


@pytest.fixture(params=["from memory", "from workers"])
def batches(request, monkeypatch, device):
    monkeypatch.setattr(memory, "is_small", lambda split: request.param == "from memory")
    defaults = {"size": 14, "batch_size": 16, "device": device, "workers": 2, **IN_LEVELS}
    return lambda split, **options: list(plain_batches(split, **defaults | options))


@pytest.mark.parametrize(("count", "world_size"), [(42, 2), (42, 4), (3, 4)])
def test_each_image_is_scored_once_across_ranks(batches, hundred, count, world_size):
    split = open_dataset(hundred).train.subset(range(count))
    shares = [batches(split, rank=rank, world_size=world_size) for rank in range(world_size)]
    seen = [batch for share in shares for batch in share]
    assert sorted(torch.cat([batch.indices for batch in seen]).tolist()) == list(range(count))
    assert all(len(b.views[0]) == len(b.indices) == len(b.labels) <= 16 for b in seen)


@pytest.mark.parametrize(("fraction", "short_side"), [(1.0, 14), (0.875, 16)])
def test_the_view_is_torchvisions_resize_and_centre_crop(batches, hundred, fraction, short_side):
    split = open_dataset(hundred).train.subset(range(15))
    (batch,) = batches(split, crop_fraction=fraction)
    for index, view in enumerate(batch.views[0].cpu()):
        resized = tv.resize(split.read(index), [short_side], InterpolationMode.BICUBIC)
        assert (view - tv.center_crop(resized, [14])).abs().max() < 1e-3


def test_bad_images_are_named_and_dropped(batches, hundred, tmp_path, caplog):
    root = shutil.copytree(hundred / "class0", tmp_path / "flat")
    for number in (0, 1, 5):
        (root / f"{number:03}.jpg").write_bytes(b"")
    found = batches(open_images(root), batch_size=2)
    assert torch.cat([batch.indices for batch in found]).tolist() == [2, 3, 4, *range(6, 25)]
    assert all(len(batch.views[0]) == len(batch.indices) > 0 for batch in found)
    assert caplog.text.count("it is empty") == 3


def test_a_sliver_is_not_enlarged_whole(batches, tmp_path):
    (batch,) = batches(open_images(write_picture(tmp_path / "a.png", size=(200_000, 1))), size=224)
    assert batch.views[0].shape == (1, 3, 224, 224)
