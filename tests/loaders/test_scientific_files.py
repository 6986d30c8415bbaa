"""Deep and many-band files, checked against the arrays that were written and their own readers."""

import sys
from io import BytesIO
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
import pydicom
import pytest
import tifffile
from PIL import ExifTags, Image, ImageOps, PngImagePlugin
from pydicom.pixels import apply_color_lut, apply_modality_lut

from dcfast_loaders import DataError, PixelFormat, measure_format, open_images
from support.pixels import eight_bits, levels, picture, read, stored

BANDS = picture(0, 5).astype(np.uint16) * 16
PLANES = np.moveaxis(BANDS, 2, 0)
GRAY = {"photometric": "minisblack"}
SAMPLES = Path(pydicom.__file__).parent / "data/test_files"


def stack(planes, count=4):
    return np.stack([planes + 7 * number for number in range(count)])


LAYOUTS = {
    "interleaved": (BANDS, GRAY | {"planarconfig": "contig"}),
    "planar": (PLANES, GRAY | {"planarconfig": "separate"}),
    "an array, bands first": (PLANES, {}),
    "an array, bands last": (BANDS, {}),
    "bare pages": (PLANES, {"metadata": None}),
    "OME": (PLANES, {"ome": True, "metadata": {"axes": "CYX"}}),
    "OME with depth": (stack(PLANES), GRAY | {"ome": True, "metadata": {"axes": "ZCYX"}}),
    "OME with depth inside": (
        stack(PLANES).swapaxes(0, 1),
        GRAY | {"ome": True, "metadata": {"axes": "CZYX"}},
    ),
    "ImageJ with time": (stack(PLANES), {"imagej": True, "metadata": {"axes": "TCYX"}}),
    "ImageJ with one header": (
        stack(PLANES),
        {"imagej": True, "truncate": True, "metadata": {"axes": "ZCYX"}},
    ),
    "big-endian BigTIFF": (PLANES, {"byteorder": ">", "bigtiff": True}),
    "tiles": (PLANES, {"tile": (16, 16), "compression": "zstd"}),
    "LZW": (PLANES, {"compression": "lzw", "predictor": True}),
    "JPEG 2000": (PLANES, {"compression": "jpeg2000", "compressionargs": {"reversible": True}}),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_every_tiff_layout_gives_the_same_bands(tmp_path, layout):
    values, options = LAYOUTS[layout]
    tifffile.imwrite(path := tmp_path / "a.tif", values, **options)
    assert np.array_equal(stored(path), BANDS)
    assert open_images(path).store.extent(0) == BANDS.shape[:2]
    assert np.array_equal(read(path, range=(0, 4080)), BANDS // 16)


def test_thumbnails_and_pyramids_are_no_bands(tmp_path):
    with tifffile.TiffWriter(path := tmp_path / "a.tif") as file:
        file.write(picture(1)[::4, ::4], subfiletype=1, metadata=None)
        file.write(BANDS, planarconfig="contig", metadata=None, **GRAY)
        file.write(BANDS[::2, ::2], planarconfig="contig", subfiletype=1, metadata=None, **GRAY)
    assert np.array_equal(stored(path), BANDS)


def test_bands_that_were_appended_one_by_one(tmp_path):
    for plane in PLANES:
        tifffile.imwrite(path := tmp_path / "a.tif", plane, append=True)
    assert np.array_equal(stored(path), BANDS)


@pytest.mark.parametrize("kind", ["ome", "imagej"])
def test_a_z_stack_gives_its_first_plane(tmp_path, kind):
    tifffile.imwrite(path := tmp_path / "a.tif", PLANES, metadata={"axes": "ZYX"}, **{kind: True})
    assert np.array_equal(stored(path), BANDS[..., :1])
    assert str(open_images(path).store.header(0)) == "16-bit gray (the first of 5 planes)"


def test_an_ome_file_never_opens_the_files_that_it_names(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    data = "".join(
        f'<TiffData FirstC="{n}" IFD="0" PlaneCount="1"><UUID FileName="{n}.tif">urn:uuid:{n}'
        "</UUID></TiffData>"
        for n in range(2)
    )
    for n in range(2):
        xml = (
            f'<?xml version="1.0"?><OME UUID="urn:uuid:{n}"><Image><Pixels DimensionOrder="XYCZT" '
            f'Type="uint16" SizeX="40" SizeY="32" SizeC="2" SizeZ="1" SizeT="1">{data}</Pixels>'
            "</Image></OME>"
        )
        tifffile.imwrite(f"{n}.tif", PLANES[n], description=xml, metadata=None)
    assert np.array_equal(stored(tmp_path / "1.tif"), BANDS[..., 1:2])


def test_a_scanned_document_keeps_its_first_page(tmp_path):
    pages = [Image.fromarray(picture(n)[..., 0]) for n in range(3)]
    pages[0].save(path := tmp_path / "a.tif", save_all=True, append_images=pages[1:])
    assert open_images(path).format == PixelFormat()
    assert np.array_equal(read(path, bands=[2, 0]), np.dstack([pages[2], pages[0]]))


@pytest.mark.parametrize("dtype", ["i1", "i2", "u4", "i4", "i8", "f2", "f4", "f8"])
def test_every_number_type(tmp_path, dtype):
    values, black = picture(0, 1), 0 if dtype == "u4" else -128
    black += 2**30 * (dtype in ("u4", "i4", "i8", "f8"))  # Too large for float32 to resolve.
    tifffile.imwrite(path := tmp_path / "a.tif", (values[..., 0].astype(int) + black).astype(dtype))
    assert np.array_equal(read(path, range=(black, black + 255)), values.repeat(3, 2))


@pytest.mark.parametrize("suffix", ["png", "tif", "ppm"])
def test_sixteen_bit_colour_keeps_its_low_bits(tmp_path, suffix):
    values, path = picture(0).astype(np.uint16), tmp_path / f"a.{suffix}"
    if suffix == "ppm":
        path.write_bytes(b"P6 40 32 65535\n" + values.astype(">u2").tobytes())
    else:
        (tifffile if suffix == "tif" else imagecodecs).imwrite(path, values)
    assert open_images(path).format.is_rgb
    assert np.array_equal(read(path, range=(0, 255)), values)


@pytest.mark.parametrize("orientation", range(1, 9))
def test_deep_files_are_turned_as_pillow_turns_others(tmp_path, orientation):
    image, exif = Image.fromarray(BANDS[..., 0]), Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    for suffix in ("png", "tif"):
        image.save(tmp_path / f"a.{suffix}", exif=exif)
    expected = np.array(ImageOps.exif_transpose(Image.open(tmp_path / "a.png")))
    for path in tmp_path.iterdir():
        assert np.array_equal(stored(path)[..., 0], expected)


def test_white_is_zero(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", 65535 - PLANES[0], photometric="miniswhite")
    assert np.array_equal(stored(path), BANDS[..., :1])


def test_an_8_bit_tiff_that_pillow_cannot_read(tmp_path):
    tifffile.imwrite(path := tmp_path / "a.tif", picture(0), compression="png")
    assert open_images(path).format == PixelFormat()
    assert np.array_equal(read(path), picture(0))


def test_a_huge_tiff_is_refused_before_it_is_decoded(tmp_path, monkeypatch):
    monkeypatch.setattr(tifffile.TiffPageSeries, "asarray", lambda *_, **__: pytest.fail("decoded"))
    for side, limit in [(12_000, "128,000,000 pixels"), (11_000, "4,294,967,296 bytes")]:
        tifffile.imwrite(path := tmp_path / "a.tif", PLANES.astype(float), metadata=None)
        with tifffile.TiffFile(path, mode="r+") as file:
            for page in file.pages:
                for tag in ("ImageWidth", "ImageLength", "RowsPerStrip"):
                    page.tags[tag].overwrite(side)
        with pytest.raises(DataError, match=rf"a\.tif: .*{limit}"):
            stored(path)


@pytest.mark.parametrize("kept", [6, 100, 5000])
def test_a_cut_tiff_is_named_and_nothing_else_is_printed(tmp_path, kept, caplog, capfd):
    tifffile.imwrite(path := tmp_path / "a.tif", BANDS, planarconfig="contig", **GRAY)
    path.write_bytes(path.read_bytes()[:kept])
    with pytest.raises(DataError, match=r"Cannot read .*a\.tif"):
        read(path)
    assert not caplog.text + capfd.readouterr().err


WHOLE_TIFFS = LAYOUTS | {
    "8 bits": (picture(0), {}),
    "16 bits": (BANDS[..., 0], {}),
    "strips": (BANDS[..., 0], {"rowsperstrip": 4}),
    "tiles": (BANDS[..., 0], {"tile": (16, 16)}),
    "deflated": (BANDS[..., 0], {"compression": "zlib", "rowsperstrip": 4}),
}


@pytest.mark.parametrize("share", [0.5, 0.75])
@pytest.mark.parametrize("layout", WHOLE_TIFFS)
def test_a_tiff_that_lost_its_end_is_a_bad_image(tmp_path, layout, share):
    values, options = WHOLE_TIFFS[layout]
    tifffile.imwrite(path := tmp_path / "a.tif", values, **options)
    whole = path.read_bytes()
    path.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(DataError, match=r"Cannot read .*a\.tif"):
        read(path)


def test_one_plane_that_keeps_its_stacks_description_is_whole(tmp_path):
    description = "ImageJ=1.54\nimages=5\nslices=5\n"
    Image.fromarray(BANDS[..., 0]).save(path := tmp_path / "a.tif", description=description)
    assert np.array_equal(stored(path), BANDS[..., :1])


@pytest.mark.parametrize("kind", ["profile", "text", "text after the pixels", "EXIF"])
def test_metadata_does_not_stop_the_read(tmp_path, kind):
    text = PngImagePlugin.PngInfo()
    text.add(b"zTXt", b"notes\0\0" + imagecodecs.zlib_encode(bytes(1_500_000)))
    options = {"profile": {"icc_profile": bytes(1_500_000)}, "EXIF": {"exif": b"Exif\0\0damaged!"}}
    options = options.get(kind, {"pnginfo": text})
    Image.fromarray(picture(0)).save(path := tmp_path / "a.png", **options)
    if "after" in kind:
        data = path.read_bytes()
        start, end = data.index(b"zTXt") - 4, data.index(b"IDAT") - 4
        path.write_bytes(data[:start] + data[end:-12] + data[start:end] + data[-12:])
    assert np.array_equal(read(path), picture(0))
    assert open_images(path).store.extent(0) == (32, 40)


@pytest.mark.parametrize(("folder", "channels"), [("microscopy", 3), ("sentinel2", 13)])
def test_real_files_have_tifffiles_values_and_keep_their_contrast(real_data, folder, channels):
    split = open_images(real_data / "scientific" / folder)
    assert split.channels == channels
    images = []
    for index, name in enumerate(split.names):
        values = np.atleast_3d(tifffile.imread(name))
        assert np.array_equal(stored(name), values)
        images.append(levels(split, index))
        assert np.abs(images[-1] - eight_bits(values, split.format.range)).max() <= 0.006
    assert np.min(np.std(images, axis=(0, 1, 2))) > 15
    assert np.max(np.mean(np.equal(images, 255), axis=(0, 1, 2))) < 1e-3


def test_real_ordinary_files_are_read_alike_beside_deep_ones(real_data):
    split = open_images(real_data / "formats/pillow")
    assert split.format.range
    plain = split.with_format(PixelFormat())
    rows = [row for row in range(len(split)) if not split.store.header(row).is_deep]
    assert len(rows) > 10
    for row in rows:
        assert np.array_equal(levels(split, row), levels(plain, row))
        assert split.store.raster(row).values.shape[2] == split.store.header(row).bands


@pytest.mark.parametrize(
    "sample",
    [
        *("CT_small", "MR_small_RLE", "MR_small_bigendian", "MR_small_jp2klossless", "693_J2KI"),
        *("rtdose", "image_dfl", "examples_palette", "examples_ybr_color", "examples_overlay"),
        *("SC_rgb_rle_16bit_2frame", "SC_rgb_jpeg_dcmtk", "SC_ybr_full_422_uncompressed"),
    ],
)
def test_dicom_samples_have_pydicoms_values(sample):
    data = pydicom.dcmread(path := SAMPLES / f"{sample}.dcm")
    first = data.pixel_array[0] if int(data.get("NumberOfFrames", 1)) > 1 else data.pixel_array
    if data.PhotometricInterpretation == "PALETTE COLOR":
        expected = apply_color_lut(first, data) // 256
    else:
        padding = first == data.get("PixelPaddingValue", np.nan)
        expected = np.atleast_3d(np.where(padding, np.nan, apply_modality_lut(first, data)))
    assert np.array_equal(stored(path), expected, equal_nan=True)
    format = open_images(path).format
    assert format.is_rgb
    pairs = format.range or [(0, 65535 if "16bit" in sample else 255)]
    assert np.abs(read(path) - eight_bits(expected, pairs)).max() <= 0.006


def write_dicom(path, values, kind="MONOCHROME2", **tags):
    data = pydicom.Dataset()
    data.set_pixel_data(values, kind, 12)
    data.update({"SOPClassUID": pydicom.uid.CTImageStorage} | tags)
    data.save_as(path, enforce_file_format=True)
    return path


def test_dicom_files_of_one_scene_agree_however_they_store_it(tmp_path):
    scene, line = PLANES[0], {"RescaleSlope": 1, "RescaleIntercept": -1024}
    group, mapping = pydicom.Dataset(), pydicom.Dataset()
    mapping.update(line)
    group.PixelValueTransformationSequence = [mapping]
    write_dicom(tmp_path / "a.dcm", scene, **line)
    write_dicom(tmp_path / "b.dcm", 4095 - scene, "MONOCHROME1", **line)
    write_dicom(tmp_path / "c.dcm", scene // 2, RescaleSlope=2, RescaleIntercept=-1024)
    write_dicom(tmp_path / "d.dcm", scene, SharedFunctionalGroupsSequence=[group])
    (tmp_path / "e.dcm").write_bytes((tmp_path / "a.dcm").read_bytes()[132:])
    for name in open_images(tmp_path).names:
        assert np.array_equal(stored(name)[..., 0], scene - 1024.0)


def test_dicom_padding_is_black_and_outside_the_range(tmp_path):
    values = PLANES[0] // 16 + 1000
    values[:8] = 4000
    path = write_dicom(tmp_path / "a.dcm", values)
    (data := pydicom.dcmread(path)).add_new("PixelPaddingValue", "US", 4000)
    data.save_as(path)
    assert open_images(path).format.range[0] == (values[8:].min(), values[8:].max())
    assert not read(path)[:8].any()


@pytest.mark.parametrize(
    ("sample", "message"),
    [
        ("MR_small_jpeg_ls_lossless", r"JPEG-LS.*pip install \"pylibjpeg\[all\]\"$"),
        ("JPGExtended", "pip install"),
        ("rtplan", "holds no image"),
        ("MR_truncated", "less than expected"),
    ],
)
def test_a_dicom_file_that_cannot_be_read_says_why(sample, message):
    if "install" in message and pydicom.pixels.get_decoder(pydicom.uid.JPEGLSLossless).is_available:
        pytest.skip("the codecs are installed")
    with pytest.raises(DataError, match=rf"{sample}\.dcm: .*{message}"):
        read(SAMPLES / f"{sample}.dcm")


def write_heic(path, values, orientation=1):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    file = pillow_heif.from_pillow(Image.fromarray(values))
    file.save(out := BytesIO(), quality=-1, chroma=444, exif=exif.tobytes())
    path.write_bytes(out.getvalue())


@pytest.mark.parametrize(("orientation", "turns"), [(1, 0), (3, 2), (6, -1), (8, 1)])
def test_heic_is_turned_upright_once(tmp_path, orientation, turns):
    write_heic(tmp_path / "a.HEIC", picture(0), orientation)
    assert open_images(tmp_path).format == PixelFormat()
    assert np.abs(read(tmp_path).astype(int) - np.rot90(picture(0), turns)).max() <= 2


@pytest.mark.parametrize(("module", "package"), [("pydicom",) * 2, ("pillow_heif", "pillow-heif")])
def test_a_missing_extra_gives_its_command_at_once(tmp_path, monkeypatch, module, package):
    if module == "pydicom":
        write_dicom(tmp_path / "a.dcm", PLANES[0])
    else:
        write_heic(tmp_path / "a.heic", picture(0))
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DataError, match=f'Install it with: pip install "{package}>=[0-9.]+"$'):
        measure_format(open_images(tmp_path))
