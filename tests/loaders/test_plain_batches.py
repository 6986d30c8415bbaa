import shutil

import numpy as np
import pytest
import timm.data
import torch
from PIL import Image
from torchvision.transforms import InterpolationMode
from torchvision.transforms.v2 import functional as tv

from dcfast_kernels.augment import sides
from dcfast_loaders import PixelFormat, Preprocessing, open_dataset, open_images, plain_batches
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


MEAN, STD = (0.5, 0.4, 0.3), (0.2, 0.25, 0.3)
TIMM_MODES = {"squash": "squash", "pad": "border", "crop": "center"}


@pytest.mark.parametrize("size", [24, (16, 56), (40, 18)])
@pytest.mark.parametrize(
    ("fit", "fraction"), [("squash", 1), ("pad", 1), ("crop", 1), ("crop", 0.8)]
)
def test_each_fit_is_timms(batches, tmp_path, fit, fraction, size):
    for number, shape in enumerate([(200, 31), (33, 120), (50, 50), (9, 14), (56, 16)]):
        write_picture(tmp_path / f"{number}.png", seed=number, size=shape)
    split = open_images(tmp_path)
    (batch,) = batches(split, size=size, fit=fit, crop_fraction=fraction, mean=MEAN, std=STD)
    theirs = timm.data.create_transform(
        (3, *sides(size)),
        interpolation="bicubic",
        crop_mode=TIMM_MODES[fit],
        crop_pct=fraction,
        mean=MEAN,
        std=STD,
    )
    for name, view in zip(split.names, batch.views[0].cpu(), strict=True):
        levels = (view - theirs(Image.open(name))) * 255 * torch.tensor(STD).view(3, 1, 1)
        # Pillow rounds its filter's weights otherwise, which can move a level on each axis.
        assert levels.abs().max() < 2.01


@pytest.mark.parametrize("fit", ["squash", "pad"])
@pytest.mark.parametrize("shape", [(2, 40_000), (40_000, 2), (30, 900)])
def test_both_ends_of_a_sliver_stay_in_view(fit, shape):
    image = torch.zeros(3, *shape, dtype=torch.uint8)
    along = image if shape[1] > shape[0] else image.transpose(1, 2)
    along[0, :, : max(shape) // 16], along[2, :, -max(shape) // 16 :] = 255, 255
    fitted = Preprocessing(size=32, fit=fit, mean=(0,) * 3, std=(1,) * 3).fitted(image)
    profile = fitted.amax(1 if shape[1] > shape[0] else 2)
    assert profile[:, 0].tolist() == pytest.approx([255, 0, 0], abs=2)
    assert profile[:, -1].tolist() == pytest.approx([0, 0, 255], abs=2)


@pytest.mark.parametrize("fit", ["squash", "pad", "crop"])
def test_deep_pixels_are_not_rounded_on_the_way(batches, tmp_path, fit):
    """The whole ramp lies within one 8-bit level."""
    ramp = np.tile(30_000 + np.arange(96, dtype=np.uint16), (48, 1))
    Image.fromarray(ramp).save(tmp_path / "ramp.png")
    format = PixelFormat(range=((0, 65535),) * 3, keeps_depth=True)
    split = open_images(tmp_path).with_format(format)
    options = {"size": 24, "fit": fit, "mean": (0.25,) * 3, "std": (1,) * 3}
    (batch,) = batches(split, **options)
    view = batch.views[0][0].cpu()
    start, step = (24, 2) if fit == "crop" else (0, 4)
    expected = 30_000 + start + step * (torch.arange(24) + 0.5) - 0.5
    # At the ends, the filter is one-sided.
    assert (65535 * (view[0, 12] + 0.25) - expected)[2:-2].abs().max() < 0.05
    assert (view[:, 0].abs().max() < 1e-6) == (fit == "pad")
    torch.testing.assert_close(Preprocessing(**options)(split, 0), view)
