"""The same samples mean the same, whatever holds them."""

import re
import tempfile
from collections import Counter
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from dcfast_loaders import DataError, open_dataset, wrap_dataset
from support import holders
from support.holders import Row, picture, understood, write_files
from support.shards import write_members

WITH_COLUMNS = [holders.as_csv, holders.as_table_in_folder, holders.as_parquet, holders.as_tar]
HOLDERS = [
    *WITH_COLUMNS,
    holders.as_folder,
    holders.as_saved_to_disk,
    holders.as_tar_for_each_split,
    holders.as_datasets,
]
REFUSALS = re.compile("training images lack|Spell them alike")
CLASSES = [["cat", "dog", "hot dog", "épi", "Cat"], [0, 1, 2, 10], [0.5, 1.5, 2.25]]


def opened(held, **options):
    return (open_dataset if isinstance(held, Path) else wrap_dataset)(held, **options)


@st.composite
def data_sets(draw):
    """The samples, and masks of some of them."""
    classes = draw(
        st.lists(st.sampled_from(draw(st.sampled_from(CLASSES))), min_size=2, unique=True)
    )
    held_out = draw(st.lists(st.sampled_from(["val", "test", "validation"]), unique=True))
    cells = [(label, "train") for label in classes[:2] * 2]
    cells += draw(
        st.lists(st.tuples(st.sampled_from([*classes, None]), st.just("train")), max_size=4)
    )
    for split in held_out:
        cells += draw(st.lists(st.tuples(st.sampled_from(classes), st.just(split)), max_size=3))
    rows = [Row(n, f"{n}.ppm", *cell) for n, cell in enumerate(draw(st.permutations(cells)))]
    spelling = draw(st.sampled_from(["{}_mask.ppm", "mask_{}.ppm", "{}-seg.ppm"]))
    masked = draw(st.lists(st.sampled_from(rows), unique=True, max_size=2))
    return rows, [row._replace(number=200, name=spelling.format(row.number)) for row in masked]


def expected(rows):
    """Worked out from the rows themselves, and not by any reader."""
    used = next((s for s in ("val", "validation", "test") if any(r.split == s for r in rows)), None)
    train, val = ([row for row in rows if row.split == split] for split in ("train", used))
    classes = {row.label for row in train} - {None}
    if {"cat", "Cat"} <= classes:
        return "Spell them alike"
    if {str(row.label).lower() for row in val} - {str(label).lower() for label in classes}:
        return "training images lack"
    spelled = {None: None} | {label: str(label) for label in classes}
    spelled = {"cat": "Cat", "Cat": "cat"} | spelled
    pairs = (Counter((row.number, spelled[row.label]) for row in own) for own in (train, val))
    return tuple(map(str, sorted(classes))), *pairs


@settings(max_examples=40, derandomize=True, database=None, deadline=None)
@given(data_sets())
def test_every_holder_gives_the_same_samples_labels_and_splits_or_the_same_refusal(data_set):
    rows, masks = data_set
    for write in HOLDERS:
        with tempfile.TemporaryDirectory() as root:
            try:
                found = understood(opened(write(Path(root), rows + masks)))
            except DataError as error:
                found = (REFUSALS.findall(str(error)) or [str(error)])[0]
        assert found == expected(rows), write.__name__


ROWS = [Row(n, f"{n}.ppm", "ab"[n % 2], "test" if n >= 4 else "train") for n in range(6)]
holding = pytest.mark.parametrize("write", [*WITH_COLUMNS, holders.as_dataset_of_dicts])


@holding
@pytest.mark.parametrize("title", ["split", "Subset", "set", "partition", "usage"])
def test_any_column_of_splits_holds_its_rows_out(tmp_path, write, title):
    assert understood(opened(write(tmp_path, ROWS, split=title))) == expected(ROWS)


@holding
@pytest.mark.parametrize(("title", "cells"), [("is_valid", [False, True]), ("fold", [0, 1])])
def test_a_column_that_does_not_say_which_side_is_which_is_refused(tmp_path, write, title, cells):
    rows = [row._replace(split=cells[row.split == "test"]) for row in ROWS]
    with pytest.raises(DataError, match=f"not train, val or test. If the column '{title}'"):
        opened(write(tmp_path, rows, split=title))


@holding
def test_a_column_of_labels_with_another_title_is_named_and_can_be_chosen(tmp_path, write, caplog):
    held = write(tmp_path, ROWS, label="Finding")
    assert opened(held).classes == ()
    assert re.search(r"\['Finding'\].*data\.label_column", caplog.text)
    assert understood(opened(held, label_column="finding")) == expected(ROWS)
    with pytest.raises(DataError, match=r"no column 'dx'.*\['Finding'\]"):
        opened(held, label_column="dx")


@pytest.mark.parametrize(
    "names", [("tr", "te"), ("pets_trn", "pets_val"), ("imagesTr", "imagesTs")]
)
@pytest.mark.parametrize("kind", ["folder", "parquet", "tar"])
def test_short_forms_are_refused_in_the_names_of_folders_and_of_shards(tmp_path, names, kind):
    for name in names:
        if kind == "folder":
            write_files(tmp_path / name, {"a/1.ppm": 1, "b/2.ppm": 2})
        else:
            getattr(holders, f"as_{kind}")(tmp_path, ROWS[:4])
            next(tmp_path.glob("[0a]*")).rename(tmp_path / f"{name}.{kind}")
    for rest in tmp_path.glob("0*"):
        rest.unlink()
    with pytest.raises(DataError, match="could be splits or classes"):
        open_dataset(tmp_path)


@pytest.mark.parametrize("kind", ["folder", "tar", "list", "parquet"])
def test_the_folders_in_a_path_hold_images_out(tmp_path, kind):
    rows = [r._replace(name=f"seg_{r.split}/{r.label}/{r.name}", split=None) for r in ROWS]
    if kind == "tar":
        root = write_members(tmp_path / "000.tar", [(r.name, picture(r.number)) for r in rows])
    elif kind == "folder":
        root = write_files(tmp_path, {row.name: row.number for row in rows})
    else:
        root = (holders.as_csv if kind == "list" else holders.as_parquet)(tmp_path, rows)
    assert understood(open_dataset(root)) == expected(ROWS)


def test_a_fold_column_is_no_obstacle_where_the_shards_are_split_already(tmp_path):
    for split in ("train", "test"):
        rows = [row._replace(split=row.number % 3) for row in ROWS if row.split == split]
        holders.as_parquet(tmp_path / split, rows, split="fold")
    assert understood(open_dataset(tmp_path)) == expected(ROWS)


@pytest.mark.parametrize("write", [holders.as_folder, holders.as_csv, holders.as_datasets])
def test_a_line_break_in_a_class_name_forges_no_line(tmp_path, write):
    rows = [row._replace(label=row.label.replace("a", "a\nval: 9 images")) for row in ROWS]
    assert opened(write(tmp_path, rows)).classes == ("a val: 9 images", "b")


def test_a_list_of_held_out_folders_alone_is_trained_on(tmp_path):
    rows = [r._replace(name=f"{['val', 'test'][r.number > 3]}/{r.name}", split=None) for r in ROWS]
    assert len(open_dataset(holders.as_csv(tmp_path, rows)).train) == 6
