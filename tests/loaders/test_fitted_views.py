"""Views of strips, rectangular views and deep images, through the sampler and every loader."""

import hashlib
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from dcfast_loaders import DataError, PixelFormat, ViewSpec, open_dataset
from dcfast_loaders.images.reduction import Reduction
from dcfast_loaders.loading.views import ViewSampler
from support.pictures import LOADERS, build, level_gap, need, split_for, write_picture

FITS = ["crop", "squash", "pad"]
STRIP = (256, 1600)
MANY = np.arange(2000)
PLAIN = {"flip": 0, "jitter": 0, "gray": 0}
DEEP = PixelFormat(range=((0, 65535),) * 3, keeps_depth=True)


def boxes(extent, size=32, indices=MANY, **options):
    sampler = ViewSampler(ViewSpec(size, **options), 0, 0)
    return sampler.boxes(0, indices, [extent] * len(indices))


def test_cropped_boxes_are_those_of_the_last_release():
    extents = np.random.RandomState(0).randint(1, 2000, (len(MANY), 2)) // [1, 7] + 1
    drawn = ViewSampler(ViewSpec(32), 7, 1).boxes(3, MANY, extents)
    # Commit e2b200c gave this digest.
    assert hashlib.sha256(drawn.tobytes()).hexdigest()[:16] == "32a0d448e8fa6be3"


@pytest.mark.parametrize("fit", ["squash", "pad"])
@pytest.mark.parametrize(
    ("extent", "size"), [((32, 32), 32), ((375, 375), 224), (STRIP, (16, 100))]
)
def test_an_image_of_the_views_shape_has_the_same_boxes_under_every_fit(fit, extent, size):
    assert np.array_equal(boxes(extent, size, fit=fit), boxes(extent, size))


@pytest.mark.parametrize(("size", "fit"), [(32, "squash"), ((16, 100), "crop")])
def test_the_boxes_of_a_strip_are_those_of_a_square_when_stretched(size, fit):
    ours = boxes(STRIP, size, fit=fit) / np.tile(STRIP, 2)
    gaps = np.abs(ours - boxes((640, 640)) / 640).max(1)
    assert np.mean(gaps < 0.01) > 0.99  # A try at the very edge may fit only one of the two.


@pytest.mark.parametrize("fit", ["squash", "pad"])
def test_views_reach_the_ends_of_a_strip_as_often_as_those_of_a_square(fit):
    def shares(drawn, width):
        left, right = drawn[:, 1] / width, (drawn[:, 1] + drawn[:, 3]) / width
        return [np.mean((left <= x) & (x < right)) for x in (0.02, 0.25, 0.5, 0.75, 0.98)]

    expected = shares(boxes((1600, 1600)), 1600)
    assert shares(boxes(STRIP, fit=fit), 1600) == pytest.approx(expected, abs=0.01)
    assert min(expected) > 0.08


@given(*[st.integers(1, 3000)] * 2, *[st.integers(1, 300)] * 2, st.sampled_from(FITS))
def test_a_box_holds_as_much_of_its_image_as_its_size_allows(height, width, tall, wide, fit):
    drawn = boxes((height, width), (tall, wide), MANY[:20], fit=fit)
    corner, lengths = drawn[:, :2], drawn[:, 2:]
    inside = np.minimum(corner + lengths, (height, width)) - np.maximum(corner, 0)
    assert (lengths >= 1).all()
    assert np.array_equal(inside, np.minimum(lengths, (height, width)) if fit == "pad" else lengths)


def test_a_rectangular_view_turns_only_by_halves_and_says_so(hundred, caplog):
    spec = ViewSpec((8, 12), quarter_turns=1.0)
    shares = ViewSampler(spec, 0, 0).params(0, MANY).quarter_turns.bincount() / len(MANY)
    assert shares.tolist() == pytest.approx([0.5, 0, 0.5], abs=0.03)
    with (
        caplog.at_level(logging.INFO),
        build("resident", open_dataset(hundred).train, [spec]) as it,
    ):
        assert next(it.epoch(0)).views[0].shape == (10, 3, 8, 12)
    assert "180 degrees" in caplog.text


def test_an_unknown_fit_is_named():
    with pytest.raises(DataError, match="crop, squash or pad"):
        ViewSpec(32, fit="stretch")


@pytest.mark.parametrize("extent", [(3000, 4000), (1200, 12_000), (12_000, 1200), (700, 30_000)])
@pytest.mark.parametrize("size", [224, (64, 256)])
def test_a_reduced_image_has_enough_pixels_along_both_sides(hundred, extent, size):
    spec = ViewSpec(size, fit="squash")
    with build("folder", open_dataset(hundred).train, [spec], workers=0) as loader:
        reduced = loader.job.reduction.extent(*extent)
    smallest = np.multiply(reduced, 0.08**0.5)
    assert reduced == extent or (smallest >= spec.sides).all()
    assert reduced != extent or min(extent) < 2000


@pytest.fixture(scope="module")
def strips(tmp_path_factory):
    root = tmp_path_factory.mktemp("strips")
    for number, size in enumerate([(200, 32), (31, 170), (48, 48), (90, 60)] * 2):
        write_picture(root / f"{number}.{'jpg' if number < 6 else 'png'}", number, size)
    return root


