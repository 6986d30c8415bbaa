import logging
import sys
from types import SimpleNamespace

import numpy as np
import psutil
import pytest
import tifffile

from dcfast_loaders import (
    DataError,
    ViewSpec,
    open_dataset,
    pack,
    plain_batches,
)
from dcfast_loaders.dataset import memory
from dcfast_loaders.dataset.stores import FileStore
from dcfast_loaders.loading import choose
from dcfast_loaders.system import extras
from support.pictures import IN_LEVELS, build, need, split_for, write_picture


def test_auto_says_what_it_chose_and_why(hundred, tmp_path, caplog):
    caplog.set_level(logging.INFO)
    write_picture(tmp_path / "large.jpg", size=(300, 200))
    for root, expected in [(hundred, "resident"), (tmp_path, "folder")]:
        with build("auto", open_dataset(root).train, batch_size=1) as loader:
            assert loader.name == expected
        assert f"Using the {expected} loader: the images are" in caplog.text
    with build("auto", split_for("ffcv", tmp_path), batch_size=1) as loader:
        assert loader.name == "folder"


@pytest.mark.parametrize(
    ("data", "size", "installed", "options", "expected"),
    [
        ("a.jpg", (300, 200), "dali ffcv", {}, "dali"),
        ("a.jpg", (300, 200), "ffcv", {}, "folder"),
        ("a.png", (300, 200), "dali ffcv", {}, "folder"),
        ("a.jpg", (2000, 1500), "dali ffcv", {}, "folder"),
        ("pack of a.jpg", (300, 200), "dali ffcv", {}, "ffcv"),
        ("pack of a.jpg", (300, 200), "dali ffcv", {"workers": 2}, "dali"),
        ("pack of a.jpg", (300, 200), "ffcv", {"workers": 2}, "ffcv"),
        ("pack of a.png", (300, 200), "dali ffcv", {"workers": 2}, "ffcv"),
        ("pack of a.jpg", (300, 200), "ffcv", {"kernels": "torch"}, "folder"),
        ("pack of a.jpg", (1200, 900), "dali ffcv", {}, "dali"),
    ],
)
def test_auto_on_a_gpu(tmp_path, monkeypatch, data, size, installed, options, expected):
    dataset = open_dataset(write_picture(tmp_path / "data" / data[-5:], size=size).parent)
    if data.startswith("pack"):
        pack(dataset, tmp_path / "packed", workers=0)
        dataset = open_dataset(tmp_path / "packed")
    monkeypatch.setattr(extras, "is_installed", installed.split().__contains__)
    monkeypatch.setattr(choose, "triton_obstacle", lambda device: None)
    monkeypatch.setattr(choose, "_backend", lambda name, job: lambda job: name)
    options = {"batch_size": 1, "device": "cuda:0", "workers": 16} | options
    assert build("auto", dataset.train, **options) == expected


def test_too_few_images_name_the_path_the_count_and_the_batch(hundred):
    with pytest.raises(DataError, match=rf"{hundred} holds 10 images.* 256"):
        build("auto", open_dataset(hundred).train.subset(range(10)), batch_size=256)


@pytest.mark.parametrize(
    ("name", "module", "command"),
    [
        ("dali", "nvidia.dali", "pip install nvidia-dali-cuda1"),
        ("ffcv", "ffcv", "pip install ffcv"),
    ],
)
def test_a_missing_extra_gets_its_command(hundred, monkeypatch, name, module, command):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(DataError, match=command):
        build(name, open_dataset(hundred).train)


def test_a_loader_that_cannot_read_the_data_says_what_to_do(hundred):
    need("ffcv")
    with pytest.raises(DataError, match="dcfast pack"):
        build("ffcv", open_dataset(hundred).train)


