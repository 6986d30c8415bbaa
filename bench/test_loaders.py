"""JPEGs on disk to two 224×224 views, on every core, and parts of that; and opening a large set."""

import ctypes
import os
import shutil
import threading
import time
import tracemalloc
from contextlib import closing, suppress
from dataclasses import replace
from functools import partial
from itertools import count
from pathlib import Path

import numpy as np
import psutil
import pytest
from torch.utils.data import DataLoader
from torchvision.datasets import ImageFolder
from torchvision.io import decode_image

from augment_peers import KINDS, MEAN, STD, torchvision_view, two_views
from closing_table import ROWS
from dcfast_kernels.augment import torch_views
from dcfast_loaders import PixelFormat, make_loader, open_dataset, pack
from dcfast_loaders.loading.backends import folder
from dcfast_loaders.system import extras
from dcfast_loaders.system.workers import default_workers
from large_photos import mosaics
from support.pictures import write_photos, write_picture
from support.streams import give_feeder

VIEWS = two_views(224)
MAX_SIDE = 448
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


def require(name):
    if name in ("dali", "ffcv"):
        if not extras.is_installed(name):
            pytest.skip(f"{name} is not installed: {extras.install_command(name)}")
        extras.require(name)


def our_loader(name, dataset, batch_size, device, views=VIEWS, **options):
    options |= {"batch_size": batch_size, "seed": 0, "mean": MEAN, "std": STD, "device": device}
    return make_loader(name, dataset.train, views, **options)


def packed(dataset, out, max_side=None):
    pack(dataset, out, max_side=max_side)
    return open_dataset(out)


@pytest.mark.parametrize("name", ["folder", "dali", "ffcv", "resident", *PEERS])
def test_loader(measure_once_warm, device, originals, photos, batch_size, tmp_path, name):
    require(name)
    dataset = packed(open_dataset(photos), tmp_path) if name == "ffcv" else open_dataset(photos)
    ctypes.CDLL(None).malloc_trim(0)  # Or what an earlier benchmark freed would be used unseen.
    before, epochs = tree_bytes(), count()
    if name in PEERS:
        loader = TorchvisionLoader(photos, batch_size, device, **PEERS[name])
    else:
        loader = our_loader(name, dataset, batch_size, device)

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


def tree_seconds():
    """The CPU time of this process and its workers, dead or alive."""
    live = [child.cpu_times() for child in psutil.Process().children()]
    return sum(os.times()[:4]) + sum(times.user + times.system for times in live)


@pytest.fixture
def measure_with_cpu_time(measure_once_warm, request):
    """Adds the CPU time to the note. Unlike the ratios, it holds on a busy machine."""

    def measure(function, *, items, min_rounds, note="", **options):
        before = tree_seconds()
        row = measure_once_warm(function, items=items, min_rounds=min_rounds, **options)
        if row:
            cost = 1e3 * (tree_seconds() - before) / (items * min_rounds)
            note = "; ".join(filter(None, [f"{cost:.2f} ms of CPU an image", note]))
            request.config.stash[ROWS][-1] = row._replace(note=note)

    return partial(measure, unit="images")


@pytest.mark.parametrize("way", ["folder", "ffcv, cropping on the CPU", "ffcv, as on a GPU"])
def test_host_part(measure_with_cpu_time, originals, photos, batch_size, tmp_path, way):
    """All that the host does before the augmentation. A GPU cuts FFCV's crops in that."""
    require(name := way.split(",")[0])
    dataset, epochs = open_dataset(photos), count()
    dataset = packed(dataset, tmp_path, MAX_SIDE) if name == "ffcv" else dataset
    # Four passes in one epoch, so that little of the time is the wait for its first batch.
    steps = np.tile(np.arange(len(dataset.train)).reshape(-1, batch_size), (4, 1))

    def one_epoch():
        for _ in loader._load(next(epochs), steps):
            pass

    with our_loader(name, dataset, batch_size, "cpu") as loader:
        if "GPU" in way:
            loader._croppers = None
        one_epoch()
        measure_with_cpu_time(
            one_epoch,
            subject=f"JPEGs to uint8 crops, the host's part, {default_workers()} workers",
            implementation=f"{way} (--max-side {MAX_SIDE})" if name == "ffcv" else way,
            items=steps.size,
            min_rounds=3,
            peer=name == "folder",
            note=originals[1],
        )


