"""How much memory there is, within what Docker, Slurm and `ulimit` allow. psutil sees none."""

import os
import resource
from pathlib import Path
from typing import NamedTuple

import psutil
import torch


class Allowance(NamedTuple):
    """What one control group may take, and what it holds that cannot be given back."""

    limit: int
    used: int


def free_memory(device: torch.device | str = "cpu") -> int:
    """The bytes that this process could still take just now."""
    if torch.device(device).type == "cuda":
        return torch.cuda.mem_get_info(device)[0]
    rooms = [group.limit - group.used for group in _cgroups()]
    rooms += [limit - psutil.Process().memory_info().vms for limit in _address_space()]
    return max(0, min([psutil.virtual_memory().available, *rooms]))


def memory_limit(device: torch.device | str = "cpu") -> int:
    """All that this process could be given, however much of it others are using just now."""
    if torch.device(device).type == "cuda":
        return torch.cuda.get_device_properties(device).total_memory
    node = min([psutil.virtual_memory().total, *(group.limit for group in _cgroups())])
    return min([node + psutil.swap_memory().total, *_address_space()])


def _address_space() -> list[int]:
    limit = resource.getrlimit(resource.RLIMIT_AS)[0]
    return [] if limit == resource.RLIM_INFINITY else [limit]


def _cgroups(root: Path = Path("/")) -> list[Allowance]:
    """This process's groups that have a limit, and their parents, in either version of cgroups."""
    groups = []
    for line in _read(root / "proc/self/cgroup").splitlines():
        _, controllers, name = line.split(":", 2)
        if controllers and "memory" not in controllers.split(","):
            continue
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            groups.append(_allowance(root / "sys/fs/cgroup" / controllers / group))
    return [group for group in groups if group]


def _allowance(group: Path) -> Allowance | None:
    limit = _read(group / "memory.max") or _read(group / "memory.limit_in_bytes")
    if not limit.isdigit():
        return None
    used = int(_read(group / "memory.current") or _read(group / "memory.usage_in_bytes") or 0)
    # The usage counts the cache of every image that was read, which the kernel drops on demand.
    counts = dict(line.split() for line in _read(group / "memory.stat").splitlines())
    for kind in ("active_file", "inactive_file"):
        used -= int(counts.get(f"total_{kind}") or counts.get(kind) or 0)
    return Allowance(int(limit), max(0, used))


def _read(path: Path) -> str:
    try:
        return os.fsdecode(path.read_bytes()).strip()
    except OSError:
        return ""
