"""A shard is read once, a damaged one is named, and the cache survives what happens to it."""

import errno
import logging
import multiprocessing
import os
import resource
import shutil
import signal
import tarfile
import tracemalloc
from types import SimpleNamespace

import psutil
import pyarrow as pa
import pytest

from dcfast_loaders import DataError, open_dataset
from dcfast_loaders.sources import parquet, shard_index, webdataset
from dcfast_loaders.system import hashing
from support.pictures import build
from support.shards import Sample, samples, write_parquet, write_shards, write_table, write_tar

TRAIN = {"train": samples(range(12))}
FORMATS = [".parquet", ".tar", ".tar.gz"]
FORK = multiprocessing.get_context("fork")


@pytest.fixture(autouse=True)
def cache(tmp_path_factory, monkeypatch):
    monkeypatch.setenv("DCFAST_CACHE", str(folder := tmp_path_factory.mktemp("own_cache")))
    monkeypatch.setattr(hashing, "SETTLE_NS", -(10**9))
    return folder


@pytest.fixture
def passes(tmp_path_factory, monkeypatch):
    """Gives the shards that any process has read through so far."""
    (log := tmp_path_factory.mktemp("passes") / "log").touch()
    for module in (parquet, webdataset):

        def read(path, locate, original=module.read_shard):
            with log.open("a") as file:
                file.write(f"{path.name}\n")
            return original(path, locate)

        monkeypatch.setattr(module, "read_shard", read)
    return lambda: log.read_text().split()


def images_of(root):
    split = open_dataset(root).train
    return sorted(map(split.store.encoded, split.rows))


def expected(rows=TRAIN["train"]):
    return sorted(row.data for row in rows)


def files_in(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("suffix", FORMATS)
def test_only_new_and_changed_shards_are_read(tmp_path, cache, passes, suffix):
    paths = write_shards(tmp_path, suffix, TRAIN, count=3)
    source, before = files_in(tmp_path), open_dataset(tmp_path).train.fingerprint
    assert images_of(tmp_path) == expected()
    assert (len(passes()), files_in(tmp_path)) == (3, source)
    changed, old = samples(range(20, 24)), paths[1].stat()
    (write_parquet if suffix == ".parquet" else write_tar)(paths[1], changed)
    os.utime(paths[1], ns=(old.st_atime_ns, old.st_mtime_ns))
    assert images_of(tmp_path) == expected([*changed, *TRAIN["train"][::3], *TRAIN["train"][2::3]])
    assert passes()[3:] == [paths[1].name]
    assert open_dataset(tmp_path).train.fingerprint != before
    assert len(list(cache.rglob("*.images"))) == (0 if suffix == ".tar" else 3)


def test_the_copy_is_named_and_can_be_moved_or_deleted(
    tmp_path, cache, passes, caplog, monkeypatch
):
    caplog.set_level(logging.INFO)
    monkeypatch.setattr(shard_index, "PROGRESS_SECONDS", 0)
    write_shards(root := tmp_path / "hub", ".parquet", TRAIN, count=3)
    open_dataset(root)
    assert f"copied once, to {cache}/shards/" in caplog.text
    assert "Reading shard 3 of 3" in caplog.text
    shutil.copytree(cache, moved := tmp_path / "moved", copy_function=shutil.copy)
    monkeypatch.setenv("DCFAST_CACHE", str(moved))
    assert (images_of(root), len(passes())) == (expected(), 3)
    assert f"read from a copy in {moved}/shards/" in caplog.text
    first, second, third = sorted(moved.rglob("*.images"))
    first.unlink()
    second.write_bytes(b"cut")
    third.with_suffix("").with_suffix(".zip").write_bytes(b"not an index")
    assert (images_of(root), len(passes())) == (expected(), 6)


@pytest.mark.parametrize("suffix", FORMATS)
def test_ranks_share_the_first_pass(tmp_path, passes, suffix):
    paths = write_shards(tmp_path, suffix, TRAIN, count=6)
    with FORK.Pool(3) as ranks:
        assert ranks.map(images_of, [tmp_path] * 3, 1) == [expected()] * 3
    assert sorted(passes()) == [path.name for path in paths]


def test_a_killed_pass_goes_on_where_it_stopped(tmp_path, cache, passes):
    def die_in_the_second_shard():
        def progress(_, shard, images):
            if shard == paths[1] and images == 2:
                os.kill(os.getpid(), signal.SIGKILL)

        shard_index._Progress.__call__ = progress
        open_dataset(tmp_path)

    paths = write_shards(tmp_path, ".parquet", TRAIN, count=3)
    (process := FORK.Process(target=die_in_the_second_shard)).start()
    process.join()
    assert list(cache.rglob("*.partial"))
    assert images_of(tmp_path) == expected()
    assert passes() == [paths[n].name for n in (0, 1, 1, 2)]
    assert not list(cache.rglob("*.partial"))


@pytest.mark.parametrize("suffix", [".parquet", ".tar.gz"])
def test_a_disk_without_room(tmp_path, cache, passes, monkeypatch, suffix):
    def full(_):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    write_shards(tmp_path, suffix, TRAIN)
    with monkeypatch.context() as patch:
        patch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(free=1000))
        with pytest.raises(DataError, match=r"That needs .* free\. Set DCFAST_CACHE"):
            open_dataset(tmp_path)
    assert not passes()
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(DataError, match=r"No space left on device\. Set DCFAST_CACHE"):
        open_dataset(tmp_path)
    assert not any(files_in(cache).values())


