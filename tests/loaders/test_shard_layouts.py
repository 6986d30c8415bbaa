"""Parquet and WebDataset shards mean what a folder of the same images means."""

import io
import json
import logging
import re
import shutil
from pathlib import Path

import numpy as np
import pytest
import tifffile
import torch

from dcfast_loaders import DataError, check_overlap, open_dataset, open_images, pack, plain_batches
from support.pictures import IN_LEVELS, build, class_names, need, write_pictures
from support.shards import (
    Sample,
    class_label,
    jpeg,
    samples,
    write_folder,
    write_imagenet,
    write_members,
    write_parquet,
    write_shards,
    write_table,
    write_tar,
)

SPLITS = {"train": samples(range(12)), "validation": samples(range(12, 16))}
FORMATS = [".parquet", ".tar", ".tar.gz"]
IMAGES = [{"bytes": jpeg(n), "path": None} for n in range(4)]
IMAGENET_100 = Path(__file__).parents[2] / "dcfast/recipes/imagenet100.txt"


def sizes(data):
    return len(data.train), len(data.val or ())


def labels_by_image(data):
    """Each training image's seed, with its class."""
    seeds = {jpeg(seed): seed for seed in range(20)}
    found = (seeds[data.train.store.encoded(row)] for row in data.train.rows)
    names = [data.classes[label] if label >= 0 else None for label in data.train.labels]
    return dict(zip(found, names, strict=True))


@pytest.mark.parametrize("suffix", [*FORMATS, ".tgz", ".tar.bz2", ".tar.xz", ".tar.zst"])
def test_the_splits_and_labels_are_read(tmp_path, suffix):
    write_shards(tmp_path, suffix, SPLITS)
    data = open_dataset(tmp_path)
    classes = ("cat", "dog") if suffix == ".parquet" else ("0", "1")
    assert (sizes(data), data.classes) == ((12, 4), classes)
    assert labels_by_image(data) == {n: classes[n % 2] for n in range(12)}
    assert data.val.labels.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize(("loader", "workers"), [("folder", 2), ("resident", 0), ("dali", 1)])
def test_a_folder_and_shards_give_the_same_batches(tmp_path, loader, workers):
    need(loader)
    # Twelve classes and unpadded names, whose order as text is not their order as numbers.
    classes, rows = [f"class_{letter}" for letter in "abcdefghijkl"], samples(range(130), 12)
    roots = [write_folder(tmp_path / "folder", {"train": rows}, classes)]
    for count, suffix in enumerate(FORMATS, 2):
        shuffled = [rows[n] for n in np.random.RandomState(count).permutation(len(rows))]
        roots.append(tmp_path / f"shards{count}")
        write_shards(roots[-1], suffix, {"train": shuffled}, count, classes)
    splits, epochs = [open_dataset(root).train for root in roots], []
    assert len({split.fingerprint for split in splits}) == 1
    for split in splits:
        with build(loader, split, workers=workers, batch_size=32) as batches:
            # The shards begin in the middle of the epoch, as a resumed run does.
            epoch = batches.epoch(3, 1 if epochs else 0)
            epochs.append([[t.clone() for t in (*b.views, b.indices, b.labels)] for b in epoch])
    for epoch in epochs[1:]:
        torch.testing.assert_close(epoch, epochs[0][1:], rtol=0, atol=0)


@pytest.mark.parametrize("suffix", FORMATS)
def test_deep_images_with_many_bands_are_read_as_from_a_folder(tmp_path, suffix):
    rows = []
    for n in range(4):
        values = np.random.RandomState(n).randint(0, 4096, (20, 24, 5), np.uint16)
        tifffile.imwrite(file := io.BytesIO(), values, photometric="minisblack", planarconfig=1)
        rows.append(Sample(f"{n}.tif", file.getvalue(), n % 2))
    write_shards(tmp_path / "hub", suffix, {"train": rows})
    own = open_dataset(tmp_path / "hub").train
    folder = open_dataset(write_folder(tmp_path / "folder", {"train": rows})).train
    assert (own.channels, own.format) == (5, folder.format)
    assert all(torch.equal(own.read(n), folder.read(n)) for n in range(4))


