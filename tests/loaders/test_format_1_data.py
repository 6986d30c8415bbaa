"""Release 0.1.0 wrote the pack in `format_1_pack`, and gave the fingerprints here."""

from pathlib import Path

import pytest

from dcfast_loaders import open_dataset

PACK = Path(__file__).parent / "format_1_pack"
TRAIN = [f"train/{name}/{n}.ppm" for name in ("ant", "bee", "cow") for n in range(30)]
VAL = ["val/ant/0.ppm", "val/cow/0.ppm"]


def write_source(root):
    """Bytes that no version of an image library can change."""
    for number, name in enumerate(TRAIN + VAL):
        (root / "data" / name).parent.mkdir(parents=True, exist_ok=True)
        (root / "data" / name).write_bytes(b"P6 1 1 255 " + bytes([number, 7, 9]))
    rows = (f"./data/{name},{name.split('/')[1]},{name.split('/')[0]}\n" for name in TRAIN + VAL)
    (root / "list.csv").write_text("path,label,split\n" + "".join(rows))
    (root / "plain.txt").write_text("\n".join(f"data/{name}" for name in TRAIN[:-40:-1]))
    (root / "classes.txt").write_text("cow\nant\n")
    return root


@pytest.mark.parametrize(
    ("root", "classes", "expected"),
    [
        ("data", None, "2f3c037205b3606d"),
        ("data", "classes.txt", "720d6b469192bdd7"),
        ("data/train/bee", None, "1360a5c5c3397c13"),
        ("list.csv", None, "e461b66e85bb2f8c"),
        ("plain.txt", None, "87215e772c569772"),
    ],
)
def test_a_layout_keeps_the_fingerprint_that_stored_runs_hold(tmp_path, root, classes, expected):
    data = open_dataset(write_source(tmp_path) / root, classes=classes and tmp_path / classes)
    assert data.train.format_1_fingerprint[:16] == expected


def test_an_old_pack_opens_whole_and_its_images_do_not_leak(tmp_path, monkeypatch):
    monkeypatch.chdir(write_source(tmp_path))
    source, packed = open_dataset(Path("data"), classes=Path("classes.txt")), open_dataset(PACK)
    assert packed.classes == ("ant", "cow")
    for ours, theirs in [(packed.train, source.train), (packed.val, source.val)]:
        assert ours.format_1_fingerprint == theirs.format_1_fingerprint
        assert ours.labels.tolist() == theirs.labels.tolist()
        assert all(ours.read(index).equal(theirs.read(index)) for index in range(len(theirs)))
    assert len(open_dataset(PACK, unlabelled=[Path("data/val")]).train) == 60
