"""Deep images keep their detail, and those that do not fit a range are refused."""

import logging
import subprocess
import sys
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import tifffile
import torch
from PIL import Image

from dcfast_loaders import (
    BadImageError,
    DataError,
    PixelFormat,
    RangeError,
    measure_format,
    open_dataset,
    open_files,
    open_images,
    wrap_dataset,
)
from dcfast_loaders.dataset import selection
from dcfast_loaders.images import raster
from dcfast_loaders.images.reduction import Reduction
from support.pixels import levels, picture, read, stored

GRAYS = [picture(seed, 1)[..., 0] for seed in range(12)]
EARLIER = PixelFormat.from_record({})


def deep(number, white):
    """A picture from 50 to 50 + `white`, with noise in its lowest bits."""
    noise = np.random.default_rng(number).random(GRAYS[0].shape)
    return (50 + white * (GRAYS[number % 12] + noise) / 256).astype(np.uint16)


def write(folder, images, suffix="png", first=0):
    folder.mkdir(parents=True, exist_ok=True)
    for number, values in enumerate(images, first):
        path = folder / f"{number:02}.{suffix}"
        tifffile.imwrite(path, values) if suffix == "tif" else Image.fromarray(values).save(path)
    return folder


def format_of(images, **settings):
    return measure_format(wrap_dataset(list(images)).train, **settings)


def held(images, format):
    return wrap_dataset(list(images)).train.with_format(format)


def write_dicom(path, values, bits, kind="MONOCHROME2", **tags):
    data = pydicom.Dataset()
    data.set_pixel_data(values, kind, bits)
    data.update({"SOPClassUID": pydicom.uid.SecondaryCaptureImageStorage} | tags)
    data.save_as(path, enforce_file_format=True)
    return data


TWELVE_BITS = format_of(deep(number, 4000) for number in range(12))


def test_eight_metres_of_relief_in_three_thousand_keep_their_detail():
    """The new tiles lie beyond the measured ones, as the ends of any sample do."""
    tiles = [height + GRAYS[0] / np.float32(32) for height in np.linspace(0, 3000, 22, dtype="f4")]
    split = held(tiles, format := format_of(tiles[1:-1]))
    (black, white), *_ = format.range
    split.check_fit()
    for index, tile in enumerate(tiles):
        np.testing.assert_allclose(
            split.read(index)[0], (tile - black) / (white - black), atol=1e-7
        )
        assert len(split.read(index).unique()) == len(np.unique(GRAYS[0]))


def test_a_large_deep_image_is_reduced_without_rounding(tmp_path):
    values = np.random.default_rng(0).integers(30_000, 30_016, (1500, 1500), dtype=np.uint16)
    split = open_images(write(tmp_path, [values], "tif"))
    split = split.with_format(measure_format(split, range=(0, 65535)))
    means = values.reshape(375, 4, 375, 4).mean((1, 3)) / 65535
    np.testing.assert_allclose(split.read(0, Reduction(short_side=300))[0], means, rtol=3e-7)


@pytest.mark.parametrize("kind", ["MONOCHROME2", "MONOCHROME1", "TIFF tag", "OME"])
def test_files_that_declare_different_depths_give_one_picture(tmp_path, kind):
    scene = 0.1 + 0.8 * GRAYS[0] / 255
    for bits in (10, 12, 16):
        top, path = 2**bits - 1, tmp_path / f"{bits}.tif"
        values = (scene * top).round().astype(np.uint16)
        if kind == "TIFF tag":
            tifffile.imwrite(path, values, extratags=[(281, "H", 1, top, True)])
        elif kind == "OME":
            tifffile.imwrite(path, values, ome=True, metadata={"SignificantBits": bits})
        else:
            values = top - values if kind == "MONOCHROME1" else values
            write_dicom(path.with_suffix(".dcm"), values, bits, kind)
    split = open_images(tmp_path)
    assert np.ptp(levels(split, 2)) > 254
    for index in range(2):
        assert np.abs(levels(split, index) - levels(split, 2)).max() < 0.25
    of_twelve_bits = split.with_format(measure_format(split.subset([1])))
    assert np.abs(levels(of_twelve_bits, 0) - levels(of_twelve_bits, 1)).max() < 0.25


@pytest.mark.parametrize(
    "tags", [{}, {"Modality": "CT"}, {"RescaleSlope": 2, "RescaleIntercept": 0}]
)
def test_equal_values_stay_equal_where_the_depth_is_only_nominal(tmp_path, tags):
    write_dicom(tmp_path / "a.dcm", deep(0, 4000), 12, **tags)
    write_dicom(tmp_path / "b.dcm", deep(0, 4000), 16, **tags)
    if tags:  # Values in units may pass what the other file could hold.
        write_dicom(tmp_path / "c.dcm", deep(1, 6000), 16, **tags)
    assert np.array_equal(read(tmp_path, 0), read(tmp_path, 1))


