"""The command line in processes of its own, which a test can signal and kill."""

import multiprocessing
import os
import sys
import time
from pathlib import Path

import psutil

import support.ranks  # noqa: F401 - its fork server has done the slow imports.
from dcfast.cli import main


def _run(words, environment, log):
    os.environ.update(environment)
    sys.argv = ["dcfast", *words]
    with log.open("a") as file:
        for descriptor in (1, 2):
            os.dup2(file.fileno(), descriptor)
    main()


def start(words, log, environment=None):
    context = multiprocessing.get_context("forkserver")
    words = [str(word) for word in words]
    process = context.Process(target=_run, args=(words, environment or {}, Path(log)))
    process.start()
    return process


def start_ranks(words, logs):
    """One process for each log, with the variables that a launcher sets on one node."""
    shared = {"WORLD_SIZE": str(len(logs)), "LOCAL_SIZE": str(len(logs))}
    return [
        start(words, log, shared | {"RANK": str(rank), "LOCAL_RANK": str(rank)})
        for rank, log in enumerate(logs)
    ]


def wait_for(condition, seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        assert time.monotonic() < deadline, "timed out"
        time.sleep(0.002)


def logged_steps(folder):
    path = Path(folder, "metrics.jsonl")
    return path.read_bytes().count(b"\n") if path.exists() else 0


def listening_addresses(process_id):
    """Where a process and its descendants listen."""
    root = psutil.Process(process_id)
    return {
        connection.laddr.ip
        for process in [root, *root.children(recursive=True)]
        for connection in process.net_connections()
        if connection.status == psutil.CONN_LISTEN
    }
