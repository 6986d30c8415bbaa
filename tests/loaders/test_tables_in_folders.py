"""Tables, lists and arrays as they come with downloaded data sets."""

import json
import logging
import time
from collections import Counter

import numpy as np
import pyarrow as pa
import pytest

from dcfast_loaders import DataError, open_dataset, open_images
from support.holders import array_bytes, picture, understood, write_arrow, write_files
from support.shards import class_label, write_members, write_table

ALL, TRAIN, TEST = range(16), range(12), range(12, 16)
KINDS = ("pie", "soup")


def lines(pattern, numbers=ALL, header=""):
    def line(n):
        return pattern.format(n=n, id=n + 1, kind=KINDS[n % 2], code=n % 2 + 1, train=int(n < 12))

    return header + "".join(f"{line(n)}\n" for n in numbers)


def images(pattern, numbers=ALL):
    return {pattern.format(n=n, kind=KINDS[n % 2], part=1 + n // 8): n for n in numbers}


def meaning(train, val=(), classes=KINDS):
    def pairs(numbers):
        return Counter((n, classes[n % 2] if classes else None) for n in numbers)

    return tuple(classes), pairs(train), pairs(val)


@pytest.mark.parametrize("folder", ["skin_images_part_{part}", "batch{part}", "202{part}"])
@pytest.mark.parametrize(
    ("table", "header", "row", "column"),
    [
        ("skin_metadata.csv", "lesion_id,image_id,dx,age\n", "L{n},IMG_{n},{kind},50", "dx"),
        ("docs/2019/entry.tsv", "Scan\tFinding\tView\n", "IMG_{n}.ppm\t{kind}\tPA", "Finding"),
        ("list.txt", "", "IMG_{n}.ppm 7 {kind}", "3"),
        ("rows.jsonl", "", '{{"image": "IMG_{n}", "dx": "{kind}"}}', "dx"),
    ],
)
def test_the_parts_of_a_download_are_no_classes(
    tmp_path, caplog, folder, table, header, row, column
):
    write_files(tmp_path, images(folder + "/IMG_{n}.ppm") | {table: lines(row, header=header)})
    assert understood(open_dataset(tmp_path)) == meaning(ALL, classes=())
    assert f"{tmp_path / table} names the images" in caplog.text
    assert "data.label_column" in caplog.text
    assert understood(open_dataset(tmp_path, label_column=column)) == meaning(ALL)


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("sizes.csv", lines("{kind}/{n}.ppm,{n},2", header="file,width,height\n")),
        ("truth.xlsx", b"PK\3\4\0"),
        ("coco.json", json.dumps({"info": {}, "images": [{"file": f"{n}.ppm"} for n in ALL]})),
    ],
    ids=["sizes", "spreadsheet", "coco"],
)
def test_class_folders_stay_beside_another_table_which_is_named(tmp_path, caplog, name, content):
    write_files(tmp_path, images("{kind}/{n}.ppm") | {name: content})
    assert understood(open_dataset(tmp_path)) == meaning(ALL)
    assert name in caplog.text
    assert "data.label_column" in caplog.text


def test_a_column_of_numbers_names_the_images_if_it_fits_most_of_them(tmp_path, caplog):
    table = {"info.csv": lines("{n},{code}", header="scan,dish\n")}
    write_files(tmp_path, images("part{part}/{n}.ppm") | table)
    assert open_dataset(tmp_path).classes == ()
    assert "info.csv names the images" in caplog.text


def test_the_only_column_of_a_table_of_labels_needs_no_known_title(tmp_path):
    files = images("train/{n}_left.ppm", TRAIN) | images("test/{n}_left.ppm", TEST)
    files["trainLabels.csv"] = lines("{n}_left,{kind}", TRAIN, "image,level\n")
    assert understood(open_dataset(write_files(tmp_path, files))) == meaning(TRAIN)


@pytest.mark.parametrize("suffix", [".parquet", ".arrow", ".json"])
def test_typed_tables_label_a_folder_and_may_be_the_root(tmp_path, suffix):
    for split, numbers in (("train", TRAIN), ("test", TEST)):
        files = images("batch{part}/{n}.ppm", numbers)
        columns = {"file_name": list(files), "label": [KINDS[n % 2] for n in numbers]}
        table = write_files(tmp_path / split, files) / f"metadata{suffix}"
        if suffix == ".json":
            table.write_text(json.dumps(pa.table(columns).to_pylist(), indent=1))
        elif suffix == ".arrow":
            write_arrow(table, pa.table(columns))
        else:
            write_table(table, columns)
    assert understood(open_dataset(tmp_path)) == meaning(TRAIN, TEST)
    assert understood(open_dataset(tmp_path / f"train/metadata{suffix}")) == meaning(TRAIN)