@pytest.mark.parametrize(("bands", "dtype"), [(13, np.uint8), (5, np.uint16), (3, np.uint16)])
def test_other_bands_and_depths_go_through_two_loaders_and_the_rest_say_so(tmp_path, bands, dtype):
    for number in range(2):
        levels = np.random.RandomState(number).randint(0, 250, (150, 150, bands)).astype(dtype)
        kind = "rgb" if bands == 3 else "minisblack"
        tifffile.imwrite(
            tmp_path / f"{number}.tif", levels, photometric=kind, planarconfig="contig"
        )
    dataset = open_dataset(tmp_path)
    whole = [ViewSpec(150, crop_scale=(1, 1), flip=0, jitter=0, gray=0)]
    options = {"batch_size": 2, "mean": (0,) * bands, "std": (1 / 255,) * bands}
    for name, chosen in [("auto", "folder"), ("resident", "resident")]:
        with build(name, dataset.train, whole, **options) as loader:
            (batch,) = loader.epoch(0)
        assert loader.name == chosen
        for view, index in zip(batch.views[0], batch.indices.tolist(), strict=True):
            image = dataset.train.read(index)
            levels = image.float() if dtype == np.uint8 else 255 * image
            assert (view - levels).abs().max() < 1e-3
    for name in ("dali", "ffcv") if bands != 3 else ("ffcv",):
        with pytest.raises(DataError, match=f"{name} loader takes only 8-bit RGB"):
            build(name, dataset.train, **options)
    with pytest.raises(DataError, match="each needs a mean"):
        build("folder", dataset.train, **options | {"mean": (0, 0)})
    with pytest.raises(DataError, match="A pack holds only 8-bit RGB"):
        pack(dataset, tmp_path / "packed")
    assert not (tmp_path / "packed").exists()


def test_other_requests_that_cannot_be_met(hundred, monkeypatch):
    split = open_dataset(hundred).train
    with pytest.raises(DataError, match="no loader 'fast'"):
        build("fast", split)
    with pytest.raises(DataError, match="11 ranks"):
        build("folder", split, world_size=11)
    with pytest.raises(DataError, match="blur_sigma"):
        ViewSpec(32, blur_sigma=(1, 9))
    monkeypatch.setattr(memory, "mean_pixels", lambda split: 1e12)
    with pytest.raises(DataError, match="has room for"):
        build("resident", split)


@pytest.fixture
def decoded(monkeypatch):
    """The names of the files that this process decodes."""
    names = []

    def spy_on(real):
        return lambda store, row, *rest: names.append(store.names[row]) or real(store, row, *rest)

    for method in ("pixels", "reduced"):
        monkeypatch.setattr(FileStore, method, spy_on(getattr(FileStore, method)))
    return names


def test_a_small_split_is_decoded_once(hundred, decoded):
    split = open_dataset(hundred).train
    for part in (split.subset(range(20)), split, split):
        build("resident", part).close()
        list(plain_batches(part, size=8, batch_size=32, device="cpu", **IN_LEVELS))
    assert sorted(decoded) == list(split.names)


def test_skipped_steps_are_not_read(hundred, decoded):
    split = open_dataset(hundred).train
    with build("folder", split, workers=0) as loader:
        (batch,) = loader.epoch(0, 9)
    assert decoded == [split.names[index] for index in batch.indices]


def test_a_few_large_photos_among_thumbnails_count_towards_the_limit(tmp_path, monkeypatch):
    thumbnail = write_picture(tmp_path / "000.png", size=(8, 8))
    for number in range(1, 300):
        (tmp_path / f"{number:03}.png").write_bytes(thumbnail.read_bytes())
    monkeypatch.setattr(memory, "SMALL_SPLIT_BYTES", 300_000)
    assert memory.is_small(open_dataset(tmp_path).train)
    write_picture(tmp_path / "001.png", size=(400, 300))
    split = open_dataset(tmp_path).train
    assert set(split.probe(split.store.extent)) == {(8, 8)}
    with build("auto", split, workers=0) as loader:
        assert loader.name == "folder"
    monkeypatch.setattr(psutil, "virtual_memory", lambda: SimpleNamespace(available=900_000))
    with pytest.raises(DataError, match="has room for"):
        build("resident", split)