def test_only_a_copy_needs_the_cache(tmp_path, monkeypatch, caplog):
    (tmp_path / "file").touch()
    monkeypatch.setenv("DCFAST_CACHE", str(tmp_path / "file"))
    write_shards(tmp_path / "plain", ".tar", TRAIN)
    write_shards(tmp_path / "hub", ".parquet", TRAIN)
    assert images_of(tmp_path / "plain") == expected()
    assert caplog.text.count("are not cached") == 1
    with pytest.raises(DataError, match="Set DCFAST_CACHE"):
        open_dataset(tmp_path / "hub")


@pytest.mark.parametrize("suffix", [*FORMATS, ".tar.bz2", ".tar.xz", ".tar.zst"])
@pytest.mark.parametrize("share", [0, 0.3, 0.6])
def test_a_truncated_shard_is_named_and_can_be_put_back(tmp_path, suffix, share):
    _, cut = write_shards(tmp_path, suffix, TRAIN)
    whole = cut.read_bytes()
    cut.write_bytes(whole[: int(share * len(whole))])
    with pytest.raises(DataError, match=f"{cut} is damaged or incomplete"):
        open_dataset(tmp_path)
    cut.write_bytes(whole)
    assert images_of(tmp_path) == expected()


@pytest.mark.parametrize("compress", [bytes, lambda data: pa.compress(data, "gzip", asbytes=True)])
def test_no_cut_or_hole_in_a_tar_goes_unseen(tmp_path, compress):
    # An image that ends in a block of zeros looks like the end of a tar file.
    path = write_tar(tmp_path / "a.tar", [Sample(f"{n}.bmp", bytes(1024), n) for n in range(3)])
    whole = path.read_bytes()
    with tarfile.open(path) as archive:
        starts = [member.offset for member in archive]
    broken = [whole[:end] for end in range(512, starts[-1] + 1025, 512)]
    broken += [whole[:n] + fill * 512 + whole[n + 512 :] for n in starts for fill in (b"\0", b"x")]
    for content in [*broken, whole[: starts[3]] + bytes(2**21)]:
        path.write_bytes(compress(content))
        with pytest.raises(DataError, match=r"a\.tar is damaged or incomplete"):
            open_dataset(path)


def test_every_bad_shard_is_named_before_any_is_read(tmp_path, passes):
    paths = write_shards(tmp_path, ".parquet", TRAIN, count=4)
    for path in paths[2:]:
        path.write_text("version https://git-lfs.github.com/spec/v1\noid sha256:ab\nsize 9\n")
    with pytest.raises(DataError, match=f"{paths[2]} is a Git LFS.*git lfs pull.*{paths[3].name}"):
        open_dataset(tmp_path)
    assert not passes()


@pytest.mark.parametrize("suffix", [".parquet", ".tar"])
@pytest.mark.parametrize("number", [0, 1, 2])
def test_a_missing_shard_is_named(tmp_path, suffix, number):
    (lost := write_shards(tmp_path, suffix, TRAIN, count=3)[number]).unlink()
    with pytest.raises(DataError, match=f"{lost} is missing\\."):
        open_dataset(tmp_path)