def lists(pattern, train, test):
    return {train: lines(pattern, TRAIN), test: lines(pattern, TEST)}


BY_CLASS, FLAT = images("images/{kind}/{n}.ppm"), images("images/{kind}_{n}.ppm")
NUMBERED = {
    "images.txt": lines("{id} {kind}/{n}.ppm"),
    "image_class_labels.txt": lines("{id} {code}"),
    "bounding_boxes.txt": lines("{id} 6.0 2.0 3.0 4.0"),
    "classes.txt": "1 pie\n2 soup\n",
}
PETS_HEADER = "#Image CLASS-ID SPECIES BREED ID\n#ID: 1:37 Class ids\n"
SPLIT_LISTS = {
    "food": (BY_CLASS | lists("{kind}/{n}", "meta/train.txt", "meta/test.txt"), KINDS),
    "deep": (BY_CLASS | lists("{n}", "sets/main/train.txt", "sets/main/val.txt"), KINDS),
    "named": (BY_CLASS | lists("{kind}/{n}.ppm", "food_train.lst", "food_test.lst"), KINDS),
    "converted": (BY_CLASS | lists("{kind}/{n}.jpg", "meta/train.txt", "meta/test.txt"), KINDS),
    "test alone": (BY_CLASS | {"meta/TestImages.txt": lines("{kind}/{n}.ppm", TEST)}, KINDS),
    "json": (
        BY_CLASS | {"a.json": json.dumps({"train": [*BY_CLASS][:12], "test": [*BY_CLASS][12:]})},
        KINDS,
    ),
    "no partner": (BY_CLASS | {"food_test.txt": lines("{n}", TEST)}, KINDS),
    "no suffix": (BY_CLASS | lists("{n}", "splits/train", "splits/test"), KINDS),
    "in folders": (BY_CLASS | lists("{n}", "lists/train/a.txt", "lists/test/a.txt"), KINDS),
    "birds": (BY_CLASS | NUMBERED | {"train_test_split.txt": lines("{id} {train}")}, KINDS),
    "pets": (
        FLAT
        | images("annotations/trimaps/{kind}_{n}.ppm")
        | lists("{kind}_{n} {code} 1 {code}", "annotations/trainval.txt", "annotations/test.txt")
        | {"annotations/list.txt": lines("{kind}_{n} {code} 1 {code}", header=PETS_HEADER)},
        ("1", "2"),
    ),
    "pets without a header": (
        FLAT | lists("{kind}_{n} {code} 1 {code}", "notes/trainval.txt", "notes/test.txt"),
        (),
    ),
}


@pytest.mark.parametrize("layout", SPLIT_LISTS)
def test_split_lists_may_lie_apart_from_the_images(tmp_path, layout):
    files, classes = SPLIT_LISTS[layout]
    assert understood(open_dataset(write_files(tmp_path, files))) == meaning(TRAIN, TEST, classes)


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"list_eval_partition.txt": lines("{n}.ppm {train}")}, "not train, val or test"),
        (
            NUMBERED | {"train_test_split.txt": lines("{id} 0", TRAIN) + lines("{id} 1", TEST)},
            "not train, val or test",
        ),
        (
            lists("{n}", "a/train.txt", "a/val.txt") | lists("{n}", "b/val.txt", "b/train.txt"),
            "two",
        ),
        (lists("{kind}/{n}", "tr.txt", "te.txt"), "could be splits or classes"),
        ({"labels.jsonl": '{"path":"1.ppm","x":' + "[" * 10**5 + "]" * 10**5 + "}"}, "too deeply"),
    ],
    ids=["numbers", "1 could be test", "two sets of lists", "short forms", "nested"],
)
def test_lists_that_leave_two_readings_are_refused(tmp_path, tables, message):
    with pytest.raises(DataError, match=message):
        open_dataset(write_files(tmp_path, BY_CLASS | tables))


JSON_ROWS = [json.dumps({"path": f"{n}.ppm", "split": "test" if n >= 12 else "train"}) for n in ALL]


@pytest.mark.parametrize(
    "text", ["# mine\n" + "\n".join(JSON_ROWS), "```json\n[" + ",\n".join(JSON_ROWS) + "]\n```"]
)
@pytest.mark.parametrize("name", ["a.json", "a.jsonl"])
def test_json_holds_images_out_however_it_was_saved(tmp_path, name, text):
    assert understood(open_dataset(write_files(tmp_path, BY_CLASS | {name: text}))) == meaning(
        TRAIN, TEST
    )


