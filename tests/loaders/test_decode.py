import os
import struct
import zlib
from io import BytesIO

import numpy as np
import pytest
import torch
from PIL import ExifTags, Image, ImageFile

from dcfast_loaders import DataError, PixelFormat, open_images
from dcfast_loaders.images import pillow
from dcfast_loaders.images.decode import plain_jpeg_extent, read_file
from support.pictures import write_picture


def read(path):
    return open_images(path).with_format(PixelFormat()).read(0).permute(1, 2, 0).numpy().astype(int)


# By the EXIF standard, the sides of the scene that the stored first row and first column lie along.
FIRST_ROW_AND_COLUMN = {
    1: ("top", "left"),
    2: ("top", "right"),
    3: ("bottom", "right"),
    4: ("bottom", "left"),
    5: ("left", "top"),
    6: ("right", "top"),
    7: ("right", "bottom"),
    8: ("left", "bottom"),
}


@pytest.mark.parametrize("suffix", ["jpg", "png", "webp", "tif"])
@pytest.mark.parametrize("orientation", FIRST_ROW_AND_COLUMN)
def test_exif_orientations_come_out_upright(tmp_path, orientation, suffix):
    upright = np.asarray(Image.open(write_picture(tmp_path / "upright.png")))
    sides = FIRST_ROW_AND_COLUMN[orientation]
    stored = upright[:: -1 if "bottom" in sides else 1, :: -1 if "right" in sides else 1]
    if sides[0] in ("left", "right"):
        stored = stored.swapaxes(0, 1)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    options = {"jpg": {"quality": 100, "subsampling": 0}, "webp": {"lossless": True}}
    path = tmp_path / f"turned.{suffix}"
    Image.fromarray(stored).save(path, exif=exif, **options.get(suffix, {}))
    assert np.abs(read(path) - upright).mean() <= (suffix == "jpg")


@pytest.mark.parametrize("orientation", range(9))
def test_real_exif_orientations_come_out_upright(real_data, orientation):
    upright = read(real_data / "formats/exif/Portrait_1.jpg")
    picture = read(real_data / f"formats/exif/Portrait_{orientation}.jpg")
    # The files differ only in a printed digit. A mirrored one is many times further off.
    assert 4 * np.abs(picture - upright).mean() < np.abs(picture[:, ::-1] - upright).mean()


@pytest.mark.parametrize(
    ("mode", "value", "suffix", "expected"),
    [
        ("L", 90, "jpg", (90, 90, 90)),
        ("1", 1, "png", (255, 255, 255)),
        ("I;16", 100 * 257, "png", (100, 100, 100)),
        ("I;16", 100 * 257, "pgm", (100, 100, 100)),
        ("I;16B", 100 * 257, "tif", (100, 100, 100)),
        ("F", 0.2, "tif", (51, 51, 51)),
        ("CMYK", (255, 0, 0, 0), "jpg", (0, 255, 255)),
        ("RGBA", (10, 20, 30, 255), "png", (10, 20, 30)),
        ("RGBA", (0, 0, 0, 0), "png", (255, 255, 255)),
        ("LA", (0, 128), "png", (127, 127, 127)),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, mode, value, suffix, expected):
    Image.new(mode, (5, 4), value).save(path := tmp_path / f"a.{suffix}")
    assert np.array_equal(read(path), np.broadcast_to(expected, (4, 5, 3)))


def test_the_contents_decide_the_format(tmp_path):
    expected = read(png := write_picture(tmp_path / "a.png"))
    assert np.array_equal(read(png.rename(tmp_path / "a.JPEG")), expected)
    assert open_images(tmp_path).read(0).dtype == torch.uint8


@pytest.mark.parametrize("side", [12_000, 60_000])
def test_a_huge_image_is_refused_before_it_is_decoded(tmp_path, monkeypatch, side):
    data = bytearray(write_picture(path := tmp_path / "a.png").read_bytes())
    data[16:24] = struct.pack(">II", side, side)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    path.write_bytes(data)
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda _: pytest.fail("it was decoded"))
    with pytest.raises(DataError, match=r"a\.png: .*128,000,000 pixels"):
        read(path)


def test_what_is_no_picture_is_named_with_the_cause(tmp_path):
    os.mkfifo(tmp_path / "pipe.jpg")
    (tmp_path / "link.jpg").symlink_to("gone.jpg")
    (tmp_path / "script.jpg").write_text("%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")
    split = open_images(tmp_path).with_format(PixelFormat())
    for index, cause in enumerate(["not exist", "not a file", "known format"]):
        with pytest.raises(DataError, match=f"{split.names[index]}: .*{cause}"):
            split.read(index)


def test_only_jpegs_that_all_decoders_agree_on_are_plain(tmp_path):
    data = read_file(write_picture(path := tmp_path / "a.jpg"))
    assert plain_jpeg_extent(data, "a") == plain_jpeg_extent(data + b"trailer", "a") == (20, 24)
    assert plain_jpeg_extent(data[:-9], "a") is None
    turned = Image.Exif()
    turned[0x0112] = 6
    for mode, options in [("CMYK", {}), ("RGB", {"exif": turned}), ("RGB", {"format": "PNG"})]:
        Image.new(mode, (8, 8)).save(path, **options)
        assert plain_jpeg_extent(path.read_bytes(), "a") is None


def as_png(image, **options):
    image.save(file := BytesIO(), "png", **options)
    return file.getvalue()


def noise(height, width):
    return Image.fromarray(np.random.RandomState(0).randint(0, 256, (height, width, 3), np.uint8))


@pytest.mark.parametrize("mode", ["L", "RGB"])
@pytest.mark.parametrize("size", [(1, 1), (7, 33), (100, 64)], ids=str)
def test_a_small_png_s_short_way_gives_pillow_s_pixels(mode, size):
    image = noise(*size).convert(mode)
    found = pillow.read_small_png(as_png(image, dpi=(72, 72), icc_profile=b"profile"))
    np.testing.assert_array_equal(found, image.convert("RGB"))
    assert found.flags.writeable


def test_no_png_that_needs_a_rule_or_is_damaged_takes_the_short_way():
    image, whole = noise(4, 5), as_png(noise(4, 5))
    others = [as_png(image.convert(mode)) for mode in ("1", "P", "LA", "RGBA")]
    others += [as_png(image, transparency=(0, 0, 0)), as_png(image.convert("L").convert("I;16"))]
    others += [whole[:end] for end in range(len(whole))]
    others += [whole[:n] + bytes([whole[n] ^ 1]) + whole[n + 1 :] for n in range(len(whole) - 12)]
    assert [data for data in others if pillow.read_small_png(data) is not None] == []
