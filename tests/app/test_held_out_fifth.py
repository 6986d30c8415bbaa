"""The fifth that is held out or scored, where the data has no validation split."""

from collections import Counter

import numpy as np
import pytest

from dcfast.data import fifth_of, list_data
from dcfast.evaluation.labelled import scoring_splits
from dcfast.runs.upgrades import listing_rules
from support.holders import write_files
from support.runs import tiny_config, train_tiny


def listed(root, sizes, settings=None, **options):
    names = [
        f"{chr(97 + label)}/{n:02}.ppm" for label, size in enumerate(sizes) for n in range(size)
    ]
    write_files(root / "data", {name: number for number, name in enumerate(names)})
    config = tiny_config(root / "data", root / "run", settings or {})
    return config, list_data(config.data, **options)


@pytest.mark.parametrize(
    ("sizes", "held"),
    [
        ([50, 8], [10, 2]),
        ([100, 2, 3, 12], [20, 1, 1, 2]),
        ([7] * 5, [2, 2, 1, 1, 1]),
        ([5, 1], [1, 0]),
    ],
)
def test_it_is_a_fifth_of_each_class(tmp_path, caplog, sizes, held):
    config, data = listed(tmp_path, sizes)
    scored = scoring_splits(data, held_out=config.data.hold_out)
    assert np.bincount(scored.test.labels, minlength=len(sizes)).tolist() == held
    assert sorted([*scored.train.rows, *scored.test.rows]) == list(range(sum(sizes)))
    assert ("no image of 1 of the classes, such as 'b'" in caplog.text) == (0 in held)
    _, apart = listed(tmp_path, sizes, {"data.hold_out": "true"})
    assert apart.val.rows.tolist() == scored.test.rows.tolist()


def test_a_sample_for_the_online_probes_keeps_a_rare_class(tmp_path):
    train, test = fifth_of(listed(tmp_path, [200, 4])[1], 51)
    assert (Counter(train.labels), Counter(test.labels)) == ({0: 40, 1: 1}, {0: 10, 1: 1})


@pytest.mark.parametrize("began_in_format", [1, 2])
def test_a_run_that_an_earlier_release_began_keeps_its_fifth(tmp_path, began_in_format):
    theirs = sorted(np.random.RandomState(0).permutation(58)[:12])
    config, data = listed(tmp_path, [50, 8], rules=listing_rules(began_in_format))
    formatted = data.with_format(data.train.format)
    assert scoring_splits(formatted, held_out=config.data.hold_out).test.rows.tolist() == theirs
    _, data = listed(
        tmp_path, [50, 8], {"data.hold_out": "true"}, rules=listing_rules(began_in_format)
    )
    assert data.val.rows.tolist() == theirs


def test_classes_of_five_images_and_of_one_train_to_the_end(tmp_path):
    listed(tmp_path, [5, 1])
    settings = {"train.batch_size": 2, "train.epochs": 1, "coloring.weight": 0}
    outcome = train_tiny(tmp_path / "data", tmp_path / "run", settings)
    assert outcome.code == 0, outcome.err
    assert "A class needs two images" in outcome.out