@pytest.mark.parametrize("suffix", ["png", "tif", "pgm"])
@pytest.mark.parametrize("dimming", [1, 8])
def test_a_16_bit_copy_is_read_as_its_original(tmp_path, suffix, dimming):
    original = GRAYS[0] // dimming + 20
    write(tmp_path, [original.astype(np.uint16) * 257], suffix)
    assert open_images(tmp_path).format == PixelFormat()
    assert np.array_equal(read(tmp_path)[..., 0], original)
    write(tmp_path, [original, deep(1, 4000)], first=1)
    split = open_images(tmp_path)
    assert split.read(0).equal(split.read(1))
    assert np.ptp(levels(split, 2)) == 255


def test_a_true_16_bit_picture_is_as_bright_as_its_8_bit_copy(tmp_path):
    values = deep(0, 40_000)
    write(tmp_path, [values, (values / 257).round().astype(np.uint8)])
    assert np.abs(read(tmp_path, 0) - read(tmp_path, 1)).max() <= 0.5
    assert len(np.unique(read(tmp_path, 0))) > 500


@pytest.mark.parametrize(
    ("image", "span"),
    [
        (deep(0, 16_000), "[0-9]+ to 1[0-9]{4}"),
        (deep(0, 64_000), "[0-9]+ to [0-9]{5}"),
        (deep(0, 4000) / np.float32(65535), r"0\.[0-9]+ to 0\.[0-9]+"),
        (deep(0, 4000) - np.float32(20_000), "-[0-9]+ to -[0-9]+"),
    ],
    ids=["14 bits", "16 bits", "fractions", "another origin"],
)
def test_an_image_in_other_units_is_an_error_that_names_both_ranges(image, span):
    (black, white), *_ = TWELVE_BITS.range
    split = held([*(deep(number, 4000) for number in range(9)), image], TWELVE_BITS)
    with pytest.raises(
        RangeError, match=rf"\[9\] run from {span}, .*: {black:g} to {white:g}\."
    ) as e:
        split.read(9)
    assert not isinstance(e.value, BadImageError)


