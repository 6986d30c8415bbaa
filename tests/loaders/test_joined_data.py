"""Partly labelled data from several roots, through every loader and through a pack."""

import pytest

from dcfast_loaders import open_dataset, pack
from support.pictures import LOADERS, build, level_gap, need, write_pictures


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    own = [f"own/train/{name}/{n}.jpg" for name in ("a", "b", "unlabeled") for n in (0, 1)]
    more = ["more/0.jpg", "more/1.jpg", "more/2.jpg", "more/3.png"]
    return write_pictures(tmp_path_factory.mktemp("joined"), [*own, "own/val/b/0.png", *more])


@pytest.mark.parametrize("name", LOADERS)
def test_every_loader_reads_joined_data(root, tmp_path, name):
    need(name)
    data = open_dataset(root / "own", unlabelled=[root / "more"])
    with build("folder", data.train, workers=0) as loader:
        (expected,) = loader.epoch(0)
    if name == "ffcv":
        pack(data, tmp_path, workers=0)
        data = open_dataset(tmp_path)
    with build(name, data.train) as loader:
        (batch,) = loader.epoch(0)
    assert batch.labels[batch.indices.argsort()].tolist() == [0, 0, 1, 1] + [-1] * 6
    assert level_gap(batch, expected) < 1


def test_joining_and_packing_give_the_same_data_in_either_order(root, tmp_path):
    others = [root / "more", root / "own/val"]
    joined = open_dataset(root / "own", unlabelled=others)
    pack(joined, tmp_path / "joined", workers=0)
    pack(open_dataset(root / "own"), tmp_path / "own", workers=0)
    for data in (
        open_dataset(tmp_path / "joined"),
        open_dataset(tmp_path / "own", unlabelled=others),
    ):
        assert data.train.fingerprint == joined.train.fingerprint
        assert data.train.labels.tolist() == joined.train.labels.tolist()
        assert data.train.read(9).equal(joined.train.read(9))
