"""The bands and the range that are measured on a data set."""

import json
import shutil

import imagecodecs
import numpy as np
import pytest
import tifffile
import torch
from PIL import Image

from dcfast_loaders import (
    DataError,
    PixelFormat,
    ViewSpec,
    draw_sheet,
    measure_format,
    open_dataset,
    open_images,
    wrap_dataset,
)
from dcfast_loaders.dataset import memory
from dcfast_loaders.images import decode
from dcfast_loaders.loading import sheet
from dcfast_loaders.sources.splits import join_unlabelled
from support.pixels import levels, picture, read

LEVELS = [picture(seed, 1)[..., 0] for seed in range(16)]


def write(folder, images, prefix="", **options):
    folder.mkdir(parents=True, exist_ok=True)
    for number, values in enumerate(images):
        layout = {"photometric": "minisblack", "planarconfig": "contig"} if values.ndim == 3 else {}
        tifffile.imwrite(folder / f"{prefix}{number:03}.tif", values, **layout | options)
    return folder


def range_of(images):
    return wrap_dataset(list(images)).train.format.range[0]


def read_all(split):
    return np.stack([levels(split, index) for index in range(len(split))])


def noise(seed, side=128):
    return np.random.default_rng(seed).normal(100, 5, (side, side))


@pytest.mark.parametrize(
    "deepen",
    [lambda x: x.astype(np.uint16) * 16, lambda x: x.astype(np.float32) * 30 - 1000],
    ids=["twelve bits", "float counts"],
)
def test_a_deep_copy_gives_the_8_bit_images(tmp_path, deepen):
    split = open_dataset(write(tmp_path, map(deepen, LEVELS))).train
    assert split.format.is_rgb
    assert np.array_equal(read_all(split), np.stack(LEVELS)[..., None].repeat(3, 3))
    assert np.array_equal(read(tmp_path, bands=[0]), LEVELS[0][..., None])


def test_thirteen_bands_each_have_their_own_range(tmp_path):
    values = np.stack([picture(seed, 13) for seed in range(32)])
    values[0, :2, :2], values[1, :2, :2] = 0, 255
    write(tmp_path, values * np.arange(1, 14, dtype=np.uint16) + 500)
    split = open_dataset(tmp_path).train
    assert (split.channels, split.format.is_rgb) == (13, False)
    assert np.array_equal(read_all(split), values)
    assert np.array_equal(read(tmp_path, bands=[12, 3, 0]), values[0][..., [12, 3, 0]])
    assert not measure_format(split, bands=[12, 3, 0]).is_rgb
    assert PixelFormat.from_record(json.loads(json.dumps(split.format.as_record()))) == split.format


@pytest.mark.parametrize("writer", ["Pillow", "unspecified", "16 bits"])
def test_a_fourth_band_is_no_transparency(tmp_path, writer):
    images = [picture(seed, 4) // np.uint8([1, 1, 1, 4]) for seed in range(4)]
    for number, values in enumerate(images):
        if writer == "Pillow":
            Image.fromarray(values).save(tmp_path / f"{number}.tif")
        elif writer == "unspecified":
            tifffile.imwrite(
                tmp_path / f"{number}.tif", values, photometric="rgb", extrasamples=[0]
            )
        else:
            tifffile.imwrite(tmp_path / f"{number}.tif", values.astype("u2"), photometric="rgb")
    assert np.array_equal(
        read(tmp_path, range=(0, 255) if writer == "16 bits" else None), images[0]
    )
    assert measure_format(open_images(tmp_path), bands=[0, 1, 2]).is_rgb


@pytest.mark.parametrize("suffix", ["tif", "png"])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8 bits", "16 bits"])
def test_a_cut_out_is_laid_over_white(tmp_path, suffix, scale):
    image = Image.fromarray(values := np.dstack([picture(0), np.zeros((32, 40), np.uint8)]))
    values[4:28, 4:36, 3], values[5:27, 5:35, 3] = 100, 255
    image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), Image.fromarray(values))
    write_file = tifffile.imwrite if suffix == "tif" else imagecodecs.imwrite
    write_file(tmp_path / f"a.{suffix}", values * scale)
    found = read(tmp_path, range=(0, 65535) if scale > 1 else None)
    assert np.abs(found.astype(float) - image.convert("RGB")).max() <= (scale > 1)
    assert np.array_equal(read(tmp_path, bands=range(4), range=(0, 255 * scale)), values)


