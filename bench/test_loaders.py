"""JPEGs on disk to two 224×224 views on the device, on every core; and opening a large set."""

import ctypes
import os
import shutil
import threading
import time
import tracemalloc
from contextlib import closing, suppress
from functools import partial
from itertools import count
from pathlib import Path

import psutil
import pytest
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image

from augment_peers import MEAN, STD, torchvision_view, two_views
from dcfast_loaders import extras, make_loader, open_dataset, pack
from dcfast_loaders.workers import default_workers
from support.pictures import write_photos

VIEWS = two_views(224)
PEERS = {
    "torchvision-pillow": {},
    "torchvision-tensor": {"loader": lambda p: decode_image(p, "RGB")},
}


@pytest.fixture(scope="module")
def batch_size(device):
    return 256 if device.type == "cuda" else 32


@pytest.fixture(scope="module")
def originals(tmp_path_factory):
    """Real photographs if there are any, and otherwise generated ones, with the rows' note."""
    if data := os.environ.get("DCFAST_TEST_DATA"):
        if not (paths := sorted(Path(data, "photos").resolve().glob("*/*/*"))):
            pytest.fail(f"DCFAST_TEST_DATA is set, but {data} has no photos/SPLIT/CLASS/IMAGE")
        return paths, ""
    generated = write_photos(tmp_path_factory.mktemp("generated"), 120)
    return sorted(generated.glob("*/*")), "generated JPEGs, as DCFAST_TEST_DATA is unset"


@pytest.fixture(scope="module")
def photos(originals, tmp_path_factory, batch_size):
    """Links to the originals, repeated until each worker has several batches in an epoch."""
    sources, _ = originals
    root = tmp_path_factory.mktemp("photos")
    for number in range(batch_size * max(8, 3 * default_workers())):
        link = root / f"class{number % 2}" / f"{number}.jpg"
        link.parent.mkdir(exist_ok=True)
        link.symlink_to(sources[number % len(sources)])
    return root


class TorchvisionLoader:
    def __init__(self, root, batch_size, device, **options):
        views = [torchvision_view(spec) for spec in VIEWS]
        self.device = device
        self.loader = DataLoader(
            ImageFolder(root, lambda image: [view(image) for view in views], **options),
            batch_size,
            shuffle=True,
            num_workers=default_workers(),
            persistent_workers=True,
            pin_memory=device.type == "cuda",
            multiprocessing_context="fork",
        )

    def epoch(self, _):
        for views, _ in self.loader:
            yield [view.to(self.device, non_blocking=True) for view in views]

    def close(self):
        del self.loader


def tree_bytes():
    """This process and its workers, with pages that they share counted once."""
    total = 0
    for process in (psutil.Process(), *psutil.Process().children()):
        with suppress(psutil.Error):
            total += process.memory_full_info().pss
    return total


def peak_tree_bytes(function):
    samples, done = [], threading.Event()

    def sample():
        while not done.wait(0.1):
            samples.append(tree_bytes())

    sampler = threading.Thread(target=sample)
    sampler.start()
    try:
        function()
    finally:
        done.set()
        sampler.join()
    return max([*samples, tree_bytes()])


@pytest.fixture
def measure_once_warm(measure):
    """Three rounds, with a peak that was measured outside torch's allocator."""
    return partial(measure, seconds=0, warm_up=False, memory=False)


@pytest.mark.parametrize("name", ["folder", "dali", "ffcv", "resident", *PEERS])
def test_loader(measure_once_warm, device, originals, photos, batch_size, tmp_path, name):
    if name in ("dali", "ffcv"):
        if not extras.is_installed(name):
            pytest.skip(f"{name} is not installed: {extras.install_command(name)}")
        extras.require(name)
    dataset = open_dataset(photos)
    if name == "ffcv":
        pack(dataset, tmp_path)
        dataset = open_dataset(tmp_path)
    ctypes.CDLL(None).malloc_trim(0)  # Or what an earlier benchmark freed would be used unseen.
    before, epochs = tree_bytes(), count()
    if name in PEERS:
        loader = TorchvisionLoader(photos, batch_size, device, **PEERS[name])
    else:
        options = {"batch_size": batch_size, "seed": 0, "mean": MEAN, "std": STD, "device": device}
        loader = make_loader(name, dataset.train, VIEWS, **options)

    def one_epoch():
        for _ in loader.epoch(next(epochs)):
            pass

    with closing(loader):
        peak = peak_tree_bytes(one_epoch) - before  # This also warms the loader up.
        measure_once_warm(
            one_epoch,
            subject=f"load JPEGs to two 224×224 views, {default_workers()} workers",
            implementation="resident (decodes once, untimed)" if name == "resident" else name,
            items=len(dataset.train),
            unit="images",
            peer=name in PEERS,
            peak=peak,
            note=originals[1],
        )


@pytest.fixture(scope="module", params=[130_000, 1_300_000])
def large_set(request, tmp_path_factory):
    """Empty files in ImageNet's layout, a list of them, and their number."""
    root, rows = tmp_path_factory.mktemp("large"), ["path,label\n"]
    for number in range(request.param // 1300):
        (root / (folder := f"data/train/n{number:08}")).mkdir(parents=True)
        names = [f"{folder}/n{number:08}_{image}.JPEG" for image in range(1300)]
        (first := root / names[0]).touch()
        for name in names[1:]:
            os.link(first, f"{root}/{name}")
        rows += [f"{name},n{number:08}\n" for name in names]
    (root / "list.csv").write_text("".join(rows))
    time.sleep(2)  # What has only just changed is not cached.
    yield root, request.param
    shutil.rmtree(root)


def peak_python_bytes(function):
    tracemalloc.start()
    try:
        function()
        return tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()


@pytest.mark.full
@pytest.mark.parametrize("source", ["folder", "cached folder", "file list"])
def test_listing(measure_once_warm, large_set, tmp_path, monkeypatch, source):
    root, files = large_set
    monkeypatch.setenv("DCFAST_CACHE", str(tmp_path))

    def run():
        if source == "folder":
            shutil.rmtree(tmp_path / "listings", ignore_errors=True)
        open_dataset(root / ("list.csv" if source == "file list" else "data"))

    run()
    measure_once_warm(
        run,
        subject=f"list {files:,} files",
        implementation=source,
        items=files,
        unit="files",
        peak=peak_python_bytes(run),
    )


@pytest.mark.full
def test_fingerprint(measure_once_warm, large_set, tmp_path, monkeypatch):
    root, files = large_set
    monkeypatch.setenv("DCFAST_CACHE", str(tmp_path))

    def run():
        return open_dataset(root / "data").train.fingerprint

    run()
    measure_once_warm(
        run,
        subject=f"list and fingerprint {files:,} files",
        implementation="cached",
        items=files,
        unit="files",
        peak=peak_python_bytes(run),
    )
