"""One set of samples, written in each way that people hold data."""

import csv
import io
import json
from collections import Counter
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from PIL import Image

from support.shards import write_members, write_table


class Row(NamedTuple):
    number: int
    """What its image shows, which is how it is known again."""
    name: str
    label: object = None
    split: str = "train"


def picture(number):
    """Bytes that no version of an image library can change."""
    return b"P6 2 2 255 " + bytes([number, 7, 9] * 4)


def write_files(root, files):
    """`files` maps a path to its text, its bytes, or the number of its picture."""
    for name, content in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        content = picture(content) if isinstance(content, int) else content
        (root / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return root


def array_bytes(values):
    np.save(file := io.BytesIO(), values)
    return file.getvalue()


def understood(data):
    """The classes, and each split as the count of each pair of a picture's number and a class."""

    def pairs(split):
        labels = [-1] * len(split) if split.labels is None else split.labels
        numbers = (int(split.store.raster(row).values[0, 0, 0]) for row in split.rows.tolist())
        classes = (data.classes[label] if label >= 0 else None for label in labels)
        return Counter(zip(numbers, classes, strict=True))

    return data.classes, pairs(data.train), pairs(data.val) if data.val else Counter()


def as_folder(root, rows):
    def path(row):
        folder = "unlabeled" if row.label is None else row.label
        return f"{row.split}/{folder}/{row.name}"

    return write_files(root, {path(row): row.number for row in rows})


def as_csv(root, rows, label="label", split="split"):
    write_files(root, {row.name: row.number for row in rows})
    with (root / "list.csv").open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("path", label, split), *(row[1:] for row in rows)])
    return root / "list.csv"


def as_table_in_folder(root, rows, label="label", split="split"):
    return as_csv(root, rows, label, split).parent


def _columns(rows, label, split):
    images = [{"bytes": picture(row.number), "path": row.name} for row in rows]
    return {"image": images, label: [r.label for r in rows], split: [r.split for r in rows]}


def as_parquet(root, rows, label="label", split="split"):
    return write_table(root / "all.parquet", _columns(rows, label, split)).parent


def write_arrow(path, table):
    path.parent.mkdir(parents=True, exist_ok=True)
    with pa.ipc.new_stream(path, table.schema) as writer:
        writer.write_table(table, max_chunksize=3)
    return path


def as_saved_to_disk(root, rows):
    splits = sorted({row.split for row in rows})
    for split in splits:
        table = pa.table(_columns([row for row in rows if row.split == split], "label", "split"))
        write_arrow(root / split / "data-00000-of-00001.arrow", table.drop_columns("split"))
        write_files(root / split, {"state.json": "{}", "dataset_info.json": "{}"})
    return write_files(root, {"dataset_dict.json": json.dumps({"splits": splits})})


def as_tar(root, rows, label="label", split="split"):
    for shard in range(2):
        members = []
        for row in rows[shard::2]:
            note = json.dumps({label: row.label, split: row.split}).encode()
            members += [(row.name, picture(row.number)), (f"{row.name[:-4]}.json", note)]
        write_members(root / f"{shard:03}.tar", members)
    return root


def as_tar_for_each_split(root, rows):
    for split in {row.split for row in rows}:
        members = []
        for row in (row for row in rows if row.split == split):
            members.append((row.name, picture(row.number)))
            if row.label is not None:
                members.append((f"{row.name[:-4]}.cls", str(row.label).encode()))
        write_members(root / f"{split}-000.tar", members)
    return root


def as_datasets(root, rows):
    write_files(root, {row.name: row.number for row in rows})
    splits = dict.fromkeys(row.split for row in rows)
    return {s: [(root / row.name, row.label) for row in rows if row.split == s] for s in splits}


def as_dataset_of_dicts(_, rows, label="label", split="split"):
    def image(row):
        return Image.open(io.BytesIO(picture(row.number)))

    return [{"image": image(row), label: row.label, split: row.split} for row in rows]
