"""Images as Hugging Face's Parquet files and as WebDataset's tar files."""

import io
import json
import tarfile
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from PIL import Image


class Sample(NamedTuple):
    name: str
    data: bytes
    label: int


def jpeg(seed, size=(24, 20)):
    corners = np.random.RandomState(seed).randint(0, 256, (3, 3, 3), np.uint8)
    Image.fromarray(corners).resize(size).save(content := io.BytesIO(), "JPEG")
    return content.getvalue()


def samples(numbers, classes=2):
    return [Sample(f"{number}.jpg", jpeg(number), number % classes) for number in numbers]


def write_table(path, columns, features=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    about = features and {"huggingface": json.dumps({"info": {"features": features}})}
    pq.write_table(pa.table(columns, metadata=about), path, **{"row_group_size": 5} | options)
    return path


def class_label(names):
    return {"_type": "ClassLabel", "names": list(names)}


def write_parquet(path, rows, classes=("cat", "dog"), **options):
    columns = {
        "image": [{"bytes": row.data, "path": row.name} for row in rows],
        "label": [row.label for row in rows],
    }
    features = {"image": {"_type": "Image"}, "label": class_label(classes)}
    return write_table(path, columns, features, **options)


def write_members(path, members):
    """The suffix chooses the compression."""
    path.parent.mkdir(parents=True, exist_ok=True)
    kind = "" if path.suffix in (".tar", ".zst") else path.suffix[1:].replace("tgz", "gz")
    with tarfile.open(path, f"w:{kind}") as shard:
        for name, data in members:
            member = tarfile.TarInfo(name)
            member.size = len(data)
            shard.addfile(member, io.BytesIO(data))
    if path.suffix == ".zst":
        path.write_bytes(pa.compress(path.read_bytes(), "zstd", asbytes=True))
    return path


def write_tar(path, rows):
    def members():
        for name, data, label in rows:
            key = name.rpartition(".")[0]
            yield f"{key}.cls", b"%d" % label
            yield name, data
            yield f"{key}.json", json.dumps({"label": label, "filename": name}).encode()

    return write_members(path, members())


def write_shards(root, suffix, splits, count=2, classes=("cat", "dog"), prefix="pets"):
    """Deal each split out to `count` shards, named as on the hub. Return their paths."""
    paths, info = [], {}
    for split, rows in splits.items():
        parts = [rows[number::count] for number in range(count)]
        if suffix == ".parquet":
            names = [f"data/{split}-{n:05}-of-{count:05}.parquet" for n in range(count)]
        else:
            names = [f"{prefix}-{split}-{n:04}{suffix}" for n in range(count)]
            lengths = list(map(len, parts))
            info[split] = {"name": split, "filenames": names, "shard_lengths": lengths}
        for name, part in zip(names, parts, strict=True):
            paths.append(
                write_tar(root / name, part) if info else write_parquet(root / name, part, classes)
            )
    if info:
        (root / "_info.json").write_text(json.dumps({"name": prefix, "splits": info}))
    return paths


def write_folder(root, splits, classes=("cat", "dog")):
    for split, rows in splits.items():
        for name, data, label in rows:
            (folder := root / split / classes[label]).mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
    return root


def write_imagenet(root, layout, synsets, per_class=2):
    """A few images of these synsets, as a folder or in one of ImageNet's two hub layouts."""
    from timm.data import ImageNetInfo

    every, splits = ImageNetInfo().label_names(), {"train": [], "validation": []}
    for label, synset in sorted((every.index(synset), synset) for synset in synsets):
        end = f"_{synset}" if layout == "parquet" else ""
        stems = [("train", f"{synset}_{10**n}") for n in range(per_class)]
        for n, (split, stem) in enumerate([*stems, ("validation", f"ILSVRC2012_val_{label:08}")]):
            name = f"{stem}{end}.{'jpg' if layout == 'tar' else 'JPEG'}"
            splits[split].insert(0, Sample(name, jpeg(100 * label + n), label))
    if layout == "folder":
        return write_folder(root, splits, every)
    words = ImageNetInfo().label_descriptions()
    if layout == "parquet":
        splits["test"] = [Sample(f"ILSVRC2012_test_{n:08}.JPEG", jpeg(7), -1) for n in range(2)]
    write_shards(root, f".{layout}", splits, classes=words, prefix="imagenet1k")
    return root
