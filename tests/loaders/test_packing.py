import errno
import hashlib
import json
import os

import numpy as np
import pytest
import torch
from PIL import Image

from dcfast_loaders import DataError, PixelFormat, ViewSpec, open_dataset, pack
from dcfast_loaders.sources import beton
from dcfast_loaders.system import extras
from support.pictures import build, need, write_photos, write_picture, write_pictures

NAMES = ["train/a/1.jpg", "train/a/2.png", "train/b/é.jpg", "val/b/1.jpg"]


@pytest.fixture
def source(tmp_path):
    return open_dataset(write_pictures(tmp_path / "source", NAMES))


@pytest.fixture
def packed(source, tmp_path):
    pack(source, tmp_path / "packed", workers=2)
    return tmp_path / "packed"


def test_a_pack_is_its_source_without_loss(source, packed, tmp_path):
    pack(open_dataset(packed), tmp_path / "again", workers=0)
    for dataset in (open_dataset(packed), open_dataset(tmp_path / "again")):
        assert dataset.classes == source.classes
        for ours, theirs in [(dataset.train, source.train), (dataset.val, source.val)]:
            assert ours.fingerprint == theirs.fingerprint
            assert list(ours.names) == list(theirs.names)
            assert ours.labels.tolist() == theirs.labels.tolist()
            assert all(torch.equal(ours.read(i), theirs.read(i)) for i in range(len(theirs)))


def test_max_side_shrinks_longer_images_and_leaves_the_rest_whole(tmp_path, caplog):
    root = write_photos(tmp_path / "source", 3)
    write_picture(root / "class0/large.jpg", size=(2500, 1000))
    write_picture(root / "class1/long.png", size=(2, 900))
    write_pictures(root, ["class1/small.jpg", "class1/small.png"])
    source = open_dataset(root).train
    pack(open_dataset(root), tmp_path / "packed", max_side=200, workers=0)
    split = open_dataset(tmp_path / "packed").train
    sizes = [(200, 150), (200, 133), (200, 80), (150, 200), (1, 200), (24, 20), (25, 21)]
    for index, size in enumerate(sizes):
        expected = np.array(Image.open(source.names[index]).resize(size))
        gap = np.abs(split.read(index).permute(1, 2, 0).numpy() - expected.astype(int)).mean()
        assert gap < 3 if 200 in size else gap == 0
    assert (split.hashes == source.hashes).tolist() == [200 not in size for size in sizes]
    assert split.fingerprint != source.fingerprint
    assert split.format_1_fingerprint != source.format_1_fingerprint

    pack(open_dataset(tmp_path / "packed"), tmp_path / "again", workers=0)
    again = open_dataset(tmp_path / "again").train
    assert again.fingerprint == split.fingerprint
    build("folder", again, [ViewSpec(224)], batch_size=1, workers=0).close()
    assert "--max-side 200, so views of 224 pixels are enlarged" in caplog.text


def test_a_max_side_that_shrinks_nothing_changes_nothing(source, packed, tmp_path):
    pack(source, tmp_path / "roomy", max_side=27, workers=0)
    for file in packed.iterdir():
        assert (tmp_path / "roomy" / file.name).read_bytes() == file.read_bytes()
    with pytest.raises(DataError, match="from 1 to"):
        pack(source, tmp_path / "none", max_side=0)


def test_bands_can_be_chosen_from_a_pack(source, packed):
    green = open_dataset(packed).train.with_format(PixelFormat(1, bands=(1,)))
    assert all(torch.equal(green.read(i), source.train.read(i)[1:2]) for i in range(3))


