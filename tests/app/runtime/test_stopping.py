"""Stop signals, when a loader's worker is stuck or the terminal is gone."""

import multiprocessing
import os
import signal
import sys
import time

import psutil
import pytest

from dcfast.cli import main
from dcfast.runs.folder import RunFolder
from dcfast.runtime.signals import ECHO_SECONDS, StopRequest
from dcfast_loaders.loading.backends import folder as folder_loader
from support.jobs import logged_steps, wait_for
from support.runs import tiny_flags

FORKSERVER = multiprocessing.get_context("forkserver")
ENDLESS = {
    "train.epochs": 10_000,
    "eval.knn": False,
    "coloring.weight": 0,
    "data.loader": "folder",
    "data.workers": 1,
}


def _train(words, rank, size, log, outage):
    """The last rank's worker hangs once the file `outage` exists, as on a lost network disk."""
    fill = folder_loader.fill

    def fill_or_hang(*arguments):
        if rank == size - 1 and outage.exists():
            time.sleep(600)
        return fill(*arguments)

    folder_loader.fill = fill_or_hang
    signal.signal(signal.SIGHUP, signal.SIG_DFL)  # The tests themselves may be under nohup.
    if size > 1:
        os.environ.update(WORLD_SIZE=str(size), LOCAL_SIZE=str(size))
        os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank))
    with log.open("w") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    sys.argv = ["dcfast", *words]
    main()


class EndlessJob:
    """A run in processes of its own, with one worker for each rank."""

    def __init__(self, images, folder, size):
        self.run, self.outage = RunFolder(folder / "run"), folder / "outage"
        self.logs = [folder / f"{rank}.log" for rank in range(size)]
        words = ["train", "--cfg", "small_cpu", *tiny_flags(images, self.run.path, ENDLESS)]
        self.ranks = [
            FORKSERVER.Process(target=_train, args=(words, rank, size, log, self.outage))
            for rank, log in enumerate(self.logs)
        ]
        for rank in self.ranks:
            rank.start()

    def await_workers(self):
        wait_for(lambda: logged_steps(self.run.path) >= 2)
        self.workers = [psutil.Process(rank.pid).children()[0] for rank in self.ranks]

    def await_standstill(self):
        def stands_still():
            steps = logged_steps(self.run.path)
            time.sleep(0.5)
            return logged_steps(self.run.path) == steps

        wait_for(stands_still, seconds=15)

    def hang_a_read(self):
        self.outage.touch()
        self.await_standstill()

    def send(self, number):
        for rank in self.ranks:
            os.kill(rank.pid, number)

    def output_on_exit(self, number):
        for rank in self.ranks:
            rank.join(60)
            assert rank.exitcode == 128 + number
        wait_for(lambda: not any(map(is_alive, self.workers)), seconds=10)
        output = "".join(log.read_text() for log in self.logs)
        assert "Traceback" not in output
        return output

    def has_saved_its_last_step(self):
        return self.run.checkpoints.steps() == [logged_steps(self.run.path)]


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


@pytest.fixture
def job(request, images, tmp_path):
    job = EndlessJob(images, tmp_path, getattr(request, "param", 1))
    try:
        job.await_workers()
        yield job
    finally:
        for rank in job.ranks:
            rank.kill()


@pytest.mark.parametrize(
    ("job", "number"),
    [(1, signal.SIGINT), (1, signal.SIGHUP), (2, signal.SIGTERM)],
    indirect=["job"],
)
def test_a_suspended_worker_is_named_and_the_run_saves(job, number):
    job.workers[-1].suspend()
    job.await_standstill()
    job.send(number)
    assert f"worker {job.workers[-1].pid} is stuck" in job.output_on_exit(number)
    assert job.has_saved_its_last_step()


@pytest.mark.parametrize("job", [1, 2], indirect=True)
def test_a_hung_worker_is_given_up_and_a_launcher_s_signals_do_not_stop_the_save(job):
    job.hang_a_read()
    for number in (signal.SIGINT, signal.SIGINT, signal.SIGTERM):
        job.send(number)
        time.sleep(0.1)
    time.sleep(ECHO_SECONDS)
    job.send(signal.SIGTERM)
    output = job.output_on_exit(signal.SIGINT)
    assert f"worker {job.workers[-1].pid} is stuck: no answer" in output
    assert job.has_saved_its_last_step()


def test_a_second_ctrl_c_ends_the_run_at_once(job):
    job.hang_a_read()
    job.send(signal.SIGINT)
    wait_for(lambda: "Another Ctrl-C" in job.logs[0].read_text())
    job.send(signal.SIGINT)
    assert "saved" not in job.output_on_exit(signal.SIGINT)
    assert not job.run.checkpoints.steps()


def test_a_suspended_worker_does_not_outlive_a_killed_run(job):
    job.workers[0].suspend()
    job.send(signal.SIGKILL)
    try:
        wait_for(lambda: not is_alive(job.workers[0]), seconds=10)
    finally:
        if is_alive(job.workers[0]):
            job.workers[0].kill()


def _hang_up_and_print(handler):
    signal.signal(signal.SIGHUP, handler)
    window, terminal = os.openpty()
    os.dup2(terminal, 1)
    with StopRequest() as stop:
        if handler == signal.SIG_DFL:
            os.close(window)
        signal.raise_signal(signal.SIGHUP)
        os.write(1, b"saved\n")
    sys.exit(100 + stop.signal_number)


@pytest.mark.parametrize(
    ("handler", "received"),
    [(signal.SIG_DFL, signal.SIGHUP), (signal.SIG_IGN, 0)],
    ids=["a closed terminal", "nohup"],
)
def test_a_hangup_asks_to_stop_unless_it_is_ignored(handler, received):
    process = FORKSERVER.Process(target=_hang_up_and_print, args=(handler,))
    process.start()
    process.join(60)
    assert process.exitcode == 100 + received
