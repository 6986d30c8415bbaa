"""CIFAR's own files, written from real CIFAR images."""

import hashlib
import pickle
import shutil

import numpy as np
import pytest
from PIL import Image
from torchvision.datasets import CIFAR10

from dcfast_loaders import DataError, open_dataset, open_images
from support.pictures import build, class_names, level_gap


@pytest.fixture(scope="module")
def source(cifar10_subset):
    """Sixty images as the makers' rows of planes, with their labels and the class names."""
    folders = sorted((cifar10_subset / "val").iterdir())
    paths = [path for folder in folders for path in sorted(folder.iterdir())[:6]]
    planes = np.stack([np.asarray(Image.open(path)).transpose(2, 0, 1) for path in paths])
    return planes.reshape(60, -1), np.arange(60) // 6, [folder.name for folder in folders]


def write_edition(root, source, classes, pickled):
    rows, labels, names = source
    names = names + [f"other{n}" for n in range(classes - 10)]
    files = {"train": slice(0, 50), "test": slice(50, 60)}
    if classes == 10:
        files = {f"data_batch_{n + 1}": slice(10 * n, 10 * n + 10) for n in range(5)}
        files["test_batch"] = slice(50, 60)
    root.mkdir()
    fine = "" if classes == 10 else "fine_"
    for name, part in files.items():
        if pickled:
            batch = {"data": rows[part], f"{fine}labels": labels[part].tolist()}
            (root / name).write_bytes(pickle.dumps(batch))
        else:
            heads = [labels[part]] if classes == 10 else [labels[part] // 5, labels[part]]
            np.column_stack([*heads, rows[part]]).astype(np.uint8).tofile(root / f"{name}.bin")
    if pickled:
        meta = root / ("batches.meta" if classes == 10 else "meta")
        meta.write_bytes(pickle.dumps({f"{fine}label_names": names}))
    else:
        meta = root / ("batches.meta.txt" if classes == 10 else "fine_label_names.txt")
        meta.write_text("\n".join(names) + "\n\n")
    return root


@pytest.mark.parametrize("pickled", [False, True])
@pytest.mark.parametrize("classes", [10, 100])
def test_each_edition_gives_the_images_and_labels(source, tmp_path, monkeypatch, classes, pickled):
    folder = write_edition(tmp_path / "cifar-edition", source, classes, pickled)
    sums = [[path.name, hashlib.md5(path.read_bytes()).hexdigest()] for path in folder.iterdir()]
    monkeypatch.setattr(CIFAR10, "train_list", sums)
    archive = shutil.make_archive(tmp_path / "download", "gztar", tmp_path, folder.name)
    rows, labels, names = source
    for root in (folder, tmp_path, archive):
        dataset = open_dataset(root)
        assert (len(dataset.train), len(dataset.val), len(dataset.classes)) == (50, 10, classes)
        found = class_names(dataset, dataset.train) + class_names(dataset, dataset.val)
        assert found == [names[label] for label in labels]
        images = open_images(root)
        assert np.array_equal([images.read(i).flatten().numpy() for i in range(60)], rows)
    with build("auto", dataset.train) as resident, build("folder", dataset.train) as streamed:
        assert level_gap(next(resident.epoch(0)), next(streamed.epoch(0))) < 1


def test_another_pickle_is_never_opened(tmp_path, monkeypatch):
    (tmp_path / "data_batch_1").write_bytes(pickle.dumps({}))
    monkeypatch.setattr(pickle, "loads", lambda *_, **__: pytest.fail("it was unpickled"))
    with pytest.raises(DataError, match="published checksum"):
        open_dataset(tmp_path)


def test_an_incomplete_download_is_named(source, tmp_path, caplog):
    folder = write_edition(tmp_path / "cifar", source, 10, pickled=False)
    (folder / "data_batch_3.bin").unlink()
    assert len(open_dataset(folder).train) == 40
    assert "lacks data_batch_3.bin" in caplog.text
    (folder / "data_batch_2.bin").write_bytes(bytes(5000))
    with pytest.raises(DataError, match=r"data_batch_2\.bin is not a whole"):
        open_dataset(folder)
