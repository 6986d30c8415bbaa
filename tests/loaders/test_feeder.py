"""The thread that makes a GPU's batches, with stand-ins for CUDA's streams."""

import threading
import time

import psutil
import pytest
import torch

from dcfast_loaders import DataError, open_dataset
from dcfast_loaders.loading import loader as loader_module
from dcfast_loaders.loading.feeder import BATCHES_AHEAD
from dcfast_loaders.loading.loader import LoaderSpec
from dcfast_loaders.system import workers
from support.jobs import wait_for
from support.pictures import LOADERS, build, level_gap, split_for
from support.streams import FakeEvent, give_feeder


@pytest.fixture
def fed(hundred, monkeypatch):
    """A loader with a feeder, CUDA's stand-in, and where each view was made."""
    made, augment = [], loader_module.augment

    def spy(*arguments, **options):
        made.append((threading.current_thread(), cuda.device, cuda.stream))
        return augment(*arguments, **options)

    monkeypatch.setattr(loader_module, "augment", spy)
    with build("resident", open_dataset(hundred).train) as loader:
        cuda = give_feeder(loader, monkeypatch)
        yield loader, cuda, made


@pytest.mark.parametrize("name", LOADERS)
def test_the_batches_are_the_same_from_any_step_and_after_an_abandoned_epoch(
    name, hundred, monkeypatch
):
    threads = threading.active_count()
    with build(name, split_for(name, hundred)) as loader:
        expected = list(loader.epoch(1))
        give_feeder(loader, monkeypatch)
        if name == "ffcv":
            loader._crops_on_host = False
        for start in (0, 7, 9, 10):
            next(loader.epoch(0))
            for ours, theirs in zip(loader.epoch(1, start), expected[start:], strict=True):
                assert torch.equal(ours.indices, theirs.indices)
                assert level_gap(ours, theirs) == 0
        next(loader.epoch(0))
    assert threading.active_count() == threads


def test_views_are_made_on_another_thread_and_stream_which_the_step_waits_for(fed):
    loader, cuda, made = fed
    cuda.default.awaited.clear()
    for step, batch in enumerate(loader.epoch(0), 1):
        assert len(cuda.default.awaited) == step
        assert cuda.default.awaited[-1].stream is made[0][2]
        assert all(tensor.used_on is cuda.default for tensor in [*batch.views, batch.labels])
    ((thread, device, stream),) = set(made)
    assert thread is not threading.current_thread()
    assert (device, stream is cuda.default) == (loader.job.device, False)


def test_the_feeder_stays_a_few_steps_ahead_of_the_gpu_itself(fed, monkeypatch):
    loader, _, made = fed
    steps_done = threading.Semaphore(BATCHES_AHEAD)
    monkeypatch.setattr(FakeEvent, "synchronize", lambda _: steps_done.acquire(timeout=30))
    batches = loader.epoch(0)
    for _ in range(BATCHES_AHEAD):
        next(batches)
    time.sleep(0.1)
    assert len(made) == 2 * BATCHES_AHEAD
    steps_done.release(100)
    assert len(list(batches)) == 10 - BATCHES_AHEAD


def test_a_profile_that_starts_within_an_epoch_sees_the_augmentation(fed):
    loader, _, made = fed
    expected = [batch.indices.tolist() for batch in loader.epoch(0)]
    batches = loader.epoch(0)
    seen = [next(batches)]
    with torch.profiler.profile() as profile:
        seen += [next(batches) for _ in range(5)]
    seen += batches
    assert [batch.indices.tolist() for batch in seen] == expected
    assert sum(event.name == "augmentation" for event in profile.events()) == 5 - BATCHES_AHEAD
    assert made[-1][0] is not threading.current_thread()


def with_trouble_at_step_3(hundred, monkeypatch, trouble):
    with build("folder", split := open_dataset(hundred).train, workers=0) as plain:
        doomed, read = int(next(plain.epoch(0, 3)).indices[0]), LoaderSpec.read
    monkeypatch.setattr(
        LoaderSpec, "read", lambda job, i: trouble() if i == doomed else read(job, i)
    )
    loader = build("folder", split)
    give_feeder(loader, monkeypatch)
    batches = loader.epoch(0)
    for _ in range(3):
        next(batches)
    return loader, batches


def test_an_error_comes_at_its_own_step_and_the_loader_goes_on(hundred, monkeypatch):
    def fail():
        raise DataError("The disk is gone.")

    loader, batches = with_trouble_at_step_3(hundred, monkeypatch, fail)
    with loader:
        with pytest.raises(DataError, match="disk is gone"):
            next(batches)
        assert len(list(loader.epoch(0, 4))) == 6


@pytest.mark.parametrize("is_needed", [False, True])
def test_a_stuck_worker_holds_up_neither_a_stop_nor_closing(hundred, monkeypatch, is_needed):
    children, started = psutil.Process().children(), time.monotonic()
    loader, batches = with_trouble_at_step_3(hundred, monkeypatch, lambda: time.sleep(60))
    with loader:
        wait_for(lambda: any(worker.awaited_since for worker in workers.live_workers()))
        if is_needed:
            monkeypatch.setattr(workers, "PATIENCE_SECONDS", 0)
            workers.release_stuck_workers()
            with pytest.raises(workers.StuckWorkerError):
                next(batches)
    assert time.monotonic() - started < 30
    assert psutil.Process().children() == children
