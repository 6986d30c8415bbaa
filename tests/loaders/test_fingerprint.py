"""A split's fingerprint covers every image, and reads each only once."""

import logging
import os
import shutil
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from PIL import Image

from dcfast_loaders import open_dataset, pack
from dcfast_loaders.images import decode
from dcfast_loaders.system import hashing

COUNT = 100


@pytest.fixture
def root(tmp_path, monkeypatch):
    """Bitmaps, whose size on disk does not depend on their colour."""
    monkeypatch.setenv("DCFAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(hashing, "SETTLE_NS", 20_000_000)
    (tmp_path / "data").mkdir()
    for number in range(COUNT):
        Image.new("RGB", (2, 2), (number, 0, 0)).save(tmp_path / f"data/{number:03}.bmp")
    time.sleep(0.05)
    return tmp_path / "data"


@pytest.fixture
def reads(monkeypatch):
    names, real = [], decode.read_file
    monkeypatch.setattr(decode, "read_file", lambda name: names.append(name) or real(name))
    return names


def fingerprint(root):
    return open_dataset(root).train.fingerprint


def flip_in_place(path, offset=-3):
    """Change one byte, and keep the file's size, inode and modification time."""
    before, data = path.stat(), bytearray(path.read_bytes())
    data[offset] ^= 1
    path.write_bytes(data)
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_editing_any_image_changes_it(root):
    seen = {fingerprint(root)}
    for path in sorted(root.iterdir()):
        flip_in_place(path)
        seen.add(fingerprint(root))
    assert len(seen) == 1 + COUNT


def test_only_what_changed_is_read_again(root, reads):
    before = fingerprint(root)
    assert (fingerprint(root), len(reads)) == (before, COUNT)
    flip_in_place(root / "002.bmp")
    time.sleep(0.05)
    assert fingerprint(root) != before
    assert reads[COUNT:] == [str(root / "002.bmp")]


def test_a_file_that_just_changed_is_not_trusted(root, reads, monkeypatch):
    monkeypatch.setattr(hashing, "SETTLE_NS", 10**12)
    assert fingerprint(root) == fingerprint(root)
    assert len(reads) == 2 * COUNT


def test_a_moved_or_copied_set_keeps_it(root):
    before = fingerprint(root)
    copy = shutil.copytree(root, root.parent / "copy", copy_function=shutil.copy)
    assert fingerprint(copy) == fingerprint(root.rename(root.parent / "moved")) == before


def test_ranks_share_one_pass_and_a_subset_reads_only_its_own(root, reads):
    assert open_dataset(root).train.subset(range(10)).fingerprint
    assert len(reads) == 10
    with ThreadPoolExecutor(3) as ranks:
        assert len(set(ranks.map(fingerprint, [root] * 3))) == 1
    assert len(reads) == COUNT


def test_an_interrupted_pass_shows_progress_and_goes_on(root, reads, monkeypatch, caplog):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(hashing, "PROGRESS_SECONDS", 0)
    counted = decode.read_file

    def interrupted(name):
        if name.endswith("099.bmp"):
            raise KeyboardInterrupt
        return counted(name)

    with monkeypatch.context() as patch:
        patch.setattr(decode, "read_file", interrupted)
        with pytest.raises(KeyboardInterrupt):
            fingerprint(root)
    assert "64 of 100" in caplog.text
    reads.clear()
    fingerprint(root)
    assert len(reads) == COUNT - 64


def test_a_damaged_or_unwritable_cache_changes_nothing(root, caplog):
    before = fingerprint(root)
    (cache,) = (root.parent / "cache").rglob("*.npz")
    flip_in_place(cache, cache.stat().st_size // 2)
    assert fingerprint(root) == before
    shutil.rmtree(root.parent / "cache")
    (root.parent / "cache").touch()
    assert fingerprint(root) == before
    assert "DCFAST_CACHE" in caplog.text


def test_a_pack_has_its_sources_fingerprint_until_an_image_in_it_changes(root):
    (root / "050.bmp").write_text("a bad image")
    pack(open_dataset(root), packed := root.parent / "packed", workers=0)
    time.sleep(0.05)
    assert fingerprint(packed) == fingerprint(packed) == fingerprint(root)
    flip_in_place(packed / "train.beton", -24 * COUNT - 1)
    assert fingerprint(packed) != fingerprint(root)