@pytest.mark.parametrize("kind", KINDS)
@pytest.mark.parametrize("name", ["folder", "resident"])
def test_kinds_of_view(measure_with_cpu_time, device, originals, photos, batch_size, name, kind):
    """What depth and shape cost. All decode the same JPEGs, and make views of the same area."""
    changes, deep = KINDS[kind]
    dataset, epochs = open_dataset(photos), count()
    if deep:
        dataset = dataset.with_format(PixelFormat(range=((0, 65535),) * 3, keeps_depth=True))

    def one_epoch():
        for _ in loader.epoch(next(epochs)):
            pass

    views = [replace(view, **changes) for view in VIEWS]
    with our_loader(name, dataset, batch_size, device, views) as loader:
        one_epoch()
        measure_with_cpu_time(
            one_epoch,
            subject=f"{name} by the kind of its two views, {default_workers()} workers",
            implementation=kind,
            items=len(dataset.train),
            min_rounds=2,
            peer=kind == "224×224",
            note=originals[1],
        )


@pytest.fixture(scope="module")
def large_photos(originals, tmp_path_factory):
    root, distinct = tmp_path_factory.mktemp("large_photos"), 4
    (root / "class").mkdir()
    for number, data in enumerate(mosaics(originals[0], distinct)):
        (root / f"class/{number}.jpg").write_bytes(data)
    for number in range(distinct, 24 * default_workers()):
        os.link(root / f"class/{number % distinct}.jpg", root / f"class/{number}.jpg")
    return root


@pytest.mark.parametrize(
    "name",
    [
        "auto",
        "auto, with no memory to keep them",
        "torchvision-tensor",
        pytest.param("torchvision-pillow", marks=pytest.mark.full),
    ],
)
def test_large_photos(measure_with_cpu_time, device, originals, large_photos, name):
    """Each round starts a new loader, so it pays for its workers and for the first decode."""
    files, batch_size = list(large_photos.glob("*/*")), 4 * default_workers()

    def three_epochs():
        if name in PEERS:
            loader = TorchvisionLoader(large_photos, batch_size, device, **PEERS[name])
        else:
            options = {} if name == "auto" else {"cache_bytes": 0}
            loader = our_loader("auto", open_dataset(large_photos), batch_size, device, **options)
        with closing(loader):
            for epoch in range(3):
                for _ in loader.epoch(epoch):
                    pass

    size = f"{np.mean([file.stat().st_size for file in files]) / 1e6:.1f} MB a file"
    measure_with_cpu_time(
        three_epochs,
        subject=f"12-megapixel JPEGs to two views, three epochs, {default_workers()} workers",
        implementation=name,
        items=3 * len(files),
        min_rounds=3 if name == "auto" else 2,
        peer=name in PEERS,
        note="; ".join(filter(None, [size, originals[1]])),
    )


@pytest.mark.parametrize("way", ["feeder", "no feeder"])
@pytest.mark.parametrize(
    "name",
    [
        "resident",
        "folder",
        pytest.param("dali", marks=pytest.mark.full),
        pytest.param("ffcv", marks=pytest.mark.full),
    ],
)
def test_training_thread(measure_once_warm, tmp_path, monkeypatch, name, way):
    """What a GPU's training thread spends on a batch, when a step is long enough to load one.

    The kernels and CUDA's calls do nothing here, and a plain copy stands for that to pinned memory.
    """
    require(name)
    rounds, batch_size = 9, 256
    first = write_picture(tmp_path / "images/0.jpg", size=(32, 32))
    for number in range(1, (rounds + 4) * batch_size):
        os.link(first, first.with_stem(str(number)))
    dataset = open_dataset(first.parent)
    dataset = packed(dataset, tmp_path / "packed") if name == "ffcv" else dataset
    monkeypatch.setattr(torch_views, "render", lambda *_: None)
    monkeypatch.setattr(folder, "to_device", lambda tensor, _: tensor.clone())

    def step():
        """Lasts until the loader has nothing left to do."""
        before = -1
        while (now := tree_seconds()) > before + 0.015:
            before = now
            time.sleep(0.1)

    with our_loader(name, dataset, batch_size, "cpu", kernels="torch") as loader:
        if name == "ffcv":
            loader._croppers = None
        if way == "feeder":
            give_feeder(loader, monkeypatch)
        # The batches are kept, since a GPU's are freed at no cost and these are unmapped.
        batches = [next(upcoming := loader.epoch(0))]
        measure_once_warm(
            lambda: batches.append(next(upcoming)),
            subject=f"the training thread's time in {name}, 256 × two views, GPU stubbed",
            implementation=way,
            items=1,
            unit="batches",
            min_rounds=rounds,
            setup=step,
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