def test_no_data_does_not_decide_what_a_fourth_band_is(tmp_path):
    for number in range(3):
        tifffile.imwrite(tmp_path / f"{number}.tif", picture(0, 4) * np.uint8(number == 0))
    assert open_images(tmp_path).channels == 4
    mosaic = np.zeros((32, 40, 4), np.uint8)
    mosaic[:8] = picture(0, 4)[:8] | np.uint8([1, 1, 1, 255])
    tifffile.imwrite(tmp_path / "a.tif", mosaic, extratags=[(42113, "s", 0, "0", True)])
    assert open_images(tmp_path / "a.tif").format == PixelFormat()


def test_ordinary_images_are_not_decoded_to_find_their_format(hundred, monkeypatch):
    monkeypatch.setattr(decode, "read_file", lambda name: pytest.fail("a whole file was read"))
    assert open_dataset(hundred).train.format == PixelFormat()


def test_one_deep_file_among_ordinary_ones(tmp_path):
    Image.fromarray(picture(0) // 2).save(tmp_path / "photo.jpg")
    for number in range(1500):
        (tmp_path / f"{number}.jpg").hardlink_to(tmp_path / "photo.jpg")
    write(tmp_path, [LEVELS[0].astype(np.uint16) * 16], "scan")
    split = open_images(tmp_path)
    assert levels(split, 1501).max() == 255
    assert np.array_equal(levels(split), Image.open(tmp_path / "photo.jpg"))


def test_a_given_range_applies_to_8_bit_files_only_if_there_are_no_others(tmp_path):
    Image.fromarray(dim := LEVELS[0] // 3).save(tmp_path / "a.png")
    assert np.array_equal(read(tmp_path, range=(0, 85))[..., 0], 3 * dim)
    write(tmp_path, [dim.astype(np.uint16)], "b")
    assert np.array_equal(read(tmp_path, 0, range=(0, 85))[..., 0], dim)
    assert np.array_equal(read(tmp_path, 1, range=(0, 85))[..., 0], 3 * dim)


def test_bands_of_a_set_of_gray_and_colour_pictures(tmp_path):
    Image.fromarray(LEVELS[0]).save(tmp_path / "a.png")
    Image.fromarray(picture(1)).save(tmp_path / "b.png")
    assert np.array_equal(read(tmp_path, 0, bands=[1])[..., 0], LEVELS[0])
    assert np.array_equal(read(tmp_path, 1, bands=[1])[..., 0], picture(1)[..., 1])


def test_every_part_of_a_data_set_has_the_training_range(tmp_path):
    for name in ("cat", "dog"):
        write(tmp_path / "data/train" / name, (x.astype(np.uint16) * 16 for x in LEVELS))
        write(tmp_path / "data/val" / name, [LEVELS[0].astype(np.uint16) * 4])
    write(tmp_path / "more", [LEVELS[1].astype(np.uint16) * 8])
    data = open_dataset(tmp_path / "data", unlabelled=[tmp_path / "more"])
    assert np.array_equal(levels(data.val.subset([1]))[..., 0], LEVELS[0] / 4)
    assert np.array_equal(levels(data.train.subset([32]))[..., 0], LEVELS[1] / 2)
    shutil.move(tmp_path / "data", tmp_path / "moved")
    assert open_dataset(tmp_path / "moved").val.format.range == data.labelled.format.range


def test_memory_keeps_each_format_apart(tmp_path):
    data = open_dataset(write(tmp_path, (x.astype(np.uint16) * 16 for x in LEVELS)))
    wider = data.with_format(measure_format(data.train, range=(0, 8160)))
    for dataset, white in [(data, 255), (wider, 510), (data, 255)]:
        (image,) = memory.load(dataset.train.subset([3]), np.array([0]), 0).values()
        np.testing.assert_allclose(image[..., 0], LEVELS[3] / white, rtol=1e-6)


@pytest.mark.parametrize("fill", [np.nan, np.inf, -9999, -3.4028235e38, 9.96921e36, -32768, 0])
def test_no_data_is_black_and_outside_the_range(tmp_path, fill):
    kelvins = np.stack(LEVELS).astype(np.float32) / 8 + 270
    kelvins[::2, :10], kelvins[1, :30], kelvins[3] = fill, fill, fill
    split = open_images(write(tmp_path, kelvins))
    assert split.format.range[0] == (270, 270 + 255 / 8)
    assert np.array_equal(read_all(split)[..., 0], np.where(abs(kelvins - 290) < 50, LEVELS, 0))


def test_declared_no_data_is_black(tmp_path):
    values = np.stack(LEVELS).astype(np.uint16) * 16
    values[:, :20] = 5000
    write(tmp_path, values, extratags=[(42113, "s", 0, "5000", True)])
    assert np.array_equal(read_all(open_images(tmp_path))[..., 0], values % 5000 // 16)


@pytest.mark.parametrize("hot", [20_000, 65_535])
def test_hot_pixels_and_a_wrong_frame_do_not_widen_the_range(hot):
    images = np.stack(LEVELS).astype(np.uint16) * 4 + 3000
    images[:, 5, 7], images[:, 20, 3:5], images[:, 9, 9] = hot, hot, 1
    images[4] += 30_000
    assert range_of(images) == (3000, 4020)


@pytest.mark.parametrize("lit", [1, 16])
def test_sparse_signal_is_not_clipped(lit):
    y, x = np.ogrid[:128, :128]
    images = np.stack([noise(seed) for seed in range(16)])
    images[:lit] += 3000 * np.exp(-((y - 40) ** 2 + (x - 70) ** 2) / 2)
    images[:, 100, 100] = 50_000
    black, white = range_of(images := images.astype(np.uint16))
    assert 70 < black < 90
    assert white == images[:, 40, 70].max()


def test_single_pixels_on_a_flat_ground_are_the_signal():
    images = np.zeros((4, 64, 64), np.uint16)
    images[:, 9, 9] = 1000, 2000, 3000, 4000
    assert range_of(images) == (0, 4000)


def test_a_glint_costs_the_scene_at_most_two_bits():
    images = np.stack([np.tile(x, (4, 4)) for x in LEVELS]).astype(np.float32)
    images[:, :64] = 0
    images[:, 100:103, 100:103] = 1e6
    assert 255 < range_of(images)[1] <= 4 * 255


def test_colours_share_a_range_unless_that_would_lose_a_band():
    colours = np.stack([picture(seed) for seed in range(16)]).astype(np.uint16)
    assert len(set(wrap_dataset(list(colours * [16, 14, 12])).train.format.range)) == 1
    assert np.array_equal(read_all(wrap_dataset(list(colours * [100, 1, 9])).train), colours)


def test_a_stray_file_with_other_bands_is_a_bad_image(tmp_path):
    write(tmp_path, (picture(seed, 5) for seed in range(8)))
    Image.fromarray(picture(0)).save(tmp_path / "preview.png")
    with pytest.raises(DataError, match=r"preview\.png: it has 3 bands, but the other .* 5\.$"):
        read(tmp_path, 8)


def test_a_stray_picture_does_not_make_three_channels_rgb(tmp_path):
    write(tmp_path, (np.moveaxis(picture(seed), 2, 0) for seed in range(8)), planarconfig=None)
    Image.fromarray(picture(9)).save(tmp_path / "preview.png")
    assert not open_images(tmp_path).format.is_rgb
    assert np.array_equal(read(tmp_path), picture(0))


def test_a_join_keeps_a_given_format(tmp_path):
    data = open_dataset(write(tmp_path / "a", LEVELS[:2])).with_format(PixelFormat(1, (0,)))
    joined = join_unlabelled(data, [open_images(write(tmp_path / "b", LEVELS[2:4]))])
    assert np.array_equal(read_all(joined.train), np.stack(LEVELS[:4])[..., None])


def test_many_files_with_other_bands_are_one_error(tmp_path):
    write(tmp_path, (picture(seed, 5) for seed in range(8)), "a")
    write(tmp_path, (picture(seed, 6) for seed in range(6)), "b")
    with pytest.raises(DataError, match=r"a00.\.tif has 5 bands, and .*b00.\.tif has 6 bands"):
        read(tmp_path)
    assert np.array_equal(read(tmp_path, 8, bands=[4, 1]), picture(0, 6)[..., [4, 1]])


def test_files_in_other_units_are_one_error(tmp_path):
    write(tmp_path, [LEVELS[0].astype(np.uint16) * 16, LEVELS[1] / np.float32(255)])
    with pytest.raises(DataError, match=r"001\.tif, which holds floats from 0 to 1"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "have 20 bands, and at most 16 can be used. Name those in data.bands"),
        ({"bands": [0, 20]}, "names band 20, but .* have 20 bands, counted from 0"),
        ({"bands": [-1]}, "names band -1"),
        ({"bands": range(17)}, "the limit is 16"),
        ({"bands": [0, 1], "range": [(0, 1)] * 3}, "each of the 2 channels"),
        ({"bands": [0], "range": (5, 5)}, "below its white"),
    ],
)
def test_settings_that_do_not_fit_the_images(tmp_path, settings, message):
    write(tmp_path, [picture(0, 20)])
    with pytest.raises(DataError, match=message):
        read(tmp_path, **settings)


def test_a_program_may_hold_deep_tensors_of_many_bands():
    values = np.stack([picture(seed, 6) for seed in range(16)])
    tensors = torch.from_numpy(values).movedim(3, 1) * 12.5 - 400
    split = wrap_dataset(list(tensors)).train
    assert np.array_equal(read_all(split), values)
    before = split.fingerprint
    tensors[3, 5, 0, 0] += 0.25
    assert wrap_dataset(list(tensors)).train.fingerprint != before


def test_a_programs_fractions_are_pictures_unless_they_would_be_black():
    fractions = [x / 400 for x in LEVELS]
    assert wrap_dataset(fractions).train.format == PixelFormat(keeps_depth=True)
    dim = wrap_dataset([x / 16 for x in fractions]).train
    assert np.array_equal(read_all(dim)[..., 0], LEVELS)


@pytest.mark.parametrize(
    ("bands", "shown", "legend"),
    [
        ([7], [7, 7, 7], "Gray shows band 7."),
        (None, [0, 6, 12], "False colour: red shows band 0, green band 6 and blue band 12."),
    ],
)
def test_a_sheet_says_which_bands_it_shows(tmp_path, bands, shown, legend):
    values = np.broadcast_to(np.arange(13, dtype=np.uint8) * 10, (32, 32, 13))
    split = open_images(write(tmp_path, [values]))
    split = split.with_format(measure_format(split, bands=bands))
    drawn = np.array(draw_sheet(split, [ViewSpec(16)], seed=0, count=1))
    assert drawn[80, sheet.MARGIN + 80].tolist() == [10 * band for band in shown]
    assert sheet.shown_channels(split.format)[1] == legend
    assert drawn[-sheet.LINE :].min() < 50
    if bands is None:
        mosaic = drawn[sheet.TILE + 30 :: 40, sheet.MARGIN + 20 :: 40, 0][:4, :4]
        assert mosaic.ravel()[:13].tolist() == list(range(0, 130, 10))