def test_classes_keep_their_numbers_and_the_order_is_the_folders(tmp_path):
    write_shards(tmp_path / "hub", ".parquet", SPLITS, classes=("dog", "cat"))
    data = open_dataset(tmp_path / "hub")
    folder = open_dataset(write_folder(tmp_path / "folder", SPLITS, ("dog", "cat")))
    assert data.classes == ("dog", "cat")
    assert data.train.fingerprint == folder.train.fingerprint
    assert class_names(data, data.train) == class_names(folder, folder.train)


def test_imagenet_100_is_the_same_in_a_folder_and_both_hub_layouts(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    wanted = re.findall(r"n\d{8}", IMAGENET_100.read_text())
    # The two cranes share a name, and only the second is asked for.
    (listed := tmp_path / "classes.txt").write_text("\n".join([*wanted, "n03126707"]))
    synsets = {*wanted, "n01440764", "n02012849", "n03126707"}
    roots = [write_imagenet(tmp_path / k, k, synsets) for k in ("folder", "parquet", "tar")]
    folder, parquet, tar = (open_dataset(root, classes=listed) for root in roots)
    assert sizes(folder) == (202, 101)
    for hub in (parquet, tar):
        for own, expected in ((hub.train, folder.train), (hub.val, folder.val)):
            assert own.fingerprint == expected.fingerprint
            assert np.array_equal(own.labels, expected.labels)
    assert tar.classes == folder.classes
    assert parquet.classes[folder.classes.index("n01558993")].startswith("robin")
    assert "Left out 2 shards, such as " in caplog.text
    assert "test-00000-of-00002.parquet, because validation is" in caplog.text


def test_timms_numbers_are_synsets_whatever_the_keys(tmp_path):
    write_shards(tmp_path, ".tar", SPLITS, prefix="imagenet1k")
    assert open_dataset(tmp_path).classes == ("n01440764", "n01443537")


def test_a_held_out_split_without_labels_is_neither_scored_nor_trained_on(tmp_path, caplog):
    hidden = [row._replace(label=-1) for row in SPLITS["validation"]]
    write_shards(tmp_path, ".parquet", {"train": SPLITS["train"], "test": hidden})
    assert sizes(open_dataset(tmp_path)) == (12, 0)
    assert "Left out 4 images" in caplog.text


@pytest.mark.parametrize(
    ("columns", "features", "expected"),
    [
        (
            {"img": IMAGES, "coarse_label": [0] * 4, "fine_label": [1, 0, 1, 0]},
            {"coarse_label": class_label("xy"), "fine_label": class_label("ab")},
            ["b", "a", "b", "a"],
        ),
        ({"scan": IMAGES, "kind": [0, 1, 1, -1]}, {"kind": class_label("ab")}, [*"abb", None]),
        ({"mask": IMAGES[::-1], "photo": IMAGES, "label": [*"bab", None]}, None, [*"bab", None]),
        ({"jpg": [i["bytes"] for i in IMAGES], "cls": [7, 10, 7, 7]}, None, ["7", "10", "7", "7"]),
        ({"image": IMAGES, "label": [0.0, 1.0, float("nan"), 1.0]}, None, [*"01", None, "1"]),
    ],
    ids=["cifar100", "only class column", "text beside masks", "plain bytes", "pandas"],
)
def test_other_columns(tmp_path, columns, features, expected):
    path = write_table(tmp_path / "all.parquet", columns, features)
    assert labels_by_image(open_dataset(path)) == dict(enumerate(expected))


@pytest.mark.parametrize(
    ("columns", "features", "message"),
    [
        ({"url": ["a"], "text": ["b"]}, None, "no column of images.*url"),
        ({"sound": IMAGES}, {"sound": {"_type": "Audio"}}, "no column of images"),
        ({"left": IMAGES, "right": IMAGES}, None, "several columns of images"),
        ({"image": IMAGES, "label": [0, 1, 2, 1]}, {"label": class_label("ab")}, "the label 2"),
    ],
)
def test_columns_that_cannot_be_read_are_named(tmp_path, columns, features, message):
    with pytest.raises(DataError, match=message):
        open_dataset(write_table(tmp_path / "all.parquet", columns, features))


def test_several_labels_for_an_image_are_no_classes(tmp_path, caplog):
    write_table(tmp_path / "a.parquet", {"image": IMAGES, "labels": [[0, 1], [1], [], [0]]})
    assert open_dataset(tmp_path).train.labels is None
    assert "but only ['labels']" in caplog.text


def test_a_split_column_outranks_the_name_train(tmp_path):
    columns = {"image": IMAGES, "split": ["train", "test", None, "train"]}
    write_table(tmp_path / "train-00000-of-00001.parquet", columns)
    data = open_dataset(tmp_path)
    assert sizes(data) == (3, 1)
    assert data.val.store.encoded(0) == jpeg(1)
    columns["split"][2] = "query"
    with pytest.raises(DataError, match="parquet:2: the split is 'query'"):
        open_dataset(write_table(tmp_path / "train-00000-of-00001.parquet", columns))


@pytest.mark.parametrize(
    ("train", "val"),
    [
        ("default/partial-train/0000.parquet", "default/partial-test/0000.parquet"),
        ("train-00000-of-00001-3f2a9c01.parquet", "valid-00000-of-00001-b44e07.parquet"),
        ("train/00000.tar", "val/00000.tar"),
        ("a-test-of-pets-train-0.tar", "a-test-of-pets-val-0.tar"),
        ("train.tar", "test.tar"),
        ("shard-000000.tar", "val/shard-000000.tar"),
        ("train-000.tar", "val/train-000.tar"),
    ],
)
def test_where_a_split_is_named(tmp_path, train, val):
    write = write_tar if train.endswith(".tar") else write_parquet
    write(tmp_path / train, SPLITS["train"])
    write(tmp_path / val, SPLITS["validation"])
    assert sizes(open_dataset(tmp_path)) == (12, 4)


def test_shards_that_are_not_the_training_split_are_named(tmp_path, caplog):
    for name in ("train-00.tar", "train_extra-00.tar", "query-00.tar"):
        write_tar(tmp_path / name, SPLITS["train"])
    assert sizes(open_dataset(tmp_path)) == (12, 0)
    assert all(name in caplog.text for name in ("train_extra-00.tar", "query-00.tar"))


def test_several_configurations_are_not_mixed(tmp_path):
    for name in ("full", "cropped"):
        write_shards(tmp_path / name, ".parquet", SPLITS)
    with pytest.raises(DataError, match=r"cropped/data and .*full/data\. Name the folder"):
        open_dataset(tmp_path)


def test_one_file_a_list_and_only_held_out_shards(tmp_path):
    paths = write_shards(tmp_path, ".parquet", SPLITS)
    assert sizes(open_dataset(paths[1])) == (6, 0)
    assert sizes(open_dataset(paths[2])) == (2, 0)
    (tmp_path / "some.txt").write_text(f"data/{paths[0].name}\n{paths[2]}\n")
    assert sizes(open_dataset(tmp_path / "some.txt")) == (6, 2)
    for path in paths[:2]:
        path.unlink()
    with pytest.raises(DataError, match="none for training"):
        open_dataset(tmp_path)


def test_a_hub_cache_is_read_at_its_current_revision(tmp_path):
    (blobs := (repo := tmp_path / "datasets--me--pets") / "blobs").mkdir(parents=True)
    for revision, splits in (("old", {"train": samples(range(4))}), ("new", SPLITS)):
        for path in write_shards(repo / "snapshots" / revision, ".parquet", splits):
            blob = path.rename(blobs / f"{revision}{len(list(blobs.iterdir()))}")
            path.symlink_to(f"../../../blobs/{blob.name}")
    (repo / "refs").mkdir()
    (repo / "refs/main").write_text("new")
    write_pictures(repo / "snapshots/new", ["figure.png"])
    assert sizes(open_dataset(repo)) == sizes(open_dataset(repo / "snapshots/new")) == (12, 4)
    blob.unlink()
    with pytest.raises(DataError, match=r"validation-00001-of-00002\.parquet is a broken link"):
        open_dataset(repo)


def test_a_folder_of_images_is_still_read_beside_its_archive_and_a_table(tmp_path):
    write_pictures(tmp_path, [f"{kind}/{n}.jpg" for kind in ("cat", "dog") for n in range(3)])
    shutil.make_archive(tmp_path / "photos", "gztar", tmp_path / "cat")
    write_table(tmp_path / "metadata.parquet", {"file_name": ["cat/0.jpg"]})
    assert open_dataset(tmp_path).train.store.holds_files


def test_an_archive_of_a_folder_is_not_taken_for_a_shard(tmp_path):
    members = [(f"pets/{side}/cat/1.jpg", jpeg(0)) for side in ("train", "val")]
    with pytest.raises(DataError, match="Unpack it"):
        open_dataset(write_members(tmp_path / "pets2-160.tgz", members))


def test_unlabelled_shards_as_img2dataset_writes_them(tmp_path):
    for shard in range(2):
        files = (("jpg", jpeg(shard)), ("txt", b"a caption"), ("json", b'{"width": 24}'))
        write_members(tmp_path / f"{shard:05}.tar", [(f"{shard}.{s}", d) for s, d in files])
        write_table(tmp_path / f"{shard:05}.parquet", {"caption": ["a caption"]})
    data = open_dataset(tmp_path)
    assert (sizes(data), data.train.labels, data.classes) == ((2, 0), None, ())


def test_members_in_any_order_with_masks_and_names_for_the_classes(tmp_path, caplog):
    members = [
        *(("./0.png", jpeg(9)), ("./1.left.jpg", jpeg(1)), ("./1.seg.png", jpeg(9))),
        *(("./2.jpg", jpeg(2)), ("./._2.jpg", b"Finder"), ("./0.jpg", jpeg(0)), ("3.mp3", b"")),
        *(("./2.json", json.dumps({"label": 0}).encode()), ("./1.cls", b"1\n"), ("./0.cls", b"0")),
        *(("./0.jpg", jpeg(3)), ("./0.cls", b"1")),
    ]
    write_members(tmp_path / "pets-0.tar", members)
    (tmp_path / "classnames.txt").write_text("cat\ndog\n")
    assert labels_by_image(open_dataset(tmp_path)) == {0: "cat", 1: "dog", 2: "cat", 3: "dog"}
    assert "Left out 2 images, such as " in caplog.text
    assert "pets-0.tar/3.mp3, because" in caplog.text


@pytest.mark.parametrize("suffix", FORMATS)
def test_shards_join_a_folder_without_its_validation_images(tmp_path, suffix):
    write_shards(tmp_path / "more", suffix, {"train": samples(range(8, 20))})
    data = open_dataset(write_folder(tmp_path / "own", SPLITS), unlabelled=[tmp_path / "more"])
    assert (sizes(data), len(data.labelled)) == ((16, 4), 12)
    assert data.train.read(15).shape == (3, 20, 24)
    check_overlap(data)


@pytest.mark.parametrize("suffix", FORMATS)
def test_embedding_packing_and_bad_images(tmp_path, caplog, suffix):
    rows = [*SPLITS["train"], Sample("cut.jpg", jpeg(0)[:200], 0)]
    first, _ = write_shards(tmp_path / "hub", suffix, SPLITS | {"train": rows}, count=1)
    images = open_images(tmp_path / "hub")
    (batch,) = plain_batches(images, size=8, batch_size=20, device="cpu", workers=0, **IN_LEVELS)
    bad = f"{first}:12/cut.jpg" if suffix == ".parquet" else f"{first}/cut.jpg"
    assert (len(set(images.names)), images.names[12]) == (17, bad)
    assert batch.indices.tolist() == [*range(12), *range(13, 17)]
    assert f"Cannot read {bad}: " in caplog.text
    pack(data := open_dataset(tmp_path / "hub"), tmp_path / "packed", workers=0)
    assert open_dataset(tmp_path / "packed").train.fingerprint == data.train.fingerprint
