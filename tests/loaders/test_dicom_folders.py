"""DICOM as scanners and archives export it: any names, and other objects among the scans."""

import logging
import os
import shutil
import sys
import time
from pathlib import Path

import numpy as np
import pydicom
import pytest
from pydicom.uid import UID, UID_dictionary

from dcfast_loaders import DataError, open_dataset, open_images
from dcfast_loaders.images import dicom
from dcfast_loaders.sources import files, listing

SAMPLES = Path(pydicom.__file__).parent / "data/test_files"
SCAN = (SAMPLES / "CT_small.dcm").read_bytes()
NAMES = ["1.2.840.113619.2.5", "CT.1.3.12.2", "I.001", "IM0001", "SMITH.CT.0001.IMA", "a.dcm"]


def write_scans(root, names):
    for name in names:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_bytes(SCAN)
    return root


def names_in(split):
    return [Path(name).name for name in split.names]


def test_scans_are_found_under_any_name(tmp_path):
    write_scans(tmp_path, NAMES)
    for other in ("LICENSE", "VERSION.1", "viewer.exe"):
        (tmp_path / other).write_text("text" * 200)
    os.mkfifo(tmp_path / "pipe")
    split = open_dataset(tmp_path).train
    assert names_in(split) == NAMES
    values = pydicom.dcmread(SAMPLES / "CT_small.dcm").pixel_array - 1024
    for row, name in enumerate(NAMES):
        assert np.array_equal(split.store.raster(row).values[..., 0], values)
        assert names_in(open_images(tmp_path / name)) == [name]


def test_a_disc_gives_the_images_that_its_directory_lists(tmp_path):
    for name in ("77654033", "98892001", "98892003"):
        shutil.copytree(SAMPLES / "dicomdirtests" / name, tmp_path / name)
    records = pydicom.dcmread(shutil.copy(SAMPLES / "dicomdirtests/DICOMDIR", tmp_path))
    listed = [record.get("ReferencedFileID") for record in records.DirectoryRecordSequence]
    expected = sorted(str(tmp_path.joinpath(*parts)) for parts in listed if parts)
    assert sorted(open_dataset(tmp_path).train.names) == expected


def test_reports_and_plans_are_counted_and_are_no_bad_images(tmp_path, caplog):
    others = ["rtplan", "rtstruct", "rtdose", "test-SR", "waveform_ecg", "liver_1frame"]
    for name in others:
        shutil.copy(SAMPLES / f"{name}.dcm", tmp_path)
        shutil.copy(SAMPLES / f"{name}.dcm", tmp_path / name)
    write_scans(tmp_path, ["IM1"])
    (tmp_path / "cut.dcm").write_bytes(SCAN[:100])
    with caplog.at_level(logging.INFO, "dcfast_loaders"):
        assert names_in(open_dataset(tmp_path).train) == ["IM1", "cut.dcm"]
    assert "hold no scan (12 in all)" in caplog.text


def test_no_image_class_of_the_standard_is_passed_over():
    start = bytes(128) + b"DICM\2\0\2\0UI\x1c\0%b\2\0\3\0"
    passed_over = {
        UID(uid).name for uid in UID_dictionary if dicom.is_no_scan(start % uid.encode())
    }
    assert {"Grayscale Softcopy Presentation State Storage", "Raw Data Storage"} < passed_over
    assert not [name for name in passed_over if "Image Storage" in name or "Volume St" in name]


@pytest.mark.parametrize("suffix", ["", ".dcm"])
@pytest.mark.parametrize("root", ["", "labels.csv"])
def test_a_table_labels_scans_by_their_uids(tmp_path, suffix, root):
    uids = [f"1.2.840.{number}" for number in range(4)]
    write_scans(tmp_path, [uid + suffix for uid in uids])
    rows = [f"{uid},{label}\n" for uid, label in zip(uids, "abba", strict=True)]
    (tmp_path / "labels.csv").write_text("".join(["image_id,label\n", *rows]))
    assert open_dataset(tmp_path / root).train.labels.tolist() == [0, 1, 1, 0]
    # Rows are looked up by this, and would otherwise each be compared with every file.
    assert [files.stem_of(uid + suffix) for uid in uids] == uids


def test_the_missing_extra_is_named_for_bare_names_too(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "pydicom", None)
    with pytest.raises(DataError, match="pip install"):
        open_dataset(write_scans(tmp_path, ["IM1", "IM2"])).train.read(0)


def test_a_listing_opens_no_ordinary_file(tmp_path, monkeypatch):
    write_scans(tmp_path, ["1.jpg", "1.txt", "1.json", "1.mp4", "1.tif.aux.xml", "1.h5"])
    monkeypatch.setattr(listing, "read_start", None)
    assert listing.list_folder(tmp_path).images == {"": ["1.jpg"]}


def test_a_scan_that_was_still_being_copied_is_found_later(tmp_path, monkeypatch):
    monkeypatch.setenv("DCFAST_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr(listing, "MIN_CACHED_FILES", 1)
    monkeypatch.setattr(listing, "SETTLE_NS", 200_000_000)
    root = write_scans(tmp_path / "data", ["IM1", "IM2"])
    time.sleep(0.25)
    (root / "IM2").write_bytes(b"")
    assert listing.list_folder(root).images == {"": ["IM1"]}
    (root / "IM2").write_bytes(SCAN)
    assert listing.list_folder(root).images == {"": ["IM1", "IM2"]}