def test_dark_bright_blank_and_saturated_images_fit():
    blanks = [np.full((32, 40), value, np.uint16) for value in (0, 65535)]
    for image in (deep(0, 4000) // 20, deep(0, 4000) // 200, deep(0, 4500), *blanks):
        split = held([image], TWELVE_BITS)
        split.check_fit()
        (black, white), *_ = TWELVE_BITS.range
        expected = ((image - black) / (white - black)).clip(0, 1)
        np.testing.assert_allclose(split.read(0)[0], expected, atol=1e-6)


def test_a_set_is_held_to_more_than_one_image_is():
    sixteen_bits = format_of(deep(number, 64_000) for number in range(12))
    with_a_night = format_of([*(deep(number, 64_000) for number in range(12)), deep(0, 3000)])
    dim = [deep(number, 4000) for number in range(8)]
    held(dim, with_a_night).check_fit()
    for images, format in [
        (dim, sixteen_bits),
        ([deep(number, 8000) for number in range(8)], TWELVE_BITS),
        (GRAYS, TWELVE_BITS),
    ]:
        held(images, format).read(0)
        with pytest.raises(RangeError, match="does not fit"):
            held(images, format).check_fit()
    held(GRAYS, format_of([GRAYS[0], deep(1, 4000)])).check_fit()


def test_a_chosen_window_takes_what_lies_outside_it():
    images = [deep(number, 4000) for number in range(12)]
    window = format_of(images, range=(100, 200))
    held(images, window).check_fit()
    assert held([deep(0, 64_000)], window).read(0).median() == 1
    with pytest.raises(RangeError, match=r": 100 to 200\."):
        held([deep(0, 64_000)], window).check_fit()


@pytest.mark.parametrize("stray", ["deep among 8-bit", "16 bits among 12"])
def test_a_file_that_the_sample_missed_is_an_error_with_a_way_out(tmp_path, monkeypatch, stray):
    monkeypatch.setattr(selection, "HEADERS_OF_DEEP_KINDS", 8)
    missed = int(np.random.RandomState(0).permutation(12)[-1])
    is_8_bit = stray == "deep among 8-bit"
    images = [GRAYS[n] if is_8_bit else deep(n, 4000) for n in range(12)]
    images[missed] = deep(0, 4000 if is_8_bit else 64_000)
    split = open_dataset(write(tmp_path, images)).train
    with pytest.raises(RangeError, match=rf"{missed:02}\.png run from .* data\.range"):
        split.read(missed)
    white = 4095 if is_8_bit else 65535
    assert (
        np.abs(
            read(tmp_path, missed, range=(0, white))[..., 0] - images[missed] / white * 255
        ).max()
        < 0.01
    )
    if is_8_bit:
        assert np.array_equal(read(tmp_path, 0, range=(0, white))[..., 0], GRAYS[0])


def test_a_float_frame_of_0_and_1_holds_counts_only_beside_counts():
    frame = (GRAYS[0] > 128).astype(np.float32)
    counts = wrap_dataset([frame, *(gray.astype(np.float32) for gray in GRAYS)]).train
    assert np.array_equal(levels(counts)[..., 0], frame)
    assert np.array_equal(levels(wrap_dataset([frame, 1 - frame]).train)[..., 0], 255 * frame)


def test_tiny_floats_are_no_black_picture():
    split = wrap_dataset([gray * np.float32(1e-9) for gray in GRAYS]).train
    assert np.array_equal(levels(split)[..., 0], GRAYS[0])


@pytest.mark.parametrize("marked", [0, 1])
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8 bits", "16 bits"])
def test_a_thumbnail_is_passed_over_in_any_depth(tmp_path, scale, marked):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(picture(1)[::4, ::4] * scale, subfiletype=marked, metadata=None)
        file.write(picture(0) * scale, metadata=None)
    assert np.array_equal(read(path), picture(0))
    assert not open_images(path).store.header(0).unread


def test_an_8_bit_tiffs_channels_are_read_by_an_ordinary_format(tmp_path):
    planes = np.moveaxis(picture(0), 2, 0)
    tifffile.imwrite(path := tmp_path / "a.tif", planes, imagej=True, metadata={"axes": "CYX"})
    assert np.array_equal(levels(open_images(path).with_format(PixelFormat())), picture(0))


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_no_data_belongs_to_a_pixel_and_not_to_a_band(tmp_path, dtype):
    values = picture(0).clip(0, 254).astype(dtype)
    values[:4], values[4:8, :, 0] = 255, 255
    no_data = [(42113, "s", 0, "255", True)]
    tifffile.imwrite(path := tmp_path / "a.tif", values, photometric="rgb", extratags=no_data)
    found = read(path, range=(0, 255) if dtype == np.uint16 else None)
    assert not found[:4].any()
    assert np.array_equal(found[4:], values[4:])
    window = replace(EARLIER, range=((0, 255),) * 3, scales_8_bit=True)
    assert not levels(open_images(path).with_format(window))[4:8, :, 0].any()


def test_an_earlier_format_reads_as_it_did_and_keeps_its_record(tmp_path):
    with tifffile.TiffWriter(tmp_path / "a.tif") as file:
        file.write(thumbnail := picture(1)[::4, ::4], subfiletype=1, metadata=None)
        file.write(picture(0), metadata=None)
    split = open_images(write(tmp_path, [deep(0, 4000)]))
    assert np.array_equal(levels(split.with_format(EARLIER), 1), thumbnail)
    assert np.array_equal(levels(split.with_format(EARLIER))[..., 0], (deep(0, 4000) / 257).round())
    record = {"channels": 1, "bands": (0,), "range": ((0.0, 1020.0),), "file_bands": None}
    record |= {"rgb": False, "scales_8_bit": False, "range_is_chosen": False}
    assert (format := PixelFormat.from_record(record)).as_record() == record
    expected = (deep(0, 4000) / 4).clip(0, 255).round()
    assert np.array_equal(levels(split.with_format(format))[..., 0], expected)


@pytest.mark.parametrize(("stated", "scale"), [(8, 1), (16, 1), (16, 256), (16, 257)])
def test_a_dicom_palette_has_its_colours(tmp_path, stated, scale):
    palette = np.random.default_rng(0).integers(0, 256, (256, 3))
    data = write_dicom(path := tmp_path / "a.dcm", GRAYS[0], 8, "PALETTE COLOR")
    for colour, entries in zip(("Red", "Green", "Blue"), palette.T, strict=True):
        table = f"{colour}PaletteColorLookupTable"
        data.add_new(f"{table}Descriptor", "US", [256, 0, stated])
        data.add_new(f"{table}Data", "OW", (entries * scale).astype("<u2").tobytes())
    data.save_as(path, enforce_file_format=True)
    assert np.array_equal(read(path), palette[GRAYS[0]])


@pytest.mark.parametrize("scale", [1, 257])
def test_a_tiff_palette_has_its_colours(tmp_path, scale):
    palette = np.random.default_rng(0).integers(0, 256, (256, 3))
    tifffile.imwrite(
        path := tmp_path / "a.tif", GRAYS[0], colormap=(palette.T * scale).astype("u2")
    )
    assert np.array_equal(read(path), palette[GRAYS[0]])


@pytest.mark.parametrize("name", ["plate.ome.tif", "plate.tif"])
def test_the_scenes_of_a_file_are_counted(tmp_path, name):
    with tifffile.TiffWriter(path := tmp_path / name) as file:
        for well in range(6):
            file.write(np.stack([deep(well, 4000)] * 2), metadata={"axes": "CYX"})
    assert "(the first of 6 scenes)" in str(open_images(path).store.header(0))
    assert np.array_equal(stored(path)[..., 0], deep(0, 4000))


@pytest.mark.parametrize(
    "layout",
    [
        lambda values: values,
        lambda values: np.moveaxis(values, 2, 0),
        lambda values: np.moveaxis(values, 2, 0)[None],
        lambda values: np.asfortranarray(values.astype(values.dtype.newbyteorder(">"))),
    ],
    ids=["bands last", "bands first", "a batch of one", "big-endian columns"],
)
@pytest.mark.parametrize("bands", [1, 3, 5])
def test_an_npy_file_is_read_as_its_array_is(tmp_path, layout, bands):
    for values in (picture(0, bands), picture(0, bands).astype("i2") - 99, picture(0, bands) / 300):
        np.save(path := tmp_path / "a.npy", layout(values))
        split, array = open_files(tmp_path, [str(path)]), wrap_dataset([values]).train
        assert split.store.extent(0) == (32, 40)
        assert split.format == array.format
        assert split.read(0).equal(array.read(0))


def test_an_npy_file_that_is_no_image_is_named_and_never_unpickled(tmp_path):
    class Marks:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    np.save(tmp_path / "a.npy", np.array([[Marks()]]))
    np.save(tmp_path / "b.npy", np.arange(9))
    np.save(tmp_path / "c.npy", GRAYS[0])
    (tmp_path / "c.npy").write_bytes((tmp_path / "c.npy").read_bytes()[:500])
    for name, cause in {"a": "pickled", "b": r"shape is \(9,\)", "c": ""}.items():
        with pytest.raises(BadImageError, match=rf"{name}\.npy: .*{cause}"):
            open_files(tmp_path, [f"{tmp_path}/{name}.npy"]).read(0)
    assert not (tmp_path / "unpickled").exists()


def test_a_tiff_too_large_for_a_container_is_one_error(tmp_path, monkeypatch):
    monkeypatch.setattr(raster, "free_memory", lambda: 2**30)
    monkeypatch.setattr(tifffile.TiffPageSeries, "asarray", lambda *_, **__: pytest.fail("decoded"))
    with pytest.raises(DataError, match=r"not enough memory to read .*huge\.tif") as error:
        read(write_3_gigabytes(tmp_path))
    assert not isinstance(error.value, BadImageError)


def write_3_gigabytes(folder):
    """All tiles but one are left out, as GDAL leaves out empty ones, so the file is small."""
    tiles = iter([np.ones((256, 256, 3)), *[None] * (43 * 43 - 1)])
    options = {"shape": (11_000, 11_000, 3), "dtype": "f8", "tile": (256, 256)}
    tifffile.imwrite(path := folder / "huge.tif", tiles, photometric="rgb", **options)
    return path


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux enforces this limit")
def test_a_fresh_process_under_a_memory_cap(tmp_path):
    """Ordinary pictures load no TIFF library, and the huge file is one error."""
    program = """
import resource, sys, psutil
from pathlib import Path
from dcfast_loaders import DataError, open_images
open_images(Path(sys.argv[1])).read(0)
assert not {"tifffile", "imagecodecs"} & set(sys.modules)
cap = psutil.Process().memory_info().vms + 2**30
resource.setrlimit(resource.RLIMIT_AS, (cap, cap))
try:
    open_images(Path(sys.argv[2])).read(0)
except DataError as error:
    print(error)
"""
    words = write(tmp_path / "plain", GRAYS[:1]), write_3_gigabytes(tmp_path)
    done = subprocess.run([sys.executable, "-c", program, *words], capture_output=True, text=True)
    assert "not enough memory to read" in done.stdout, done.stderr


def test_reading_leaves_the_libraries_loggers_as_they_were(tmp_path):
    read(write(tmp_path, [deep(0, 4000)], "tif"))
    assert not logging.getLogger("tifffile").filters


def test_pixels_are_bytes_unless_an_image_is_deep(tmp_path):
    assert open_images(write(tmp_path, GRAYS[:1])).read(0).dtype == torch.uint8
    assert open_images(write(tmp_path, [deep(0, 4000)])).read(0).dtype == torch.float32
