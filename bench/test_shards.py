"""The same photos as a folder, Parquet and tar shards: speed, and memory at ten times the size.

Each is read in one process and timed by its CPU time, from files that the system has in memory.
"""

import os
import subprocess
import sys
import time
from itertools import count
from pathlib import Path

import pytest

from augment_peers import MEAN, STD, two_views
from dcfast_loaders import make_loader, open_dataset
from support.pictures import write_photos
from support.shards import Sample, write_folder, write_shards

IMAGES = 256
SOURCES = ["folder", "parquet", "tar", "tar.gz"]
# A new process, so that what an earlier benchmark freed is not used unseen.
FIRST_USE = """
import re, sys
import pyarrow.parquet
from dcfast_loaders import ViewSpec, make_loader, open_dataset

def peak():
    return 1024 * int(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])

before, split = peak(), open_dataset(sys.argv[1]).train
split.fingerprint
options = dict(batch_size=32, seed=0, mean=[0.5] * 3, std=[0.25] * 3, device="cpu", workers=0)
with make_loader("folder", split, [ViewSpec(32)], **options) as loader:
    for _ in loader.epoch(0):
        pass
print(peak() - before)
"""


@pytest.fixture(scope="module")
def photos(tmp_path_factory):
    if data := os.environ.get("DCFAST_TEST_DATA"):
        paths = Path(data, "photos").glob("*/*/*")
    else:
        paths = write_photos(tmp_path_factory.mktemp("generated"), 120).glob("*/*")
    return [path.read_bytes() for path in sorted(paths)]


def write(root, source, photos, images):
    """Always two shards, so that ten times the images make each shard ten times as large."""
    # A decoder ignores the number at the end, and Parquet cannot store a repeat only once.
    rows = [Sample(f"{n}.jpg", photos[n % len(photos)] + b"%d" % n, n % 2) for n in range(images)]
    if source == "folder":
        write_folder(root, {"train": rows})
    else:
        write_shards(root, f".{source}", {"train": rows})
    return root


@pytest.mark.benchmark(timer=time.process_time)
@pytest.mark.parametrize("source", SOURCES)
def test_speed(measure, photos, tmp_path, monkeypatch, source):
    monkeypatch.setenv("DCFAST_CACHE", str(tmp_path / "cache"))
    split, epochs = open_dataset(write(tmp_path / "data", source, photos, IMAGES)).train, count()
    options = {"batch_size": 32, "seed": 0, "mean": MEAN, "std": STD, "device": "cpu"}
    with make_loader("folder", split, two_views(224), workers=0, **options) as loader:
        measure(
            lambda: sum(1 for _ in loader.epoch(next(epochs))),
            subject="load JPEGs to two 224×224 views on one core, by their source",
            implementation=source,
            items=IMAGES,
            unit="images",
            peer=source == "folder",
            seconds=0,
            memory=False,
        )


def cpu_seconds_with_children():
    return sum(os.times()[:4])


@pytest.mark.full
@pytest.mark.benchmark(timer=cpu_seconds_with_children)
@pytest.mark.skipif(sys.platform != "linux", reason="it reads the peak from /proc")
@pytest.mark.parametrize("images", [IMAGES, 10 * IMAGES])
@pytest.mark.parametrize("source", SOURCES)
def test_memory(measure, photos, tmp_path, source, images):
    root, caches = write(tmp_path / "data", source, photos, images), count()

    def first_use():
        environment = os.environ | {"DCFAST_CACHE": str(tmp_path / f"cache{next(caches)}")}
        return int(
            subprocess.check_output([sys.executable, "-c", FIRST_USE, root], env=environment)
        )

    measure(
        first_use,
        subject=f"start Python, open {images:,} JPEGs for the first time, and read an epoch",
        implementation=source,
        items=images,
        unit="images",
        peer=source == "folder",
        seconds=0,
        min_rounds=1,
        warm_up=False,
        memory=False,
        peak=first_use(),
    )
