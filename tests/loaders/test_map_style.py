"""A program's own data sets mean what their items give."""

import random

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import ConcatDataset, Subset, random_split
from torchvision.datasets import ImageFolder
from torchvision.transforms import v2

from dcfast_loaders import DataError, open_dataset, wrap_dataset
from support.holders import understood, write_files
from support.pictures import write_pictures

CLASSES = ("cat", "dog", "eel", "fox")
TO_FLOATS = v2.Compose([v2.ToImage(), v2.ToDtype(torch.float32, scale=True)])


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    names = {f"{'train' if n < 12 else 'val'}/{CLASSES[n % 4]}/{n}.ppm": n for n in range(16)}
    return write_files(tmp_path_factory.mktemp("map_style"), names)


class Wrapper:
    def __init__(self, items):
        self.items = items

    def __len__(self):
        return len(self.items)

    def __getitem__(self, row):
        image, label = self.items[row]
        return image, torch.tensor(label)


def shuffled(folder):
    random.Random(0).shuffle(folder.samples)
    return folder


@pytest.mark.parametrize(
    "change",
    [
        lambda folder: Subset(folder, range(11, -1, -1)),
        lambda folder: ConcatDataset(
            random_split(folder, [5, 7], torch.Generator().manual_seed(0))
        ),
        shuffled,
        Wrapper,
        lambda folder: ImageFolder(folder.root, target_transform=torch.tensor),
    ],
    ids=["subset", "concatenated", "shuffled", "wrapper", "labels as tensors"],
)
def test_the_labels_are_those_that_the_items_give(root, change):
    data = wrap_dataset(
        {"train": change(ImageFolder(root / "train")), "val": ImageFolder(root / "val")}
    )
    assert understood(data) == understood(open_dataset(root))


def test_a_removed_sample_shifts_no_label(root):
    folder = ImageFolder(root / "train")
    del folder.samples[3]
    train = understood(wrap_dataset(folder))[1]
    assert len(train) == 11
    assert all(label == CLASSES[number % 4] for number, label in train)


def test_labels_that_were_mapped_do_not_take_the_old_names(root):
    folder = ImageFolder(root / "train", target_transform=lambda label: label // 2)
    classes, train, _ = understood(wrap_dataset(folder))
    assert (classes, set(train)) == (("0", "1"), {(n, str(n % 4 // 2)) for n in range(12)})


def test_a_file_that_cannot_be_read_keeps_its_place_and_its_label(tmp_path):
    write_files(tmp_path, {"a/0.ppm": 0, "a/1.ppm": b"", "b/2.ppm": 2})
    assert wrap_dataset(ImageFolder(tmp_path)).train.labels.tolist() == [0, 0, 1]


@pytest.mark.parametrize(
    "image",
    [
        lambda n: np.full((4, 4), n, np.uint16),
        lambda n: np.full((4, 4, 3), n / 10**4, np.float32),
        lambda n: Image.fromarray(np.full((4, 4), n, np.uint16)),
    ],
)
def test_dim_deep_images_are_hashed_by_their_own_values(image):
    assert len(np.unique(wrap_dataset(list(map(image, range(16)))).train.hashes)) == 16


@pytest.mark.parametrize("transform", [None, TO_FLOATS])
def test_an_image_folder_of_16_bit_png_gives_what_the_folder_gives(tmp_path, transform):
    for n in range(4):
        values = np.random.RandomState(n).randint(300, 4000, (8, 8)).astype(np.uint16)
        (tmp_path / "ab"[n // 2]).mkdir(exist_ok=True)
        Image.fromarray(values).save(tmp_path / f"{'ab'[n // 2]}/{n}.png")
    ours = wrap_dataset(Subset(ImageFolder(tmp_path, transform), range(4))).train
    folder = open_dataset(tmp_path).train
    assert all(ours.read(n).equal(folder.read(n)) for n in range(4))
    assert len(ours.read(0).unique()) > 50
    with pytest.raises(DataError, match=r"from 0 to 65535.*from 0 to 255"):
        wrap_dataset(ImageFolder(tmp_path, v2.Resize(4))).train.read(0)


@pytest.mark.parametrize("chance", [0.5, 0.02])
def test_a_random_flip_is_always_refused(tmp_path, chance):
    write_pictures(tmp_path, ["a/0.png", "b/1.png"])
    for seed in range(10):
        torch.manual_seed(seed)
        with pytest.raises(DataError, match="another image at each reading"):
            wrap_dataset(ImageFolder(tmp_path, v2.RandomHorizontalFlip(chance))).train.fingerprint  # noqa: B018


def test_several_labels_for_an_item_are_refused():
    with pytest.raises(DataError, match="a number or a name"):
        wrap_dataset([(np.zeros((4, 4), np.uint8), torch.tensor([0, 1]))])


def test_a_class_that_a_training_subset_lacks_is_still_a_class(root):
    folder = ImageFolder(root / "train")
    data = wrap_dataset({"train": Subset(folder, range(9)), "val": Subset(folder, range(9, 12))})
    assert (data.classes, data.val.labels.tolist()) == (CLASSES, [3, 3, 3])


def test_an_unlabelled_folder_is_no_class_in_an_image_folder_either(tmp_path):
    write_files(tmp_path, {f"{name}/{n}.ppm": n for n, name in enumerate([*"aabb", "unlabeled"])})
    assert understood(wrap_dataset(ImageFolder(tmp_path))) == understood(open_dataset(tmp_path))
