"""The one atomic write, lock and count of free memory."""

import errno
import os
import resource
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import filelock
import psutil
import pytest

from dcfast_loaders import DataError, atomic_write, free_memory, locked, memory_limit
from dcfast_loaders.system import memory
from support.pictures import build, split_for


def test_a_file_changes_only_once_it_is_whole(tmp_path):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    (tmp_path / ".file.partial").write_bytes(b"left by a crash")
    with atomic_write(path) as file:
        file.write(b"new")
        file.flush()
        assert path.read_bytes() == b"old"
    assert path.read_bytes() == b"new"
    assert list(tmp_path.iterdir()) == [path]


@pytest.mark.parametrize("error", [KeyboardInterrupt(), OSError(errno.ENOSPC, "No space left")])
def test_a_failed_write_keeps_the_old_file_and_leaves_nothing(tmp_path, error):
    path = tmp_path / "file"
    path.write_bytes(b"old")
    with pytest.raises(type(error)) as raised, atomic_write(path):
        raise error
    assert getattr(raised.value, "filename", str(path)) == str(path)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_an_error_names_the_file_that_is_at_fault(tmp_path):
    with pytest.raises(FileNotFoundError, match="absent'"), atomic_write(tmp_path / "file"):
        (tmp_path / "absent").read_bytes()
    with (
        pytest.raises(FileNotFoundError, match="absent/file'"),
        atomic_write(tmp_path / "absent/file"),
    ):
        pass


def test_writers_that_share_a_file_do_not_mix(tmp_path):
    path = tmp_path / "file"
    with atomic_write(path, shared=True) as first:
        first.write(b"one")
        with atomic_write(path, shared=True) as second:
            second.write(b"another")
        assert path.read_bytes() == b"another"
    assert path.read_bytes() == b"one"


def test_a_lock_is_refused_or_waited_for(tmp_path):
    def take(wait):
        with locked(tmp_path / "new/.lock", wait=wait) as is_held:
            return is_held

    with ThreadPoolExecutor(1) as other:
        with locked(tmp_path / "new/.lock"):
            assert isinstance(other.submit(take, False).exception(), TimeoutError)
            waiting = other.submit(take, True)
            with pytest.raises(TimeoutError):
                waiting.result(0.1)
            assert not waiting.done()
        assert waiting.result() is True


def test_a_disk_without_locks_is_no_error(tmp_path, monkeypatch):
    def refuse(*_, **__):
        raise OSError(errno.ENOLCK, os.strerror(errno.ENOLCK))

    monkeypatch.setattr(filelock.FileLock, "acquire", refuse)
    with locked(tmp_path / ".lock") as is_held:
        assert is_held is False


def contain(monkeypatch, root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    monkeypatch.setattr(memory, "_cgroups", partial(memory._cgroups, root))


# Each is a job within a tighter parent, which holds 9,000 bytes of which 3,000 are cached files.
CONTAINERS = {
    "v2": {
        "proc/self/cgroup": "0::/slurm/job/step",
        "sys/fs/cgroup/slurm/job/step/memory.max": "max",
        "sys/fs/cgroup/slurm/job/memory.max": 20_000,
        "sys/fs/cgroup/slurm/job/memory.current": 100,
        "sys/fs/cgroup/slurm/memory.max": 10_000,
        "sys/fs/cgroup/slurm/memory.current": 9_000,
        "sys/fs/cgroup/slurm/memory.stat": "anon 6000\nactive_file 1000\ninactive_file 2000",
    },
    "v1": {
        "proc/self/cgroup": "5:cpu,cpuacct:/other\n4:memory:/docker/job",
        "sys/fs/cgroup/memory/docker/job/memory.limit_in_bytes": 2**63 - 4096,
        "sys/fs/cgroup/memory/memory.limit_in_bytes": 10_000,
        "sys/fs/cgroup/memory/memory.usage_in_bytes": 9_000,
        "sys/fs/cgroup/memory/memory.stat": (
            "active_file 1\ninactive_file 2\ntotal_active_file 1000\ntotal_inactive_file 2000"
        ),
    },
}


@pytest.mark.parametrize("version", CONTAINERS)
def test_memory_is_counted_within_a_container(tmp_path, monkeypatch, version):
    contain(monkeypatch, tmp_path, CONTAINERS[version])
    assert free_memory() == 4_000
    assert memory_limit() == 10_000 + psutil.swap_memory().total


def test_memory_is_counted_within_a_ulimit(tmp_path, monkeypatch):
    contain(monkeypatch, tmp_path, {})
    assert memory_limit() >= psutil.virtual_memory().total
    cap = psutil.Process().memory_info().vms + 10**8
    monkeypatch.setattr(resource, "getrlimit", lambda _: (cap, cap))
    assert free_memory() == pytest.approx(10**8, rel=0.2)
    assert memory_limit() <= cap


@pytest.mark.parametrize("name", ["resident", "ffcv"])
def test_a_loader_refuses_what_its_container_cannot_hold(hundred, tmp_path, monkeypatch, name):
    split = split_for(name, hundred)
    contain(monkeypatch, tmp_path, CONTAINERS["v2"])
    with pytest.raises(DataError, match=r"room for 0\.0 GB.*data\.loader to folder"):
        build(name, split)
