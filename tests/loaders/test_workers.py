import fcntl
import os
import signal
import subprocess
import sys

import psutil
import pytest

from dcfast_loaders import DataError
from dcfast_loaders.system.workers import Workers, parallel_map


@pytest.mark.parametrize("workers", [0, 1, 3])
@pytest.mark.parametrize("count", [0, 1, 50])
def test_results_keep_their_order(workers, count):
    squares = parallel_map(lambda n: n * n, list(range(count)), workers, 4)
    assert list(squares) == [n * n for n in range(count)]


def test_an_error_or_a_death_in_a_worker_reaches_the_parent():
    with pytest.raises(ZeroDivisionError):
        list(parallel_map(lambda n: 1 // n, [1, 0], 2, 1))
    with pytest.raises(DataError, match="status -9"):
        list(parallel_map(lambda _: os.kill(os.getpid(), signal.SIGKILL), [0, 1, 2, 3], 2, 1))


def test_workers_outlast_stop_signals_and_hold_no_lock(tmp_path):
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        workers = Workers(os.getpid, 1)
    workers.submit([()])
    (pid,) = workers.collect()
    with (tmp_path / "lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    os.kill(pid, signal.SIGINT)
    os.kill(pid, signal.SIGTERM)
    workers.submit([()])
    assert workers.collect() == [pid]
    del workers
    assert not psutil.pid_exists(pid)


@pytest.mark.parametrize("ending", ["os.kill(os.getpid(), 9)", "sys.exit()"])
def test_busy_workers_end_with_their_parent(ending):
    script = f"""
import multiprocessing, os, sys, time
from dcfast_loaders.system.workers import Workers
workers = Workers(time.sleep, 2)
workers.submit([(100,), (100,)])
print(*(child.pid for child in multiprocessing.active_children()), flush=True)
{ending}
"""
    # The workers share the pipe, so this returns only when they are gone too.
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, timeout=90)
    assert len(done.stdout.split()) == 2
    assert not done.stderr