@pytest.mark.parametrize(
    "table", [{"a.json": f"[{','.join(JSON_ROWS)},]"}, {"a.csv": "path,split\n1.ppm,te\0st\n"}]
)
def test_a_damaged_table_of_splits_is_refused(tmp_path, table):
    with pytest.raises(DataError, match=r"no valid table|not a text file"):
        open_dataset(write_files(tmp_path, BY_CLASS | table))


def test_every_file_that_is_not_used_is_counted(tmp_path, caplog):
    caplog.set_level(logging.INFO)
    others = {"README": "text", "a.mp4": "", "pie/1.txt": "a caption", "w.csv": "day,rain\n1,2\n"}
    write_files(tmp_path, images("{kind}/{n}.ppm") | others)
    assert understood(open_dataset(tmp_path)) == meaning(ALL)
    assert f"Left out 4 files, such as {tmp_path}/README" in caplog.text
    assert "label_column" not in caplog.text


def array(number):
    return array_bytes(np.full((4, 4), number, np.int16))


@pytest.mark.parametrize("holder", ["folder", "list", "tar"])
def test_arrays_are_images(tmp_path, holder):
    files = {f"{'train' if n < 12 else 'val'}/{KINDS[n % 2]}/{n}.npy": array(n) for n in ALL}
    rows = "".join(f"{name[:-4]},{name.split('/')[1]}\n" for name in files)
    if holder == "tar":
        root = write_members(tmp_path / "000.tar", files.items())
    else:
        root = write_files(tmp_path, files | {"labels.npy": array_bytes(np.arange(16))})
    if holder == "list":
        root = write_files(tmp_path, {"list.csv": rows}) / "list.csv"
    assert understood(open_dataset(root)) == meaning(TRAIN, TEST)
    assert len(open_images(root)) == 16


@pytest.mark.parametrize("holder", ["folder", "tar"])
def test_arrays_about_pictures_are_counted_and_are_no_images(tmp_path, caplog, holder):
    notes = ["pie/0.npy", "pie/2_depth.npy", "soup/1.clip.npy", "features/3.npy", "all.npy"]
    files = {name: picture(n) for name, n in images("{kind}/{n}.ppm").items()}
    files |= dict.fromkeys(notes, array(99))
    if holder == "tar":
        write_members(tmp_path / "000.tar", files.items())
    else:
        write_files(tmp_path, files)
    assert understood(open_dataset(tmp_path)) == meaning(ALL)
    assert len(open_images(tmp_path)) == 16
    assert "Left out 5 images" in caplog.text


def test_a_folder_that_save_to_disk_wrote(tmp_path):
    features = {"image": {"_type": "Image"}, "label": class_label(KINDS)}
    for split, numbers in (("train", TRAIN), ("test", TEST)):
        cells = [{"bytes": picture(n), "path": None} for n in numbers]
        table = pa.table({"image": cells, "label": [n % 2 for n in numbers]})
        shard = write_arrow(tmp_path / split / "data-00000-of-00001.arrow", table)
        write_arrow(tmp_path / split / "cache-3f2a.arrow", pa.table({"indices": [0]}))
        write_files(tmp_path / split, {"dataset_info.json": json.dumps({"features": features})})
    assert understood(open_dataset(tmp_path)) == meaning(TRAIN, TEST)
    shard.write_bytes(shard.read_bytes()[:-8])
    with pytest.raises(DataError, match="damaged or incomplete"):
        open_dataset(tmp_path)


def test_the_time_grows_with_the_classes_and_not_with_their_square(tmp_path):
    def seconds(count):
        names = [f"label_{c}/{n}" for c in range(count) for n in (1, 2)]
        files = {f"images/{name}.ppm": b"" for name in names}
        root = write_files(tmp_path / str(count), files | {"meta/test.txt": "\n".join(names[::2])})
        start = time.process_time()
        assert len(open_dataset(root).classes) == count
        return time.process_time() - start

    assert seconds(3000) < 25 * seconds(300)


def test_a_table_beside_shards_labels_and_splits_their_images(tmp_path):
    for shard in range(2):
        write_members(
            tmp_path / f"{shard:03}.tar", [(f"{n}.ppm", picture(n)) for n in ALL[shard::2]]
        )
    tables = {"all.csv": lines("{n},{kind}", header="id,dx\n"), "test.txt": lines("{n}", TEST)}
    data = open_dataset(write_files(tmp_path, tables), label_column="dx")
    assert understood(data) == meaning(TRAIN, TEST)
