"""DALI's queue of batches, what it reads, and its failures."""

import tarfile
from collections import Counter

import pytest
import torch

from dcfast_loaders import DataError, open_dataset, pack
from dcfast_loaders.dataset.stores import FileStore
from support.pictures import build, level_gap, need


@pytest.fixture(autouse=True)
def dali():
    need("dali")
    from dcfast_loaders.loading.backends import dali

    return dali


def assert_like_folder(loader):
    with build("folder", loader.job.split, workers=0) as reference:
        for ours, theirs in zip(loader.epoch(0), reference.epoch(0), strict=True):
            assert torch.equal(ours.indices, theirs.indices)
            assert level_gap(ours, theirs) < 1


@pytest.mark.parametrize("kind", ["pack", "shard"])
def test_it_decodes_packs_and_shards_itself(dali, hundred, tmp_path, monkeypatch, kind):
    if kind == "pack":
        pack(open_dataset(hundred), tmp_path, workers=0)
    else:
        with tarfile.open(tmp_path / "train-0.tar", "w") as shard:
            for path in sorted(hundred.glob("*/*")):
                shard.add(path, path.name)
    monkeypatch.setattr(dali, "fill", None)
    with build("dali", open_dataset(tmp_path).train, workers=2) as loader:
        assert_like_folder(loader)


def test_each_file_is_read_once_and_batches_are_in_flight(dali, hundred, monkeypatch):
    reads, encoded = Counter(), FileStore.encoded
    with build("dali", open_dataset(hundred).train, workers=0) as loader:
        monkeypatch.setattr(FileStore, "encoded", lambda s, r: reads.update([r]) or encoded(s, r))
        next(batches := loader.epoch(0))
        assert len(reads) == 10 * dali.IN_FLIGHT
        list(batches)
    assert reads == Counter(range(100))


def test_files_that_do_not_fit_are_cropped_by_the_workers(dali, hundred, monkeypatch):
    monkeypatch.setattr(dali, "FILE_BYTES", 400)
    with build("dali", open_dataset(hundred).train, workers=2) as loader:
        assert_like_folder(loader)


def test_its_own_failures_are_reported_and_then_stop_the_run(dali, hundred, monkeypatch, caplog):
    def fail(_):
        raise RuntimeError("Out of memory.")

    with build("dali", open_dataset(hundred).train) as loader:
        monkeypatch.setattr(dali.Pipeline, "run", fail)
        monkeypatch.setattr(dali, "MAX_FAILURES", 3)
        batches = loader.epoch(0)
        assert [len(next(batches).indices) for _ in range(2)] == [10, 10]
        assert caplog.text.count("DALI failed on a batch") == 2
        with pytest.raises(DataError, match=r"3 batches in a row.*Out of memory"):
            next(batches)
