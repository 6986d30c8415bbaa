"""Data that today's rules read otherwise than e2b200c did, as its stopped runs must still get it.

Each digest is what `digest_of` gave under that release's own code.
"""

import hashlib
import json
from pathlib import Path

import numpy as np
import pytest
from PIL import Image
from torch.utils.data import Subset
from torchvision.datasets import ImageFolder

from dcfast_loaders import DataError, open_dataset, wrap_dataset
from support import holders
from support.holders import Row, array_bytes, picture, write_files
from support.shards import write_members

ROWS = [Row(n, f"{n}.ppm", "ab"[n % 2], "test" if n >= 6 else "train") for n in range(8)]
MASK = Row(99, "0_mask.ppm", "a")
BY_CLASS = {f"images/{row.label}/{row.name}": row.number for row in ROWS}
ARRAY = array_bytes(np.zeros((4, 4), np.uint8))


def relabelled(*labels):
    return [row._replace(label=labels[row.number % len(labels)], split="train") for row in ROWS]


def in_split_folders(prefix):
    return [row._replace(name=f"{prefix}{row.split}/{row.name}", split=None) for row in ROWS]


def short_names(root):
    for name, rows in (("tr", ROWS[:6]), ("te", ROWS[6:])):
        holders.as_parquet(root, [row._replace(split=None) for row in rows])
        (root / "all.parquet").rename(root / f"{name}.parquet")
    return root


def deep_folder(root):
    for row in ROWS:
        (root / row.label).mkdir(exist_ok=True)
        values = np.full((2, 2), 250 + row.number, np.uint16)
        Image.fromarray(values).save(root / row.label / f"{row.number}.png")
    return ImageFolder(root)


def subset(root):
    holders.as_folder(root, ROWS)
    return {
        "train": Subset(ImageFolder(root / "train"), range(6)),
        "val": ImageFolder(root / "test"),
    }


def parts(root, table, text):
    return write_files(
        root, {f"part{r.number // 4}/{r.name}": r.number for r in ROWS} | {table: text}
    )


CASES = {
    "arrays in a folder": lambda root: write_files(root, BY_CLASS | {"images/a/9.npy": ARRAY}),
    "arrays in a list": lambda root: (
        write_files(root, BY_CLASS | {"9.npy": ARRAY, "l.txt": "\n".join([*BY_CLASS, "9.npy"])})
        / "l.txt"
    ),
    "arrays in a tar": lambda root: write_members(
        root / "000.tar", [("1.ppm", picture(1)), ("2.npy", ARRAY), ("3.ppm", picture(3))]
    ),
    "split lists apart": lambda root: write_files(
        root, BY_CLASS | {"meta/test.txt": "a/0\nb/1\n", "meta/train.txt": "a/2\nb/3\n"}
    ),
    "a table with no label column": lambda root: parts(root, "labels.csv", "image,dx\n0,x\n1,y\n"),
    "a table in JSON": lambda root: parts(
        root, "labels.json", json.dumps({"0.ppm": 1, "1.ppm": 2})
    ),
    "classes that are numbers": lambda root: holders.as_folder(root, relabelled(2, 10)),
    "a mask in a list": lambda root: holders.as_csv(root, [*ROWS, MASK]),
    "split folders in a list": lambda root: holders.as_csv(root, in_split_folders("")),
    "a column cls in a list": lambda root: holders.as_csv(root, ROWS, label="cls"),
    "unlabelled rows in a list": lambda root: holders.as_csv(
        root, [MASK._replace(name="9.ppm", split="unlabeled"), *ROWS]
    ),
    "a column subset in Parquet": lambda root: holders.as_parquet(root, ROWS, split="subset"),
    "a column fold in a tar": lambda root: holders.as_tar(root, ROWS, split="fold"),
    "an unknown split in Parquet": lambda root: holders.as_parquet(
        root, [*ROWS, Row(9, "9.ppm", "a", "query")]
    ),
    "fractions in Parquet": lambda root: holders.as_parquet(root, relabelled(0.5, 1.0, 2.0)),
    "short names of shards": short_names,
    "a mask in a tar": lambda root: holders.as_tar_for_each_split(root, [*ROWS, MASK]),
    "split folders in a tar": lambda root: holders.as_tar(root, in_split_folders("seg_")),
    "a class that only validation has": lambda root: holders.as_tar(
        root, [*relabelled(2, 10), Row(9, "9.ppm", 5, "val")]
    ),
    "dim deep arrays": lambda _: [np.full((2, 2), 100 * n, np.uint16) for n in range(8)],
    "an ImageFolder of 16 bits": deep_folder,
    "a Subset": subset,
}
DIGESTS = {
    "arrays in a folder": "f4df44a777bc",
    "arrays in a list": "c62c0704d3f4",
    "arrays in a tar": "1373a2b7178a",
    "split lists apart": "f4df44a777bc",
    "a table with no label column": "aa2a7ecd751c",
    "a table in JSON": "aa2a7ecd751c",
    "classes that are numbers": "4f094defac24",
    "a mask in a list": "d9974ce83efe",
    "split folders in a list": "b8a73b2cebfe",
    "a column cls in a list": "b19af6e90ef1",
    "unlabelled rows in a list": "c457955638f6",
    "a column subset in Parquet": "f4df44a777bc",
    "a column fold in a tar": "f4df44a777bc",
    "an unknown split in Parquet": "4e05ea15e345",
    "fractions in Parquet": "6b68884893c3",
    "short names of shards": "f4df44a777bc",
    "a mask in a tar": "8f94447ff634",
    "split folders in a tar": "2d4b195bc73e",
    "a class that only validation has": "ede1c763be98",
    "dim deep arrays": "5b04404c3a49",
    "an ImageFolder of 16 bits": "20f902b13a35",
    "a Subset": "89869f3e19b4",
}


def digest_of(held, **options):
    """Of all that a run is bound to."""
    data = (open_dataset if isinstance(held, Path) else wrap_dataset)(held, **options)
    splits = [split for split in (data.train, data.val) if split]
    labels = [None if split.labels is None else split.labels.tolist() for split in splits]
    bound = [split.fingerprint for split in splits], labels, data.classes
    return hashlib.sha256(repr(bound).encode()).hexdigest()[:12]


@pytest.mark.parametrize("case", CASES)
def test_a_stopped_run_gets_the_samples_and_labels_that_it_had(tmp_path, case):
    held = CASES[case](tmp_path)
    assert digest_of(held, revision=2) == DIGESTS[case]
    try:
        today = digest_of(held)
    except DataError:
        today = None
    assert today != DIGESTS[case]


def test_a_run_of_format_1_goes_on_without_the_kinds_of_file_that_came_later(tmp_path):
    scan = bytes(128) + b"DICM"
    write_files(
        tmp_path, BY_CLASS | dict.fromkeys(["a.heic", "images/a/b.dcm", "images/IM1"], scan)
    )
    names = open_dataset(tmp_path, revision=1).train.names.relative()
    assert names == sorted(BY_CLASS)
