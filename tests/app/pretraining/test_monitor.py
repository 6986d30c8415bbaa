"""The signs of collapse, the online probes and TensorBoard."""

import pytest
import torch
from PIL import Image
from sklearn.linear_model import Ridge
from sklearn.preprocessing import StandardScaler
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from dcfast.artifacts.metrics import read_metrics
from dcfast.config.loading import read_json
from dcfast.models.collapse import collapse_signs, collapse_warning
from dcfast.pretraining.online import RIDGE, fit_ridge
from dcfast.pretraining.resolve import resolve
from dcfast.pretraining.run import pretrain
from dcfast.runtime.world import World
from support.ranks import run_ranks
from support.runs import largest_gap, last_checkpoint, this_world, tiny_config, train_tiny

PLAIN = {"coloring.weight": 0, "optimizer.name": "sgd"}
PROBED = {**PLAIN, "eval.probe_every": 2}
PROBES = ("online_knn_top1", "online_linear_top1")


def noise(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


def test_the_signs_of_known_features():
    # Six orthogonal columns of equal length, and two constant ones.
    signs = collapse_signs(torch.cat([torch.eye(8)[:6], -torch.eye(8)[:6]]))
    assert signs == pytest.approx({"effective_rank": 6, "dead_columns": 2, "spread": 1})
    constant = collapse_signs(torch.full((32, 16), 3.0) + 1e-7 * noise(32, 16))
    assert constant == pytest.approx(
        {"effective_rank": 0, "dead_columns": 16, "spread": 0}, abs=1e-6
    )


@pytest.mark.parametrize(
    ("features", "collapsed"),
    [
        (noise(64, 32).relu(), False),
        (1e-6 * noise(64, 32), False),
        (noise(2, 32), False),
        (torch.zeros(64, 32), True),
        (100 + 0.1 * noise(64, 32), True),
        (noise(64, 1) * noise(1, 32), True),
        (noise(64, 32) * (torch.arange(32) < 8), True),
    ],
    ids=["healthy", "tiny", "two rows", "zero", "one point", "one line", "dead columns"],
)
def test_what_counts_as_collapse(features, collapsed):
    assert (collapse_warning(collapse_signs(features), features.shape) is not None) == collapsed


def test_constant_embeddings_get_one_warning_and_their_signs_in_the_log(tmp_path):
    (tmp_path / "gray").mkdir()
    for number in range(32):
        Image.new("RGB", (32, 32), "black").save(tmp_path / "gray" / f"{number}.png")
    outcome = train_tiny(tmp_path / "gray", tmp_path / "run", PROBED)
    assert outcome.out.count("have collapsed") == 1
    for row in read_metrics(tmp_path / "run" / "metrics.jsonl"):
        assert row["effective_rank"] == 0
        assert row["dead_columns"] > 0
        assert not set(PROBES) & set(row)


@pytest.mark.parametrize(("temperature", "warnings"), [(0.2, 1), (0.04, 0)])
def test_uniform_targets_get_a_warning(images, tmp_path, temperature, warnings):
    settings = {"method.name": "dino", "method.width": 256, "method.hidden_width": 256}
    settings |= {"method.target_temperature": temperature, "coloring.weight": 0, "eval.knn": False}
    outcome = train_tiny(images, tmp_path, settings)
    assert outcome.out.count("targets have collapsed") == warnings


def test_the_online_linear_probe_is_ridge_regression():
    rows, labels = noise(120, 10) * torch.arange(1, 11) + 2, torch.arange(100) % 3
    scaler = StandardScaler().fit(rows[:100])
    peer = Ridge(RIDGE * 100).fit(scaler.transform(rows[:100]), torch.eye(3)[labels])
    expected = torch.tensor(peer.predict(scaler.transform(rows[100:]))).double()
    torch.testing.assert_close(
        fit_ridge(rows[:100], labels, 3, World())(rows[100:]), expected, atol=1e-5, rtol=0
    )


@pytest.fixture(scope="module")
def probed(images, tmp_path_factory):
    folder = tmp_path_factory.mktemp("probed")
    outcome = train_tiny(images, folder, {**PROBED, "run.log_every": 3})
    assert "collapsed" not in outcome.out
    return folder


def logged(folder):
    return [
        row | {"images_per_second": 0, "seconds": 0}
        for row in read_metrics(folder / "metrics.jsonl")
    ]


def test_probes_share_the_logs_rows(probed):
    rows = logged(probed)
    assert [row["step"] for row in rows] == [1, 2, 3, 4, 6, 8]
    assert all({"loss", "effective_rank", "dead_columns", "spread"} <= set(row) for row in rows)
    assert [row["step"] for row in rows if set(PROBES) <= set(row)] == [2, 4, 6, 8]
    assert rows[-1][PROBES[1]] > 50


def test_probes_do_not_change_training_and_eval_knn_turns_them_off(probed, images, tmp_path):
    train_tiny(images, tmp_path, {**PROBED, "eval.knn": False})
    assert not any(set(PROBES) & set(row) for row in logged(tmp_path))
    assert largest_gap(last_checkpoint(tmp_path), last_checkpoint(probed)) == 0


def test_a_short_run_is_not_probed_by_default(finished_run):
    assert not any(set(PROBES) & set(row) for row in logged(finished_run))


def test_a_resumed_run_logs_the_same_and_tensorboard_has_each_step_once(probed, images, tmp_path):
    settings = {**PROBED, "run.log_every": 3, "checkpoint.every_steps": 3}
    train_tiny(images, tmp_path, {**settings, "run.stop_after_steps": 5})
    # As after a kill: step 4 is in the curves, and the newest checkpoint is from step 3.
    max((tmp_path / "checkpoints").iterdir()).unlink()
    train_tiny(images, tmp_path, settings)
    rows = logged(tmp_path)
    assert rows == logged(probed)

    board = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    for name in ("loss", "lr", "effective_rank", *PROBES):
        expected = [(row["step"], pytest.approx(row[name])) for row in rows if name in row]
        assert [(event.step, event.value) for event in board.Scalars(name)] == expected


def train_under_zero(images, folder):
    for name, settings in {"probed": PROBED, "plain": {**PLAIN, "eval.knn": False}}.items():
        config = tiny_config(images, folder / name, {**settings, "engine.zero_stage": 3})
        pretrain(resolve(config), this_world())


def test_probes_do_not_change_training_under_zero(probed, images, tmp_path):
    run_ranks(train_under_zero, 2, images, tmp_path)
    assert largest_gap(*(last_checkpoint(tmp_path / name) for name in ("probed", "plain"))) == 0
    summaries = [read_json(run / "summary.json") for run in (tmp_path / "probed", probed)]
    assert summaries[0]["knn_untrained"] == summaries[1]["knn_untrained"]
    together, alone = logged(tmp_path / "probed")[1], logged(probed)[1]
    for name in (*PROBES, "effective_rank", "dead_columns", "spread"):
        assert together[name] == pytest.approx(alone[name], rel=1e-3)