@pytest.mark.parametrize("top", [4000, 60_000])
def test_a_deep_image_that_the_format_missed_is_never_rounded(tmp_path, top):
    write_picture(tmp_path / "source/plain.png")
    ramp = np.linspace(0, top, 64).astype(np.uint16).reshape(8, 8)
    Image.fromarray(ramp).save(tmp_path / "source/deep.png")
    with pytest.raises(DataError, match=r"deep\.png (run from 0 to 4000|has more bits)"):
        pack(open_dataset(tmp_path / "source").with_format(PixelFormat()), tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_ffcvs_stock_decoders_read_a_pack(tmp_path, monkeypatch):
    need("ffcv")
    extras.require("ffcv")
    from dcfast_loaders.loading.backends.ffcv import ffcv

    for seed, name in enumerate(NAMES):
        write_picture(tmp_path / "source" / name, seed)
    source = open_dataset(tmp_path / "source")
    monkeypatch.setattr(beton, "PAGE_BYTES", 4096)  # So that an image meets a page's end.
    pack(source, tmp_path / "packed", workers=0)
    ((images, labels),) = ffcv.Loader(str(tmp_path / "packed/train.beton"), 3, 1, seed=0)
    assert labels.flatten().tolist() == [0, 0, 1]
    for index, image in enumerate(images):
        assert (image.permute(2, 0, 1).float() - source.train.read(index)).abs().mean() < 2


def test_a_failure_in_ffcvs_thread_is_raised_and_does_not_hang(packed, monkeypatch):
    need("ffcv")
    with build("ffcv", open_dataset(packed).train, batch_size=1) as loader:
        monkeypatch.setattr(loader._loader, "code", ([(lambda *_: 1 / 0, None)], None))
        with pytest.raises(ZeroDivisionError):
            next(loader.epoch(0))


@pytest.mark.parametrize("fault", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_failure_leaves_nothing(source, tmp_path, monkeypatch, fault):
    def fail(_):
        raise fault

    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises((KeyboardInterrupt, DataError)):
        pack(source, tmp_path / "out", workers=1)
    assert not (tmp_path / "out").exists()


def test_nothing_is_overwritten_but_a_killed_packs_remains(source, packed, tmp_path):
    with pytest.raises(DataError, match="not empty"):
        pack(source, packed)
    out = tmp_path / "out"
    (out / ".dcfast-partial").mkdir(parents=True)
    (out / ".dcfast-partial/other.beton").touch()

    def second_writer():
        with pytest.raises(DataError, match="Another"):
            pack(source, out)

    pack(source, out, advance=second_writer)
    assert sorted(p.name for p in out.iterdir()) == ["dcfast-pack.json", "train.beton", "val.beton"]


@pytest.mark.parametrize(
    ("file", "change", "message"),
    [
        ("train.beton", lambda data: data[:-1], "train.beton is damaged"),
        ("train.beton", lambda data: b"", "train.beton is damaged"),
        ("val.beton", lambda data: data[:2110] + b"\xff" + data[2111:], "val.beton is damaged"),
        ("val.beton", None, "val.beton: No such file"),
        ("dcfast-pack.json", lambda data: data[:-9], "json is damaged"),
        ("dcfast-pack.json", None, "has no dcfast-pack.json"),
        ("dcfast-pack.json", lambda d: d.replace(b'version": 1', b'version": 2'), "Upgrade"),
    ],
)
def test_a_damaged_pack_is_named(packed, file, change, message):
    if change:
        (packed / file).write_bytes(change((packed / file).read_bytes()))
    else:
        (packed / file).unlink()
    with pytest.raises(DataError, match=message):
        open_dataset(packed)


def test_version_one_of_the_format_still_opens(tmp_path):
    """Written out by offset, so that a change to the writer cannot hide a change of format."""
    data = bytearray(2106 + 24 + 3 + 24)
    data[:24] = np.array([2 | 2 << 16 | 2**30 << 32, 1, 2133], "<u8").tobytes()
    data[24:30], data[1065:1071] = b"\x02image", b"\x01label"
    data[2106:2113] = b"\x01\x01\x00\x01\x00" + (2130).to_bytes(2, "little")
    data[2122] = 1
    data[2130:] = b"\x07\x08\x09" + np.array([0, 2130, 3], "<u8").tobytes()
    (tmp_path / "train.beton").write_bytes(data)
    checksum = hashlib.sha256(data[:2130] + data[2133:] + b"2157").hexdigest()
    train = {"count": 1, "checksum": checksum, "fingerprint": "ab", "names": ["x"], "faults": {}}
    manifest = {"format_version": 1, "made_by": "dcfast 0.1.0", "classes": ["a", "b"]}
    (tmp_path / "dcfast-pack.json").write_text(json.dumps(manifest | {"train": train}))
    split = open_dataset(tmp_path).train
    assert (split.read(0).flatten().tolist(), split.labels.tolist()) == ([7, 8, 9], [1])
