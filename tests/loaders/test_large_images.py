"""Large images are reduced as they are decoded, and alike by every loader."""

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageOps
from torchvision.transforms.v2 import functional as F

from dcfast_loaders import ViewSpec, open_dataset, plain_batches
from dcfast_loaders.dataset.stores import FileStore
from dcfast_loaders.images.reduction import Reduction
from support.pictures import IN_LEVELS, LOADERS, build, level_gap, split_for, write_photos

VIEWS = [ViewSpec(96, blur=0.5), ViewSpec(48, crop_scale=(0.05, 0.3))]
# Each file's size and EXIF orientation. Odd sides end in partial blocks.
FILES = {
    "plain.jpg": ((1800, 1200), 1),
    "odd.jpg": ((1803, 1201), 1),
    "gray.jpg": ((1800, 1200), 1),
    "turned.jpg": ((1800, 1200), 6),
    "turned_odd.jpg": ((1803, 1201), 3),
    "lossless.bmp": ((1803, 1201), 1),
    "ordinary.jpg": ((500, 375), 1),
}


@pytest.fixture(scope="module")
def large(tmp_path_factory):
    root = tmp_path_factory.mktemp("large")
    photo = Image.open(write_photos(tmp_path_factory.mktemp("photo"), 1) / "class0/0.jpg")
    for name, (size, orientation) in FILES.items():
        exif = Image.Exif()
        exif[ExifTags.Base.Orientation] = orientation
        picture = photo.resize(size).convert("L" if "gray" in name else "RGB")
        picture.save(root / name, exif=exif, quality=90)
    return root


def upright(name):
    return F.pil_to_tensor(ImageOps.exif_transpose(Image.open(name)).convert("RGB"))


@pytest.mark.parametrize(
    ("extent", "size", "factor"),
    [
        ((1080, 1920), 32, 1),
        ((1200, 1800), 224, 1),
        ((1500, 2000), 224, 2),
        ((3000, 4000), 224, 4),
        ((3000, 4000), 448, 2),
        ((3000, 4000), 96, 8),
        ((300, 60_000), 224, 1),
    ],
)
def test_the_smallest_crop_keeps_as_many_pixels_as_the_view(hundred, extent, size, factor):
    views = [ViewSpec(size), ViewSpec(size // 3, crop_scale=(0.05, 0.3))]
    with build("folder", open_dataset(hundred).train, views, workers=0) as loader:
        assert loader.job.reduction.factor(*extent) == factor


@pytest.mark.parametrize("factor", [2, 4, 8])
def test_a_reduced_image_holds_the_means_of_blocks(large, factor):
    split = open_dataset(large).train
    for index, name in enumerate(split.names):
        own = 1 if "ordinary" in name else factor
        means = torch.nn.functional.avg_pool2d(upright(name).float(), own, ceil_mode=True)
        reduced = split.read(index, Reduction(short_side=1200 // factor))
        assert reduced.shape == means.shape
        assert (reduced - means).abs().mean() <= (0.6 if own > 1 else 0)


def test_a_large_jpeg_is_never_decoded_whole(large, monkeypatch):
    split = open_dataset(large).train
    monkeypatch.setattr(Image.Image, "reduce", None)
    for index, name in enumerate(split.names):
        if not name.endswith(("turned_odd.jpg", ".bmp")):
            assert max(split.read(index, Reduction(short_side=300)).shape) <= 500


@pytest.mark.parametrize("name", LOADERS)
def test_every_loader_gives_the_same_views(name, large):
    with (
        build(name, split_for(name, large), VIEWS, batch_size=7) as loader,
        build("folder", open_dataset(large).train, VIEWS, batch_size=7, workers=0) as other,
    ):
        assert loader.job.reduction.factor(1200, 1800) == 4
        for epoch in range(2):
            assert level_gap(next(loader.epoch(epoch)), next(other.epoch(epoch))) < 1


def test_kept_images_are_not_read_again_and_change_no_view(large, monkeypatch):
    split, read, reduced = open_dataset(large).train, [], FileStore.reduced
    monkeypatch.setattr(FileStore, "reduced", lambda *given: read.append(1) or reduced(*given))
    batches = []
    for kept in (0, 3, 7):
        room = kept * 3 * 500 * 375
        with build("folder", split, VIEWS, batch_size=7, workers=0, cache_bytes=room) as loader:
            list(loader.epoch(0))
            read.clear()
            batches += loader.epoch(1)
        assert len(read) == 7 - kept
    assert [level_gap(batch, batches[0]) for batch in batches] == [0, 0, 0]


def test_plain_batches_stay_within_a_level_of_torchvisions(large):
    split = open_dataset(large).train.subset([0, 3, 4, 5])
    (batch,) = plain_batches(split, size=100, batch_size=4, device="cpu", workers=0, **IN_LEVELS)
    for view, name in zip(batch.views[0], split.names, strict=True):
        expected = F.center_crop(F.resize(upright(name), 100, F.InterpolationMode.BICUBIC), 100)
        gap = np.abs(view.round().numpy() - expected.numpy()).mean()
        assert gap == 0 if "ordinary" in name else gap < 1