@pytest.mark.parametrize("name", LOADERS)
def test_every_loader_gives_the_same_views(name, strips, device):
    views = [ViewSpec(size, blur=0.5, fit=fit) for fit in FITS for size in (24, (12, 40))]
    options = {"batch_size": 8, "mean": (0.2, 0.5, 0.9)}
    with (
        build(name, split_for(name, strips), views, device=device, **options) as loader,
        build("folder", open_dataset(strips).train, views, workers=0, **options) as other,
    ):
        for epoch in range(2):
            (ours,), (theirs,) = loader.epoch(epoch), other.epoch(epoch)
            assert [view.shape[2:] for view in ours.views] == [(24, 24), (12, 40)] * 3
            assert level_gap(ours, theirs) < 1


@pytest.mark.parametrize("name", ["resident", "folder"])
def test_a_padded_view_is_the_centred_image_on_the_mean_colour(name, tmp_path):
    Image.new("RGB", (80, 20), "white").save(tmp_path / "white.png")
    views = [ViewSpec(16, crop_scale=(1, 1), fit="pad", **PLAIN)]
    mean = (0.2, 0.4, 0.6)
    with build(name, open_dataset(tmp_path).train, views, batch_size=1, mean=mean) as loader:
        view = next(loader.epoch(0)).views[0][0]
    expected = torch.zeros(3, 16, 16)
    expected[:, 6:10] = 255 * (1 - torch.tensor(mean).view(3, 1, 1))
    assert (view - expected).abs().max() < 1e-3


@pytest.fixture(scope="module")
def relief(tmp_path_factory):
    """Ramps that rise by 200 of 65,535 from left to right, which is under one level of 255."""
    root = tmp_path_factory.mktemp("relief")
    for number in range(4):
        ramp = np.tile(40_000 + 1000 * number + np.arange(200), (40, 1))
        Image.fromarray(ramp.astype(np.uint16)).save(root / f"{number}.png")
    return open_dataset(root).train.with_format(DEEP)


def assert_holds_the_ramps(batch):
    for view, number in zip(batch.views[0].cpu(), batch.indices.tolist(), strict=True):
        expected = 40_000 + 1000 * number + torch.arange(200.0).view(25, 8).mean(1)
        # The filter is cut off at either end.
        assert (257 * view - expected)[..., 2:-2].abs().max() < 0.1


# No box of this area fits, so each view is of the whole image.
WHOLE_RAMP = [ViewSpec((5, 25), crop_scale=(2, 2), fit="squash", **PLAIN)]


@pytest.mark.parametrize("name", ["auto", "resident", "folder", "dali"])
def test_deep_images_are_never_rounded(name, relief, device):
    need(name)
    with build(name, relief, WHOLE_RAMP, batch_size=4, device=device) as loader:
        assert_holds_the_ramps(next(loader.epoch(0)))


def test_large_deep_images_are_kept_at_their_depth(relief, monkeypatch, caplog):
    monkeypatch.setattr(Reduction, "factor", lambda *_: 2)
    room = 3 * (4 * 3 * 20 * 100)
    with (
        caplog.at_level(logging.INFO),
        build("folder", relief, WHOLE_RAMP, batch_size=4, workers=0, cache_bytes=room) as loader,
    ):
        for epoch in range(2):
            assert_holds_the_ramps(next(loader.epoch(epoch)))
    assert "keeps 3 of the 4" in caplog.text


def test_dali_scales_the_jpegs_of_a_deep_set(strips, device):
    split = split_for("dali", strips, DEEP)
    with (
        build("dali", split, batch_size=8, device=device) as loader,
        build("folder", split, batch_size=8, workers=0) as other,
    ):
        assert level_gap(next(loader.epoch(0)), next(other.epoch(0))) < 1


def test_ffcv_refuses_deep_images_and_auto_says_why_it_passes_it_over(relief, monkeypatch, caplog):
    with pytest.raises(DataError, match=r"only 8-bit RGB. Set data.loader to auto"):
        build("ffcv", relief, batch_size=4)
    monkeypatch.setattr("dcfast_loaders.dataset.memory.is_small", lambda _: False)
    with caplog.at_level(logging.INFO), build("auto", relief, batch_size=4, workers=0):
        assert "folder loader: the images are deep" in caplog.text


@pytest.mark.parametrize(
    ("page", "heading", "shape"),
    [
        ("loaders.md", "In your own code", (32, 3, 64, 128)),
        ("kernels.md", "The augmentation", (2, 3, 24, 32)),
    ],
)
def test_the_documented_examples_run(page, heading, shape, hundred, tmp_path, monkeypatch):
    text = (Path(__file__).parents[2] / "docs" / page).read_text("utf-8")
    shutil.copytree(hundred / "class0", tmp_path / "photos/a")
    shutil.copytree(hundred / "class1", tmp_path / "photos/b")
    monkeypatch.chdir(tmp_path)
    names = {}
    exec(re.search(rf"## {heading}\n.*?```python\n(.*?)```", text, re.S)[1], names)
    made = names["batch"].views[-1] if "batch" in names else names["views"]
    assert made.shape == shape
