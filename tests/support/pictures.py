"""Small image sets, and any of the four loaders over one."""

import os
import tempfile
from pathlib import Path

import numpy as np
from PIL import Image, ImageDraw

from dcfast_loaders import ViewSpec, make_loader, open_dataset, pack
from dcfast_loaders.system import extras
from support.needs import give_up

LOADERS = ["resident", "folder", "dali", "ffcv"]
IN_LEVELS = {"mean": (0.0,) * 3, "std": (1 / 255,) * 3}
VIEWS = (ViewSpec(16, blur=0.5), ViewSpec(12, solarize=0.5, interpolation="bilinear"))


def write_picture(path, seed=0, size=(24, 20)):
    """Smooth colours that differ with the seed, in the format that the suffix names."""
    path.parent.mkdir(parents=True, exist_ok=True)
    corners = np.random.RandomState(seed).randint(0, 256, (3, 3, 3), np.uint8)
    Image.fromarray(corners).resize(size).save(path)
    return path


def write_pictures(root, names):
    for seed, name in enumerate(names):
        write_picture(root / name, seed, (24 + seed % 5, 20 + seed % 3))
    return root


def write_photos(root, count):
    """JPEGs of ImageNet's usual sizes in two classes, with sharp edges and detail at each scale."""
    random = np.random.RandomState(0)
    for number in range(count):
        size = [(500, 375), (375, 500), (500, 333)][number % 3]
        picture = Image.fromarray(random.randint(0, 256, (3, 4, 3), np.uint8)).resize(size)
        for corner in random.randint(0, 400, (12, 2)):
            box = [*corner, *(corner + random.randint(20, 150, 2))]
            ImageDraw.Draw(picture).ellipse(box, tuple(random.randint(0, 256, 3)))
        for side in (16, 64, 256):
            grain = Image.fromarray(random.randint(0, 256, (side, side), np.uint8))
            picture = Image.blend(picture, grain.resize(size).convert("RGB"), 0.12)
        (root / f"class{number % 2}").mkdir(parents=True, exist_ok=True)
        picture.save(root / f"class{number % 2}/{number}.jpg", quality=95)
    return root


def need(loader):
    """Skip where an extra is absent, except in CI, which must run them all."""
    if loader in ("dali", "ffcv") and not extras.is_installed(loader):
        give_up(f"{loader} is not installed: {extras.install_command(loader)}")


def split_for(loader, root, format=None):
    """The training split of `root`, packed first if the loader needs that."""
    need(loader)
    dataset = open_dataset(root).with_format(format) if format else open_dataset(root)
    if loader == "ffcv":
        # The tests' private cache is a temporary folder that pytest clears.
        packed = Path(tempfile.mkdtemp(dir=os.environ["DCFAST_CACHE"]))
        pack(dataset, packed, workers=0)
        dataset = open_dataset(packed)
    return dataset.train


def build(loader, split, views=VIEWS, **options):
    defaults = {"batch_size": 10, "seed": 0, "device": "cpu", "workers": 1, **IN_LEVELS}
    return make_loader(loader, split, views, **defaults | options)


def level_gap(first, second):
    """The largest mean difference, in levels, between two batches' views of any one sample."""
    pairs = zip(first.views, second.views, strict=True)
    return max((a.cpu() - b.cpu()).abs().mean((1, 2, 3)).max().item() for a, b in pairs)


def class_names(dataset, split):
    return [dataset.classes[label] for label in split.labels]
