import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

from dcfast_loaders.sources import listing

NAMES = ["a/1.jpg", "a/b/2.jpg", "c/3.jpg"]


def list_images(root):
    images = listing.list_folder(root).images
    return [folder + name for folder, names in images.items() for name in names]


@pytest.fixture
def root(tmp_path, monkeypatch):
    monkeypatch.setenv("DCFAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(listing, "MIN_CACHED_FILES", 1)
    monkeypatch.setattr(listing, "SETTLE_NS", 20_000_000)
    for name in NAMES:
        (tmp_path / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "data" / name).touch()
    time.sleep(0.05)
    return tmp_path / "data"


def test_a_cached_listing_scans_nothing_and_lies_elsewhere(root, monkeypatch):
    before = sorted(root.rglob("*"))
    with ThreadPoolExecutor(4) as ranks:
        assert list(ranks.map(list_images, [root] * 8)) == [NAMES] * 8
    assert sorted(root.rglob("*")) == before
    assert len(list((root.parent / "cache/listings").iterdir())) == 1
    monkeypatch.setattr(listing, "_scan", lambda *_: pytest.fail("a folder was scanned"))
    assert list_images(root) == NAMES


def test_the_cache_notices_changes_even_with_the_time_set_back(root):
    list_images(root)
    status = (root / "a/b").stat()
    (root / "a/b/2.jpg").rename(root / "a/b/9.jpg")
    os.utime(root / "a/b", ns=(status.st_atime_ns, status.st_mtime_ns))
    (root / "c/3.jpg").unlink()
    (root / "c/d").mkdir()
    (root / "c/d/4.jpg").touch()
    assert list_images(root) == ["a/1.jpg", "a/b/9.jpg", "c/d/4.jpg"]


def test_a_folder_that_just_changed_is_not_trusted(root, monkeypatch):
    monkeypatch.setattr(listing, "SETTLE_NS", 10**12)
    monkeypatch.setattr(
        listing, "_stamp", lambda s: (s.st_dev, s.st_ino, 0, s.st_ctime_ns >> 38 << 38)
    )
    list_images(root)
    (root / "c/4.jpg").touch()
    assert list_images(root) == [*NAMES, "c/4.jpg"]


@pytest.mark.parametrize("damage", ["", '{"a/": [1', "[]", '{"": 3}'])
def test_a_damaged_cache_is_rebuilt(root, damage):
    list_images(root)
    (cache,) = (root.parent / "cache").rglob("*.json")
    cache.write_text(damage)
    assert list_images(root) == NAMES


def test_a_cache_that_cannot_be_written_is_a_warning(root, caplog):
    (root.parent / "cache").touch()
    assert list_images(root) == NAMES
    assert "DCFAST_CACHE" in caplog.text