@pytest.mark.parametrize(
    ("names", "missing"),
    [
        ("train-00 train-03", "train-01.tar is missing, with 1 more"),
        ("train-01 train-02 val-00", "train-00.tar is missing"),
        ("train-02 train-03", "train-00.tar is missing"),
        ("train-1-of-3 train-3-of-3", "train-2-of-3.tar is missing"),
        ("train-0-of-1 train-0-of-2 train-1-of-2", "two versions of one shard"),
        ("train-00 train-01 val-02", None),
        ("train-00 val-01", None),
        ("train-1 train-2", None),
        ("photos-2019 photos-2022", None),
    ],
)
def test_a_series_without_an_index(tmp_path, names, missing):
    for name in names.split():
        write_tar(tmp_path / f"{name}.tar", samples(range(4)))
    if missing:
        with pytest.raises(DataError, match=missing):
            open_dataset(tmp_path)
    else:
        data = open_dataset(tmp_path)
        assert len(data.train) + len(data.val or ()) == 4 * len(names.split())


def test_a_shard_with_fewer_images_than_promised(tmp_path):
    write_tar(write_shards(tmp_path, ".tar", TRAIN)[1], samples(range(4)))
    with pytest.raises(DataError, match=r"0001\.tar .* 4 of the 6 images in _info\.json"):
        open_dataset(tmp_path)


def test_a_run_stops_if_its_bytes_change_but_not_if_they_are_touched(tmp_path, cache):
    (shard,) = write_shards(tmp_path / "plain", ".tar", TRAIN, count=1)
    write_shards(tmp_path / "hub", ".parquet", TRAIN)
    plain, copied = (open_dataset(tmp_path / name).train for name in ("plain", "hub"))
    os.utime(shard, (0, 0))
    assert sorted(map(plain.store.encoded, plain.rows)) == expected()
    loaders = {
        build("folder", plain): f"{shard} any more: it has changed",
        build("folder", copied): "the copy of",
    }
    write_tar(shard, TRAIN["train"][::-1])
    shutil.rmtree(cache)
    for loader, message in loaders.items():
        with loader, pytest.raises(DataError, match=message):
            list(loader.epoch(0))


def test_more_shards_than_descriptors(tmp_path):
    write_shards(tmp_path, ".tar", {"train": (rows := samples(range(60)))}, count=60)
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (psutil.Process().num_fds() + 20, hard))
    try:
        assert images_of(tmp_path) == expected(rows)
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, (soft, hard))


@pytest.mark.parametrize("suffix", FORMATS)
def test_no_shard_is_held_in_memory(tmp_path, monkeypatch, suffix):
    rows = [Sample(f"{n}.jpg", os.urandom(20_000), n % 2) for n in range(1000)]
    path, arrow = tmp_path / f"all{suffix}", [0]
    if suffix == ".parquet":
        write_parquet(path, rows, row_group_size=1000, write_batch_size=16)
    else:
        write_tar(path, rows)
    monkeypatch.setattr(
        shard_index._Progress, "__call__", lambda *_: arrow.append(pa.total_allocated_bytes())
    )
    tracemalloc.start()
    try:
        open_dataset(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak + max(arrow) < path.stat().st_size / 2


def test_choosing_a_column_of_labels_reads_a_shard_again_only_if_it_has_many_values(
    tmp_path, passes, monkeypatch
):
    monkeypatch.setattr(shard_index, "MOST_VALUES", 2)
    images = [row.data for row in TRAIN["train"]]
    path = write_table(
        tmp_path / "a.parquet", {"image": images, "few": [*"ab"] * 6, "many": [*"xyz"] * 4}
    )
    for column, classes, reads in [
        (None, "", 1),
        ("few", "ab", 1),
        ("many", "xyz", 2),
        ("many", "xyz", 2),
    ]:
        assert open_dataset(path, label_column=column).classes == tuple(classes)
        assert len(passes()) == reads


def test_the_cache_is_listed_as_often_for_many_shards_as_for_few(tmp_path, cache, monkeypatch):
    listed = []
    for name in ("listdir", "scandir"):
        original = getattr(os, name)
        monkeypatch.setattr(os, name, lambda path, f=original: listed.append(str(path)) or f(path))

    def listings(shards):
        write_shards(tmp_path / str(shards), ".parquet", TRAIN, count=shards)
        listed.clear()
        assert images_of(tmp_path / str(shards)) == expected()
        return sum(path.startswith(str(cache)) for path in listed)

    assert listings(12) == listings(2) > 0
