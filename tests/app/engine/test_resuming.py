"""However a run is interrupted, the same command carries it on to the same end."""

import os
import random
import shutil
import signal
import time

import pytest

from dcfast.artifacts.metrics import read_metrics
from dcfast.runs.folder import RunFolder
from dcfast_loaders.system.files import _draft_of
from support.jobs import logged_steps, start, wait_for
from support.runs import largest_gap, last_checkpoint, tiny_flags, train_tiny

TWENTY_STEPS = {"train.epochs": 5, "eval.knn": False}


def history(folder):
    rows = read_metrics(folder / "metrics.jsonl")
    return [(row["step"], row["lr"], row["loss"], row["coloring"]) for row in rows]


def assert_same_run(folder, expected):
    assert largest_gap(last_checkpoint(folder), last_checkpoint(expected)) == 0
    assert history(folder) == history(expected)


def start_tiny(images, folder, settings):
    words = ["train", "--cfg", "small_cpu", *tiny_flags(images, folder, settings)]
    return start(words, folder.with_suffix(".log"))


@pytest.fixture(scope="module")
def uninterrupted(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("uninterrupted")
    train_tiny(images, folder, TWENTY_STEPS)
    assert [step for step, *_ in history(folder)] == list(range(1, 21))
    return folder


@pytest.fixture(scope="module")
def stopped_once(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("stopped")
    settings = TWENTY_STEPS | {"run.stop_after_steps": 7, "checkpoint.every_steps": 3}
    assert "Stopped after step 7" in train_tiny(images, folder, settings).out
    return folder


@pytest.fixture
def stopped(stopped_once, tmp_path):
    """A run that stopped mid-epoch, with checkpoints at steps 6 and 7."""
    return RunFolder(shutil.copytree(stopped_once, tmp_path / "run"))


def test_a_run_stopped_mid_epoch_ends_on_the_same_bits(images, stopped, uninterrupted):
    assert stopped.checkpoints.steps() == [7, 6]
    assert "resuming after step 7" in train_tiny(images, stopped.path, TWENTY_STEPS).out
    assert_same_run(stopped.path, uninterrupted)


@pytest.mark.parametrize("damage", ["cut short", "one bit", "empty"])
def test_a_damaged_checkpoint_is_named_and_the_one_before_is_used(
    images, stopped, uninterrupted, damage
):
    path = stopped.checkpoints.path(7)
    data = path.read_bytes()
    flipped = data[:-9] + bytes([data[-9] ^ 1]) + data[-8:]
    path.write_bytes({"cut short": data[:-100], "one bit": flipped, "empty": b""}[damage])
    outcome = train_tiny(images, stopped.path, TWENTY_STEPS)
    assert f"{path} is damaged" in outcome.out
    assert "resuming after step 6" in outcome.out
    assert_same_run(stopped.path, uninterrupted)


def test_a_run_with_no_whole_checkpoint_is_not_silently_restarted(images, stopped):
    for step in (6, 7):
        stopped.checkpoints.path(step).write_bytes(b"no")
    outcome = train_tiny(images, stopped.path, TWENTY_STEPS, fails=True)
    assert outcome.code == 1
    assert "No earlier checkpoint is whole" in outcome.err
    assert logged_steps(stopped.path) == 7


def test_a_full_disk_keeps_the_last_good_checkpoint(images, stopped, uninterrupted, monkeypatch):
    def on_a_full_disk(path, shared):
        partial = _draft_of(path, shared)
        if path.parent == stopped.checkpoint_folder:
            partial.symlink_to("/dev/full")
        return partial

    with monkeypatch.context() as patch:
        patch.setattr("dcfast_loaders.system.files._draft_of", on_a_full_disk)
        outcome = train_tiny(
            images, stopped.path, TWENTY_STEPS | {"checkpoint.every_steps": 3}, fails=True
        )
    assert outcome.code == 1
    assert "The disk is full" in outcome.err
    assert f"{stopped.checkpoints.path(7)}, is kept" in outcome.err
    assert len(list(stopped.checkpoint_folder.iterdir())) == 2
    train_tiny(images, stopped.path, TWENTY_STEPS)
    assert_same_run(stopped.path, uninterrupted)


def test_checkpoints_come_by_time_and_old_ones_are_pruned(images, stopped):
    settings = {"checkpoint.every_minutes": 1e-9, "checkpoint.keep": 3, "run.stop_after_steps": 11}
    train_tiny(images, stopped.path, TWENTY_STEPS | settings)
    assert stopped.checkpoints.steps() == [11, 10, 9]


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT], ids=lambda number: number.name)
def test_a_signal_saves_the_step_and_a_second_run_is_kept_out(images, tmp_path, number):
    folder = RunFolder(tmp_path / "run")
    endless = {"train.epochs": 10_000, "eval.knn": False, "coloring.weight": 0}
    process = start_tiny(images, folder.path, endless)
    try:
        wait_for(lambda: logged_steps(folder.path) >= 2)
        rival = train_tiny(images, folder.path, endless, fails=True)
    finally:
        os.kill(process.pid, number)
        process.join()
    assert f"Another run is writing to {folder.path}" in rival.err
    assert process.exitcode == 128 + number
    assert folder.checkpoints.steps() == [logged_steps(folder.path)]
    assert "Traceback" not in folder.path.with_suffix(".log").read_text()


@pytest.mark.parametrize("kills", [6, pytest.param(20, marks=pytest.mark.long)])
def test_a_run_survives_being_killed_at_any_moment(images, tmp_path, kills):
    settings = {"train.epochs": kills, "target.epochs": 2, "eval.knn": False}
    train_tiny(images, tmp_path / "whole", settings)
    folder = RunFolder(tmp_path / "killed")
    chance = random.Random(0)

    def files(pattern):
        return {path.name for path in folder.checkpoint_folder.glob(pattern)}

    torn_saves = 0
    for kill in range(kills):
        saved = files("*.safetensors")
        process = start_tiny(images, folder.path, settings | {"checkpoint.every_steps": 1})
        wait_for(lambda: files("*.safetensors") - saved)  # noqa: B023
        if kill % 2:
            wait_for(lambda: files(".*.partial"))
        else:
            time.sleep(chance.uniform(0, 0.15))
        process.kill()
        process.join()
        assert process.exitcode == -signal.SIGKILL
        torn_saves += bool(files(".*.partial"))
    print(f"{torn_saves} of {kills} kills fell during a save")
    train_tiny(images, folder.path, settings)
    assert_same_run(folder.path, tmp_path / "whole")
    assert not files(".*.partial")
